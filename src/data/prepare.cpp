#include "data/prepare.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <exception>
#include <filesystem>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "core/processors.hpp"
#include "data/chunk_reader.hpp"
#include "data/chunk_writer.hpp"
#include "data/dataset.hpp"
#include "data/dealer.hpp"
#include "data/record.hpp"
#include "text/conversation.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Long JSON lines make large chunks, and a round then has fewer.
constexpr std::size_t kMostBytesPerRound = 128 << 20;

// Before any work, so that a slip in the last of many names does not cost hours.
void check_input(const std::string& input, const std::string& prefix) {
  if (::access(input.c_str(), R_OK) != 0) {
    throw InputError(fmt::format("cannot read {}: {}; check the path", input, std::strerror(errno)));
  }
  if (fs::is_directory(input)) {
    throw InputError(
        fmt::format("{} is a directory; name its files, as in {}", input, (fs::path(input) / "*").string()));
  }
  for (const std::string_view extension : kDatasetExtensions) {
    std::error_code ignored;
    if (!fs::equivalent(input, prefix + std::string(extension), ignored)) continue;
    throw InputError(
        fmt::format("--output {} would overwrite the input {}; choose another prefix", prefix, input));
  }
}

// A mask that the manifest does not know of is the user's own work.
bool has_own_mask(const std::string& prefix) try {
  return read_manifest(prefix + ".json").value_or(Manifest{}).loss_mask;
} catch (const InputError&) {
  return false;
}

// Unasked, only what we wrote is replaced.
void check_output(const std::string& prefix, bool overwrite) {
  if (const fs::path name = fs::path(prefix).filename(); name.empty() || name == "." || name == "..") {
    throw InputError(fmt::format("--output `{}` names no file; give a prefix, such as {}", prefix,
                                 (fs::path(prefix) / "corpus").string()));
  }
  if (const std::string meant = prefix_of(prefix); meant != prefix) {
    throw InputError(fmt::format("--output {} is a prefix, to which .bin, .idx and others are added; give {}",
                                 prefix, meant));
  }
  const bool ours = is_manifest(prefix + ".json");
  std::vector<std::string> foreign;
  for (const std::string_view extension : kDatasetExtensions) {
    const std::string path = prefix + std::string(extension);
    std::error_code ignored;
    const fs::file_status status = fs::symlink_status(path, ignored);
    if (!fs::exists(status)) continue;
    if (!fs::is_regular_file(status) && !fs::is_symlink(status)) {
      throw InputError(fmt::format(
          "--output {} needs the name {}, which is not a file; choose another prefix", prefix, path));
    }
    if (!ours || (extension == ".mask" && !has_own_mask(prefix))) foreign.push_back(path);
  }
  if (foreign.empty() || overwrite) return;
  throw InputError(
      fmt::format("--output {} would replace or delete {}, which `lockstep prepare` did not write; choose "
                  "another prefix, or pass --overwrite",
                  prefix, fmt::join(foreign, ", ")));
}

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

// Works in rounds. While all encode a round's chunks, rank 0 also reads the next round and writes the last.
class Preparer {
 public:
  Preparer(const Preparation& preparation, const comm::Communicator& ranks)
      : preparation_(preparation), ranks_(ranks), dealer_(ranks, preparation.threads) {}

  Prepared run() {
    ranks_.on_root("rank 0 to open the files", [&] { open(); });
    const std::string json = ranks_.broadcast(ranks_.is_root() ? encoding().json() : "", 0, "the tokenizer");
    chats_ = ranks_.max(chats_ ? 1 : 0, "the kind of data") == 1;
    if (!ranks_.is_root()) tokenizer_ = text::tokenizer_from_json(json);

    while (ranks_.max(std::ssize(unencoded_), "rank 0 to read") > 0) run_round();

    Prepared prepared;
    ranks_.on_root("rank 0 to complete the dataset", [&] {
      write();
      if (read_error_) std::rethrow_exception(read_error_);
      prepared = writer_->commit();
    });
    if (templated_) {
      prepared.warnings.emplace_back(
          "the tokenizer has no chat template, so it gets a plain one, which the dataset hands on to the "
          "model");
    }
    return prepared;
  }

