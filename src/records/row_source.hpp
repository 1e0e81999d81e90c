#pragma once

#include <optional>
#include <string>
#include <utility>

#include "records/window_source.hpp"

namespace lockstep::records {

// A source that makes its rows one by one.
class RowSource : public WindowSource {
 public:
  RowSource(Window window, Container container, Index first_row = 1)
      : WindowSource(std::move(window), container), row_(first_row) {}

  std::optional<Batch> next() final {
    Batch batch{.first_row = row_};
    while (problem_.empty() && batch.text.size() < kBatchBytes && append_row(batch.text)) {
      if (!problem_.empty()) break;
      batch.text += '\n';
      ++row_;
    }
    if (!batch.text.empty()) return batch;
    if (problem_.empty()) return std::nullopt;
    return Batch{.first_row = row_++, .problem = std::exchange(problem_, {})};
  }

 protected:
  // Appends the next row without its line end, or else calls refuse_row(). Returns false at the end.
  virtual bool append_row(std::string& rows) = 0;

  void refuse_row(std::string problem) { problem_ = std::move(problem); }
  // The number of the next row.
  Index row() const { return row_; }
  void pass_row() { ++row_; }

 private:
  Index row_;
  std::string problem_;
};

}  // namespace lockstep::records
