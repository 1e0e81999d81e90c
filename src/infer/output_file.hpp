#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/file.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "store/run_directory.hpp"

namespace lockstep::infer {

// All that a job's rows depend on. An option has its own name and its value; anything else has a name such as
// "another model", and a checksum.
using Identity = std::map<std::string, std::string>;

// The file of --output, which grows by whole rows from job to job. The folder FILE.progress beside it holds
// the lock, the status, the identity, and a checksum of each row. A checksum reaches the disk before its row,
// so whatever happens to a job, the next can tell its own rows from a torn one and from anybody else's.
class OutputFile {
 public:
  // Locks it, and finds the rows that are there. Throws InputError, and changes nothing, if another job is
  // writing it or it holds anything else.
  OutputFile(const std::filesystem::path& path, Identity identity, Index total_rows);
  OutputFile(const OutputFile&) = delete;
  // If an exception has ended the writing, the status is `failed`.
  ~OutputFile();

  const std::filesystem::path& folder() const { return folder_; }
  Index rows() const { return rows_; }
  Index errors() const { return errors_; }  // among the rows

  // Before the first row: drops a torn one, and sets the status `running`.
  void begin(const Log& log);
  // With its line end. It reaches the file at one of the next calls to flush_if_due().
  void add(std::string_view row);
  void flush_if_due();
  void end(store::Status status);

 private:
  void refuse_other_identity() const;
  void find_rows(Index total_rows);
  void flush();

  std::string name_;  // as the user gave it
  std::filesystem::path path_, folder_;
  Identity identity_;
  std::optional<store::DirectoryLock> lock_;
  std::optional<File> file_, checksums_;  // between begin() and end()
  Index rows_ = 0;
  Index errors_ = 0;
  Index bytes_ = 0;  // in the file
  std::string unwritten_, unwritten_checksums_;
  Stopwatch since_flush_;
  double flush_interval_ = 0;  // seconds
};

}  // namespace lockstep::infer