 private:
  const text::Tokenizer& encoding() const { return templated_ ? *templated_ : *tokenizer_; }

  void open() {
    for (const std::string& input : preparation_.inputs) check_input(input, preparation_.prefix);
    check_output(preparation_.prefix, preparation_.overwrite);
    tokenizer_ = text::open_tokenizer(preparation_.tokenizer);
    reader_.emplace(preparation_, *tokenizer_);
    chats_ = begins_with_a_chat() || preparation_.format == Format::chat;
    if (chats_ && !tokenizer_->has_chat_template()) templated_ = tokenizer_->with_usual_chat_template();
    // A template that is refused is not the fault of the first line.
    if (chats_)
      encoding().encode_chat({.messages = nlohmann::ordered_json::array({text::message_of("user", "Hello")})},
                             /*open_reply=*/true);
    writer_.emplace(preparation_, encoding(), chats_);
  }

  // Reads as far as the first record. Blank lines before it, of which there may be any number, are kept only
  // as counts.
  bool begins_with_a_chat() {
    while (std::optional<Chunk> chunk = reader_->next()) {
      std::string_view lines = chunk->text;
      Index blank = 0;
      const std::string_view record = chunk->place.plain ? "" : next_record(lines, blank);
      if (!record.empty() || chunk->place.plain || !chunk->refusal.empty()) {
        const bool chat = format_of_record(record, preparation_.json_key) == Format::chat;
        unencoded_.push_back(std::move(*chunk));
        return chat;
      }
      unwritten_.push_back({.place = chunk->place, .lines = {.ended = blank}});
    }
    return false;
  }

  void run_round() {
    const std::vector<Chunk> chunks = dealer_.deal(std::exchange(unencoded_, {}));
    std::vector<EncodedChunk> encoded(chunks.size());
    std::vector<std::function<void()>> tasks;
    if (ranks_.is_root()) tasks = {[&] { write(); }, [&] { read(); }};
    for (std::size_t at = 0; at < chunks.size(); ++at) {
      tasks.emplace_back(
          [&, at] { encoded[at] = encode_chunk(chunks[at], encoding(), preparation_.json_key, chats_); });
    }
    ranks_.agree("the others to encode their text", [&] { in_parallel(preparation_.threads, tasks); });
    unwritten_ = dealer_.collect(std::move(encoded));
    if (ranks_.is_root() && preparation_.show_progress) {
      preparation_.show_progress({reader_->bytes_read(), reader_->total_bytes(), writer_->tokens()});
    }
  }

  // An error waits until all before it is written, which may hold an earlier one.
  void read() try {
    for (std::size_t bytes = 0;
         unencoded_.size() < dealer_.round_size() && bytes < kMostBytesPerRound && !read_error_;) {
      std::optional<Chunk> chunk = reader_->next();
      if (!chunk) return;
      bytes += chunk->text.size();
      unencoded_.push_back(std::move(*chunk));
    }
  } catch (const InputError&) {
    read_error_ = std::current_exception();
  }

  void write() {
    for (const EncodedChunk& chunk : std::exchange(unwritten_, {})) writer_->add(chunk);
  }

  const Preparation& preparation_;
  const comm::Communicator& ranks_;
  Dealer dealer_;
  std::unique_ptr<text::Tokenizer> tokenizer_;
  bool chats_ = false;

  // On rank 0.
  std::unique_ptr<text::Tokenizer> templated_;  // if the tokenizer had to be given a chat template
  std::optional<ChunkReader> reader_;
  std::optional<ChunkWriter> writer_;
  std::vector<Chunk> unencoded_;
  std::vector<EncodedChunk> unwritten_;
  std::exception_ptr read_error_;
};

}  // namespace

Prepared prepare(const Preparation& preparation, const comm::Communicator& ranks) {
  return Preparer(preparation, ranks).run();
}

}  // namespace lockstep::data
