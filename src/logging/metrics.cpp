#include "logging/metrics.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>
#include <utility>

#include "core/error.hpp"
#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

// The bytes up to the end of the last complete row that counts no higher than `last`; 0 without such a row.
Index length_through(const File& file, Index last) {
  std::ifstream lines(file.path(), std::ios::binary);
  Index length = 0;
  Index position = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    position += std::ssize(line) + 1;
    Index count = -1;  // the header has none
    std::from_chars(line.data(), line.data() + line.size(), count);
    if (last > 0 && count >= 0 && count <= last) length = position;
  }
  if (!lines.eof()) file.fail("read");
  return length;
}

constexpr std::string_view kColumns =
    "step,tokens,loss,lr,grad_norm,loss_scale,seconds,valid_loss,tokens_per_s";
constexpr std::string_view kLastColumn = ",fingerprint";

std::string columns_of_task(std::string_view name) {
  return fmt::format(",{0}/accuracy,{0}/accuracy_norm", name);
}

std::string header_line_of(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// A spreadsheet may have saved it with semicolons or quotes, and our rows would then spoil it.
void refuse_other_columns(const std::filesystem::path& path) {
  const std::string header = header_line_of(path);
  if (header.size() < kColumns.size() || header.find(kColumns) != std::string::npos) return;
  throw InputError(
      fmt::format("{} no longer begins with {}; save it so again, or move it away to go on with a new one",
                  path.string(), kColumns));
}

std::vector<std::string> tasks_in(const std::filesystem::path& path) {
  std::vector<std::string> names;
  std::istringstream columns(header_line_of(path));
  for (std::string column; std::getline(columns, column, ',');) {
    if (column.ends_with("/accuracy")) names.push_back(column.substr(0, column.rfind('/')));
  }
  return names;
}

// `columns` has a comma before each name. They are empty in the rows that the file has, and so is the last
// column if the file is of a release without it.
void add_columns(const std::filesystem::path& path, const std::string& columns) {
  const std::string header = header_line_of(path);
  const bool has_last = header.find(kLastColumn) != std::string::npos;
  if (header.empty() || (columns.empty() && has_last)) return;
  const std::string cells(std::ranges::count(columns, ','), ',');
  std::istringstream lines(read_file(path));
  std::string wider;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    if (!has_last) line += wider.empty() ? kLastColumn : ",";
    wider += line.insert(std::min(line.rfind(','), line.size()), wider.empty() ? columns : cells) + '\n';
  }
  replace_file(path, wider);
}

}  // namespace

RowFile::RowFile(const std::filesystem::path& path, std::string_view header, Index resumed)
    : file_(path, O_WRONLY | O_CREAT), length_(length_through(file_, resumed)) {
  if (::ftruncate(file_.descriptor(), length_) != 0) file_.fail("write");
  if (length_ == 0) append(header);
}

void RowFile::append(std::string_view text) {
  unwritten_ += text;
  file_.write_at(length_, std::as_bytes(std::span(unwritten_)));
  length_ += std::ssize(unwritten_);
  unwritten_.clear();
}

void RowFile::sync() {
  append("");
  file_.sync();
}

Metrics::Metrics(const comm::Communicator& ranks, const store::RunDirectory& directory, Index resumed_step,
                 model::Objective objective, std::span<const data::Task> tasks)
    : objective_(std::move(objective)) {
  std::string header(kColumns);
  for (const std::string_view prefix : {"", "valid_"}) {
    if (prefix.empty() && !objective_.logs_each_step) continue;
    for (const std::string_view name : std::span(objective_.metrics).subspan(1))
      header += fmt::format(",{}{}", prefix, name);
  }
  ranks.on_root("the metrics file", [&] {
    const std::filesystem::path path = directory.path() / store::kMetricsFile;
    if (resumed_step > 0) {
      refuse_other_columns(path);
      tasks_ = tasks_in(path);
    }
    std::string added;
    for (const data::Task& task : tasks) {
      if (std::ranges::count(tasks_, task.name) == 0)
        added += columns_of_task(tasks_.emplace_back(task.name));
    }
    if (resumed_step > 0) add_columns(path, added);
    for (const std::string& name : tasks_) header += columns_of_task(name);
    file_.emplace(path, header.append(kLastColumn) + '\n', resumed_step);
  });
}

void Metrics::append(const MetricsRow& row) {
  if (!file_) return;
  // fmt writes the shortest decimal that reads back as the same float or double.
  fmt::memory_buffer line;
  fmt::format_to(std::back_inserter(line), "{},{},{},{},{},{},{},", row.step, row.tokens, row.loss, row.lr,
                 row.grad_norm, row.loss_scale, row.seconds);
  if (row.valid_loss) fmt::format_to(std::back_inserter(line), "{}", *row.valid_loss);
  fmt::format_to(std::back_inserter(line), ",{}", row.tokens_per_s);
  const auto add_metrics = [&](const engine::Loss& loss) {
    for (Index metric = 1; metric < std::ssize(objective_.metrics); ++metric) {
      line.push_back(',');
      if (loss.targets > 0) fmt::format_to(std::back_inserter(line), "{}", loss.mean(metric));
    }
  };
  if (objective_.logs_each_step) add_metrics(row.training);
  add_metrics(row.validation);
  for (const std::string& name : tasks_) {
    const auto score = std::ranges::find(row.tasks, name, &data::TaskScore::name);
    if (score == row.tasks.end()) {
      line.append(std::string_view(",,"));
    } else {
      fmt::format_to(std::back_inserter(line), ",{},{}", score->accuracy, score->accuracy_norm);
    }
  }
  fmt::format_to(std::back_inserter(line), ",{:016x}\n", row.fingerprint);
  file_->append({line.data(), line.size()});
}

void Metrics::sync() {
  if (file_) file_->sync();
}

std::vector<std::uint64_t> read_fingerprints(const std::filesystem::path& path) {
  constexpr Index kMostRows = Index{1} << 28;  // a higher step is damage
  std::vector<std::uint64_t> by_step(1);
  const bool has_column = header_line_of(path).find(kLastColumn) != std::string::npos;
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const char* const end = line.data() + line.size();
    Index step = 0;
    std::from_chars(line.data(), end, step);
    if (step < 1 || step > kMostRows) continue;
    by_step.resize(std::max(std::ssize(by_step), step + 1));
    if (has_column) std::from_chars(line.data() + (line.rfind(',') + 1), end, by_step[step], 16);
  }
  return by_step;
}

}  // namespace lockstep::logging
