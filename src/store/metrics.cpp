#include "store/metrics.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <charconv>
#include <fstream>
#include <iterator>
#include <string>

#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

constexpr std::string_view kColumns =
    "step,tokens,loss,lr,grad_norm,loss_scale,seconds,valid_loss,tokens_per_s\n";

// The bytes up to the end of the last complete row of a step no later than `step`; 0 without such a row.
Index length_through(const File& file, Index step) {
  std::ifstream lines(file.path(), std::ios::binary);
  Index length = 0;
  Index position = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    position += std::ssize(line) + 1;
    Index row_step = 0;
    std::from_chars(line.data(), line.data() + line.size(), row_step);
    if (row_step >= 1 && row_step <= step) length = position;
  }
  if (!lines.eof()) file.fail("read");
  return length;
}

}  // namespace

Metrics::Metrics(const comm::Communicator& ranks, const RunDirectory& directory, Index resumed_step) {
  ranks.agree("the metrics file", [&] {
    if (!ranks.is_root()) return;
    const File& file = file_.emplace(directory.path() / kMetricsFile, O_WRONLY | O_CREAT);
    length_ = length_through(file, resumed_step);
    if (::ftruncate(file.descriptor(), length_) != 0) file.fail("write");
    if (length_ == 0) write(kColumns);
  });
}

void Metrics::append(const MetricsRow& row) {
  // fmt writes the shortest decimal that reads back as the same float or double.
  fmt::memory_buffer line;
  fmt::format_to(std::back_inserter(line), "{},{},{},{},{},{},{},", row.step, row.tokens, row.loss, row.lr,
                 row.grad_norm, row.loss_scale, row.seconds);
  if (row.valid_loss) fmt::format_to(std::back_inserter(line), "{}", *row.valid_loss);
  fmt::format_to(std::back_inserter(line), ",{}\n", row.tokens_per_s);
  write({line.data(), line.size()});
}

void Metrics::sync() {
  if (file_) file_->sync();
}

void Metrics::write(std::string_view text) {
  if (!file_) return;
  file_->write_at(length_, std::as_bytes(std::span(text)));
  length_ += std::ssize(text);
}

}  // namespace lockstep::store
