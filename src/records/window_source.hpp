#pragma once

#include <string>
#include <utility>
#include <vector>

#include "records/source.hpp"
#include "records/window.hpp"

namespace lockstep::records {

// What the sources have in common: each cuts the text of a window into batches.
class WindowSource : public Source {
 public:
  WindowSource(Window window, Container container) : window_(std::move(window)), container_(container) {}

  Container container() const override { return container_; }
  Index stored_bytes_read() const override { return window_.feed().stored_bytes_read(); }
  std::vector<std::string> unread_columns() const override { return window_.feed().unread_columns(); }

 protected:
  Window& window() { return window_; }
  const Window& window() const { return window_; }

 private:
  Window window_;
  Container container_;
};

}  // namespace lockstep::records
