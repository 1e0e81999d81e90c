#include "prepare/prepare.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/processors.hpp"
#include "data/tokens/parallel_writer.hpp"
#include "prepare/chunk_exchange.hpp"
#include "prepare/chunk_reader.hpp"
#include "prepare/groups.hpp"
#include "prepare/inputs.hpp"
#include "prepare/output.hpp"
#include "text/reader.hpp"

namespace lockstep::prepare {
namespace {

// Long records make large chunks, and a round then has fewer.
constexpr std::size_t kMostBytesPerRound = 128 << 20;

// Rethrows the exception of the first task that had one.
void in_parallel([[maybe_unused]] int threads, const std::vector<std::function<void()>>& tasks) {
  std::vector<std::exception_ptr> errors(tasks.size());
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::size_t task = 0; task < tasks.size(); ++task) {
    bind_this_thread(own_processors);  // OpenMP's places are older than the rank's share of the node
    try {
      tasks[task]();
    } catch (...) {
      errors[task] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

std::string read_template(const std::string& path) {
  std::string source = text::read_text(path, /*most_bytes=*/16 << 20);
  if (source.empty()) throw InputError(fmt::format("--chat-template {} is empty; give a Jinja file", path));
  return source;
}

// Rank 0 reads its files, and tells the others.
std::unique_ptr<text::Tokenizer> open_tokenizer(const Settings& settings, const comm::Communicator& ranks) {
  std::unique_ptr<text::Tokenizer> tokenizer;
  ranks.on_root("rank 0 to read the tokenizer", [&] {
    tokenizer = text::open_tokenizer(settings.tokenizer);
    if (!settings.chat_template.empty())
      tokenizer = tokenizer->with_chat_template(read_template(settings.chat_template));
  });
  const std::string json =
      ranks.broadcast(tokenizer && ranks.size() > 1 ? tokenizer->json() : "", 0, "the tokenizer");
  return tokenizer ? std::move(tokenizer) : text::tokenizer_from_json(json);
}

// Works in rounds. While a group's ranks encode a round's chunks, its first also reads the next round and
// writes the last. All groups keep in step, so that an error in one ends the job at once.
class Preparer {
 public:
  Preparer(const Settings& settings, const comm::Communicator& ranks)
      : settings_(settings), ranks_(ranks), inputs_(settings.inputs, ranks) {
    ranks_.on_root("rank 0 to check the output", [&] { check_output(settings_, inputs_.paths()); });
    tokenizer_ = open_tokenizer(settings_, ranks_);
  }

  Prepared run(const ShowProgress& show_progress) {
    choose_kind();
    data::ParallelWriter writer(settings_.prefix, encoding(), ranks_);
    const std::vector<Group> groups = choose_groups(writer);
    const Group own = own_among(groups);
    const comm::Communicator group = ranks_.split(static_cast<int>(own.ranks.begin));
    ChunkExchange exchange(group, settings_.threads);
    writer.begin(group.is_root(), kind_ != records::Kind::documents, are_pairs(kind_));
    if (group.is_root()) {
      part_ = &writer.part();
      if (groups.size() > 1) begin_reading(own.files);
    }

    ranks_.agree("the others to read", [&] { read(1); });
    while (is_any_at_work(show_progress)) run_round(exchange);
    ranks_.agree("the others to write", [&] { finish_part(); });
    const Findings findings = reduce(std::move(findings_), ranks_);
    ranks_.on_root("rank 0 to check the counts", [&] { check(findings); });
    writer.commit(findings.empty_documents + findings.blank_rows + findings.bad_records);
    return {.kind = kind_,
            .findings = findings,
            .readers = std::ssize(groups),
            .left_out = inputs_.left_out(),
            .got_a_template = templated_ != nullptr};
  }

 private:
  const text::Tokenizer& encoding() const { return templated_ ? *templated_ : *tokenizer_; }

  const Group& own_among(const std::vector<Group>& groups) const {
    return *std::ranges::find_if(groups, [&](const Group& group) { return ranks_.rank() < group.ranks.end; });
  }

  std::vector<Group> choose_groups(data::ParallelWriter& writer) const {
    std::vector<Group> groups = form_groups(inputs_.sizes(), ranks_.size());
    const Group& own = own_among(groups);
    const Range to_read = own.ranks.begin == ranks_.rank() ? own.files : Range{};
    if (groups.size() > 1 && inputs_.are_shared(to_read, ranks_) && writer.is_directory_shared())
      return groups;
    return {{.files = {0, std::ssize(inputs_.paths())}, .ranks = {0, ranks_.size()}}};
  }

  void begin_reading(Range files) {
    reader_.emplace(settings_, *tokenizer_, inputs_.paths(), files);
    unencoded_.clear();
    read_error_ = nullptr;
  }

  // By the first record that has a shape. What is read for that is kept, since a pipe cannot be read again.
  void choose_kind() {
    constexpr std::size_t kMostSearched = 256;  // chunks
    std::optional<records::Kind> kind;
    ranks_.on_root("rank 0 to read the first record", [&] {
      begin_reading({0, std::ssize(inputs_.paths())});
      for (std::size_t seen = 0; !kind && seen < kMostSearched; ++seen) {
        read(seen + 1);
        if (unencoded_.size() == seen) break;
        kind = kind_of(unencoded_.back(), settings_.columns);
      }
    });
    using enum records::Kind;
    kind_ = static_cast<records::Kind>(
        ranks_.max(static_cast<Index>(kind.value_or(documents)), "the kind of data"));
    if (settings_.are_chats) kind_ = are_pairs(kind_) ? chat_pairs : chats;
    if (kind_ == documents || kind_ == text_pairs) return;
    ranks_.agree("the others to read the chat template", [&] {
      if (!tokenizer_->has_chat_template()) templated_ = tokenizer_->with_usual_chat_template();
      // A template that is refused is not the fault of the first record.
      text::Conversation greeting;
      greeting.messages.push_back(text::message_of("user", "Hello"));
      encoding().encode_chat(greeting, /*open_reply=*/true);
    });
  }

  bool is_any_at_work(const ShowProgress& show_progress) const {
    struct State {
      Index chunks, bytes, tokens;
    };
    const State mine = {std::ssize(unencoded_), reader_ ? reader_->bytes_read() : 0,
                        part_ ? part_->tokens() : 0};
    Progress progress{.total_bytes = total_bytes_};
    Index chunks = 0;
    for (const State& state : ranks_.all_gather(mine, "the others to read")) {
      chunks += state.chunks;
      progress.bytes += state.bytes;
      progress.tokens += state.tokens;
    }
    if (ranks_.is_root() && show_progress) show_progress(progress);
    return chunks > 0;
  }

  void run_round(ChunkExchange& exchange) {
    // choose_kind() may have read more than a round.
    const auto end =
        unencoded_.begin() + static_cast<Index>(std::min(unencoded_.size(), exchange.round_size()));
    std::vector<Chunk> chunks(std::make_move_iterator(unencoded_.begin()), std::make_move_iterator(end));
    unencoded_.erase(unencoded_.begin(), end);
    const bool is_at_the_error = read_error_ && chunks.empty();
    chunks = exchange.scatter(std::move(chunks));

    const ChunkEncoder encoder{settings_, encoding(), kind_, findings_.first_example.text.empty()};
    std::vector<EncodedChunk> encoded(chunks.size());
    std::vector<Findings> findings(chunks.size());
    std::vector<std::function<void()>> tasks = {[&] { write(); }, [&] { read(exchange.round_size()); }};
    if (is_at_the_error) tasks = {[&] { finish_part(); }};
    for (std::size_t at = 0; at < chunks.size(); ++at)
      tasks.emplace_back([&, at] { encoded[at] = encoder.encode(chunks[at], findings[at]); });
    ranks_.agree("the others to encode their text", [&] { in_parallel(settings_.threads, tasks); });
    for (const Findings& found : findings) findings_.merge(found);
    unwritten_ = exchange.gather(std::move(encoded));
  }

  // An error waits until all before it is written, which may hold an earlier one.
  void read(std::size_t chunks) try {
    std::size_t bytes = 0;
    for (const Chunk& chunk : unencoded_) bytes += chunk.text.size();
    while (reader_ && unencoded_.size() < chunks && bytes < kMostBytesPerRound && !read_error_) {
      std::optional<Chunk> chunk = reader_->next();
      if (!chunk) return;
      bytes += chunk->text.size();
      unencoded_.push_back(std::move(*chunk));
    }
  } catch (const InputError&) {
    read_error_ = std::current_exception();
  }

  void write() {
    for (const EncodedChunk& chunk : std::exchange(unwritten_, {})) write(chunk);
  }

  void write(const EncodedChunk& chunk) {
    if (!chunk.error.empty()) throw InputError(chunk.error);
    const bool are_examples = kind_ != records::Kind::documents;
    const std::span ids = chunk.ids;
    Index done = 0;
    for (const auto& [tokens, of] : chunk.boundaries) {
      part_->append(ids.subspan(done, tokens - done));
      done = tokens;
      // An example has its ending already.
      if (of == EncodedChunk::Boundary::Of::entry) {
        part_->end_entry();
      } else if (!part_->end_document(/*with_id=*/settings_.end_of_document && !are_examples)) {
        if (settings_.keep_empty) {
          part_->add_empty_document();
        } else {
          ++empty_documents_;
        }
      }
    }
    part_->append(ids.subspan(done));
    if (are_examples) part_->append_mask(chunk.mask);
  }

  void finish_part() {
    if (!reader_) return;
    write();
    if (read_error_) std::rethrow_exception(read_error_);
    findings_.merge(reader_->findings());
    findings_.merge(
        {.empty_documents = empty_documents_, .documents = part_->documents(), .tokens = part_->tokens()});
  }

  void check(const Findings& findings) const {
    if (findings.tokens == 0 && findings.bad_records > 0) {
      const Remark& first = findings.first_bad_records.front();
      throw InputError(fmt::format("no record can be used; the first is {}: {}", first.place, first.text));
    }
    if (findings.tokens == 0) {
      throw InputError(
          fmt::format("there is no text in {}; give files that hold some",
                      settings_.inputs.size() == 1 ? settings_.inputs.front() : "any of the inputs"));
    }
    for (const std::string& column : settings_.columns.expected()) {
      if (std::ranges::any_of(findings.columns, [&](const auto& use) {
            const std::string_view key = std::string_view(use.first).substr(use.first.find('.') + 1);
            return use.second &&
                   (records::is_same_name(use.first, column) || records::is_same_name(key, column));
          }))
        continue;
      throw InputError(fmt::format("--columns names {}, which no record has a use for; check its spelling",
                                   records::in_quotes(column)));
    }
  }

  const Settings& settings_;
  const comm::Communicator& ranks_;
  Inputs inputs_;
  std::optional<Index> total_bytes_ = inputs_.total_bytes();
  std::unique_ptr<text::Tokenizer> tokenizer_;
  std::unique_ptr<text::Tokenizer> templated_;  // if the tokenizer had to be given a chat template
  records::Kind kind_ = records::Kind::documents;
  Findings findings_;

  // On the first rank of a group.
  std::optional<ChunkReader> reader_;
  data::DatasetWriter* part_ = nullptr;
  std::vector<Chunk> unencoded_;
  std::vector<EncodedChunk> unwritten_;
  std::exception_ptr read_error_;
  Index empty_documents_ = 0;
};

}  // namespace

Prepared prepare(const Settings& settings, const comm::Communicator& ranks,
                 const ShowProgress& show_progress) {
  return Preparer(settings, ranks).run(show_progress);
}

}  // namespace lockstep::prepare
