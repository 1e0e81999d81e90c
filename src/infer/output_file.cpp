#include "infer/output_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.hpp"
#include "infer/reply_line.hpp"
#include "store/checksum.hpp"
#include "store/run_files.hpp"
#include "text/json.hpp"

namespace lockstep::infer {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIdentityFile = "identity.json";
constexpr std::string_view kChecksumsFile = "checksums";
constexpr Index kChecksumBytes = 17;  // with the line end

// Seconds between two writes.
constexpr double kShortestInterval = 0.05;
constexpr double kLongestInterval = 10;

constexpr std::string_view kStartAgain = "remove it to start again, or choose another --output";

// `row` has no line end, and nor has the result.
std::string checksum_of(std::string_view row) { return fmt::format("{:016x}", store::checksum(row)); }

Index size_of(const fs::path& path) { return fs::exists(path) ? static_cast<Index>(fs::file_size(path)) : 0; }

void write_durably(const File& file, Index offset, std::string_view text) {
  file.write_at(offset, std::as_bytes(std::span(text)));
  file.sync();
}

}  // namespace

OutputFile::OutputFile(const fs::path& path, Identity identity, Index total_rows) try
    : name_(path.string()),
      path_(fs::weakly_canonical(fs::absolute(path))),
      folder_(path_.string() + ".progress"),
      identity_(std::move(identity)) {
  if (!path_.has_filename() || (fs::exists(path) && !fs::is_regular_file(path))) {
    throw InputError(
        fmt::format("--output {} is not a regular file; name one, or leave --output out for stdout", name_));
  }
  if (size_of(path_) > 0 && !fs::exists(folder_ / kIdentityFile)) {
    throw InputError(fmt::format("{} exists, and without {} no job can resume it; {}", name_,
                                 (folder_.filename() / kIdentityFile).string(), kStartAgain));
  }
  fs::create_directories(folder_);
  lock_.emplace(folder_);
  if (size_of(path_) == 0) return;
  refuse_other_identity();
  find_rows(total_rows);
} catch (const SettingError& in_use) {
  const std::string& problem = in_use.problem();
  throw InputError(fmt::format("{} {}; wait for it to end, or choose another --output", path.string(),
                               problem.substr(0, problem.rfind(';'))));
} catch (const std::system_error& error) {
  throw InputError(
      fmt::format("--output {} cannot be written ({}); choose a writable directory with free space",
                  path.string(), error.code().message()));
}

OutputFile::~OutputFile() {
  if (file_) store::mark_failed(folder_ / store::kStatusFile);
}

void OutputFile::refuse_other_identity() const {
  const auto before =
      nlohmann::json::parse(read_file(folder_ / kIdentityFile), nullptr, /*allow_exceptions=*/false);
  if (!before.is_object())
    throw InputError(
        fmt::format("{} cannot be resumed, as its {} is damaged; {}", name_, kIdentityFile, kStartAgain));
  const nlohmann::json now = identity_;
  for (const nlohmann::json* const either : {&before, &now}) {
    for (const auto& item : either->items()) {
      const std::string& name = item.key();
      const nlohmann::json& then = text::member(before, name.c_str());
      if (then == text::member(now, name.c_str())) continue;
      const bool is_option = name.starts_with("--");
      const std::string how = !is_option ? fmt::format("with {}", name)
                              : then.is_string()
                                  ? fmt::format("with {} {:.60}", name, then.get<std::string>())
                                  : fmt::format("without {}", name);
      throw InputError(
          fmt::format("{} was begun {}; repeat the command that began it, {}", name_, how, kStartAgain));
    }
  }
}

void OutputFile::find_rows(Index total_rows) {
  std::ifstream file(path_), checksums(folder_ / kChecksumsFile);
  if (!file) throw std::system_error(errno, std::generic_category());
  file.exceptions(std::ios::badbit);
  for (std::string row, checksum; std::getline(file, row); ++rows_, bytes_ += std::ssize(row) + 1) {
    const bool is_whole = !file.eof();
    const bool was_written = !std::getline(checksums, checksum).fail();
    if (is_whole && was_written && checksum == checksum_of(row)) {
      if (is_error_line(row)) ++errors_;
      continue;
    }
    // A kill cuts a row short, and a node that fails may leave zeros.
    if (!is_whole && row.starts_with('{') && rows_ < total_rows) return;
    if (was_written && row.find('\0') != std::string::npos) return;
    throw InputError(
        fmt::format("{}:{}: this line is not what the job wrote; put the file back as it was, {}", name_,
                    rows_ + 1, kStartAgain));
  }
}

void OutputFile::begin(const Log& log) {
  checksums_.emplace(folder_ / kChecksumsFile, O_WRONLY | O_CREAT);
  file_.emplace(path_, O_WRONLY | O_CREAT);
  if (size_of(path_) > bytes_) {
    log.warning("{} is torn after {} rows, and goes on from there", name_, rows_);
    fs::resize_file(path_, bytes_);
  }
  // An old row must not come back beside new checksums.
  file_->sync();
  fs::resize_file(checksums_->path(), rows_ * kChecksumBytes);
  if (rows_ == 0) replace_file(folder_ / kIdentityFile, nlohmann::json(identity_).dump(2) + '\n');
  replace_file(folder_ / store::kStatusFile, store::line_of(store::Status::running));
}

void OutputFile::add(std::string_view row) {
  unwritten_ += row;
  unwritten_checksums_ += checksum_of(row.substr(0, row.size() - 1)) + '\n';
  ++rows_;
  if (is_error_line(row)) ++errors_;
}

void OutputFile::flush_if_due() {
  if (since_flush_.seconds() >= flush_interval_) flush();
}

void OutputFile::flush() {
  if (unwritten_.empty()) return;
  const Stopwatch watch;
  write_durably(checksums_.value(), rows_ * kChecksumBytes - std::ssize(unwritten_checksums_),
                unwritten_checksums_);
  write_durably(file_.value(), bytes_, unwritten_);
  bytes_ += std::ssize(unwritten_);
  unwritten_.clear();
  unwritten_checksums_.clear();
  // The first rows show soon. Later on, waiting for the disk takes 1% of the time.
  flush_interval_ = std::clamp(std::min(1.25 * flush_interval_, 100 * watch.seconds()), kShortestInterval,
                               kLongestInterval);
  since_flush_ = {};
}

void OutputFile::end(store::Status status) {
  flush();
  replace_file(folder_ / store::kStatusFile, store::line_of(status));
  file_.reset();
}

}  // namespace lockstep::infer
