#include "infer/prompt_file.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/random.hpp"
#include "ops/device.hpp"

namespace lockstep::infer {
namespace {

using records::Container;

constexpr Index kLargestPipe = Index{1} << 30;  // bytes

}  // namespace

PromptFile::PromptFile(std::string path, const Prompting& prompting, std::string encoding)
    : path_(std::move(path)), prompting_(prompting), encoding_(std::move(encoding)) {
  open();
  std::error_code unknown;
  const bool is_pipe = !std::filesystem::is_regular_file(path_, unknown);
  Index bytes = 0;
  while (std::optional<records::Batch> batch = source_->next()) {
    if (!batch->problem.empty())
      throw InputError(fmt::format("{}: {}", place_of({batch->first_row}), batch->problem));
    bytes += std::ssize(batch->text);
    if (is_pipe && bytes > kLargestPipe) {
      throw InputError(fmt::format("{} is a pipe with more than {} of prompts; save them, and give the file",
                                   path_, format_bytes(kLargestPipe)));
    }
    if (is_pipe) of_pipe_.push_back(*batch);
    batch_ = *std::move(batch);
    checksums_.push_back(checksum_with_batch(std::ssize(checksums_) - 1));
    for (at_ = 0; const std::optional<Record> record = next_in_batch(); ++count_) {
      if (container_ == Container::text)
        throw InputError(fmt::format("{}: it is not JSON, or a table with a header; {}", place_of(*record),
                                     kExampleOfPrompt));
    }
  }
  if (count_ == 0) throw InputError(fmt::format("{} has no prompts; {}", path_, kExampleOfPrompt));
  find_columns();
}

// Some record must have each that --columns names, or a slip would go unnoticed beside a "prompt".
void PromptFile::find_columns() {
  const auto is_mapped = [&columns = prompting_.columns](const std::string& column) {
    return columns.match(records::Field::prompt, column) == records::Columns::Match::mapped ||
           columns.match(records::Field::messages, column) == records::Columns::Match::mapped;
  };
  std::vector<std::string> missing = prompting_.columns.expected();
  std::erase_if(missing, std::not_fn(is_mapped));
  const bool omits_nulls = container_ == Container::parquet || container_ == Container::arrow;
  const auto is_done = [&] { return missing.empty() && omits_null_prompts_ == omits_nulls; };
  if (is_done()) return;
  constexpr std::size_t kMostListed = 20;
  std::set<std::string> found;
  rewind(0);
  for (Index number = 0; number < count_ && !is_done(); ++number) {
    const Record record = next();
    try {
      for (const std::string& key : keys_of(record.json)) {
        std::erase_if(missing, [&](const std::string& column) { return records::is_same_name(column, key); });
        if (is_mapped(key) || records::is_same_name(key, "prompt") || records::is_same_name(key, "messages"))
          omits_null_prompts_ = omits_nulls;
        if (found.size() < kMostListed) found.insert(records::in_quotes(key));
      }
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", place_of(record), error.what()));
    }
  }
  if (missing.empty()) return;
  throw InputError(fmt::format("--columns names {}, which {} does not have; choose among {}",
                               records::in_quotes(missing.front()), path_, fmt::join(found, ", ")));
}

void PromptFile::open() {
  const records::Columns& columns = prompting_.columns;
  records::Options options{.encoding = encoding_};
  // These tell where a table's header is, and what separates its cells.
  options.is_used = [&](std::string_view column) {
    return columns.match(records::Field::prompt, column) != records::Columns::Match::none ||
           columns.match(records::Field::messages, column) != records::Columns::Match::none;
  };
  source_ = records::open_source(path_, options);
  container_ = source_->container();
  if (container_ != Container::parquet && container_ != Container::arrow) return;
  options.is_used = [this](std::string_view column) {
    const std::string key(column);
    return prompting_.kept.contains(key) ||
           !(prompting_.ignored.contains(key) || prompting_.columns.is_left_out(key));
  };
  source_ = records::open_source(path_, options);
}

bool PromptFile::has_only_strings() const {
  return container_ == Container::csv || container_ == Container::tsv;
}

store::Checksum PromptFile::checksum_with_batch(Index number) const {
  return mix64(checksums_[number] + store::checksum(batch_.text));
}

void PromptFile::rewind(Index first) {
  if (of_pipe_.empty()) open();
  batches_read_ = 0;
  at_ = batch_.text.size();
  for (Index skipped = 0; skipped < first; ++skipped) next();
}

PromptFile::Record PromptFile::next() {
  for (;; ++batches_read_) {
    if (std::optional<Record> record = next_in_batch()) return *std::move(record);
    batch_ = of_pipe_.empty() ? source_->next().value_or(records::Batch{}) : of_pipe_.at(batches_read_);
    at_ = 0;
    if (checksum_with_batch(batches_read_) != checksums_.at(batches_read_ + 1))
      throw InputError(fmt::format("{} has changed since this job began; put it back as it was", path_));
  }
}

std::optional<PromptFile::Record> PromptFile::next_in_batch() {
  const std::string_view text = batch_.text;
  while (at_ < text.size()) {
    const std::string_view line = text.substr(at_, text.find('\n', at_) - at_);
    at_ += line.size() + 1;
    const Index row = batch_.first_row++;
    if (line.find_first_not_of(" \t") != std::string_view::npos) return Record{row, std::string(line)};
  }
  return std::nullopt;
}

Survey survey(PromptFile& file, Index first, const Prompting& prompting,
              const std::function<bool(Index next)>& goes_on) {
  const Index bytes_at_once = ops::thread_count() * Index{records::kBatchBytes};
  Survey found;
  file.rewind(first);
  for (Index next = first; next < file.count() && goes_on(next);) {
    std::vector<PromptFile::Record> records;
    for (Index bytes = 0; next < file.count() && bytes < bytes_at_once; ++next)
      bytes += std::ssize(records.emplace_back(file.next()).json);
    std::vector<Prompt> prompts(records.size());
    ops::run_on_host_threads("infer::survey", std::ssize(records), [&](Index at) {
      try {
        prompts[at] = parse_prompt(prompting, records[at].json);
      } catch (const InputError& error) {
        throw InputError(fmt::format("{}: {}", file.place_of(records[at]), error.what()));
      }
    });
    for (Index at = 0; at < std::ssize(records); ++at) {
      if (prompts[at].error.empty()) {
        found.demand.add(prompts[at].request, prompting.samples.value_or(1), prompting.context);
      } else if (found.errors++ == 0) {
        found.first_error = fmt::format("{}: {}", file.place_of(records[at]), prompts[at].error);
      }
    }
  }
  return found;
}

}  // namespace lockstep::infer
