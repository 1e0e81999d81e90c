#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "infer/plan.hpp"
#include "infer/prompts.hpp"
#include "records/source.hpp"
#include "store/checksum.hpp"

namespace lockstep::infer {

// The records of --prompts, as lines of JSON. A job goes through them several times: a file is read again
// each time, and only a pipe is kept in memory. Errors are InputError.
class PromptFile {
 public:
  struct Record {
    Index row;  // as a user counts
    std::string json;
  };

  // Reads it through. `prompting` says which columns matter, and must outlive it.
  PromptFile(std::string path, const Prompting& prompting, std::string encoding);

  Index count() const { return count_; }
  store::Checksum checksum() const { return checksums_.back(); }
  bool has_only_strings() const;
  bool omits_null_prompts() const { return omits_null_prompts_; }
  std::string place_of(const Record& record) const {
    return records::place_of(path_, container_, record.row);
  }

  // Record `first`, from 0, comes next.
  void rewind(Index first);
  // Throws if the file is no longer what it was. There must be one left.
  Record next();

 private:
  void open();
  void find_columns();
  std::optional<Record> next_in_batch();
  store::Checksum checksum_with_batch(Index number) const;

  std::string path_;
  const Prompting& prompting_;
  std::string encoding_;
  records::Container container_{};
  bool omits_null_prompts_ = false;
  Index count_ = 0;
  std::vector<store::Checksum> checksums_{0};  // of the batches before each, and of all
  std::vector<records::Batch> of_pipe_;

  std::unique_ptr<records::Source> source_;
  Index batches_read_ = 0;
  records::Batch batch_;
  std::size_t at_ = 0;  // in its text, where its first_row now begins
};

// What the prompts from some record on ask for.
struct Survey {
  Demand demand;
  Index errors = 0;         // prompts that are empty or too long
  std::string first_error;  // with its place
};

// Checks them all, on the host's threads. `goes_on` is told now and then which record comes next.
Survey survey(PromptFile& file, Index first, const Prompting& prompting,
              const std::function<bool(Index next)>& goes_on);

}  // namespace lockstep::infer
