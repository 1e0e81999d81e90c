#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep::records {

// Where a window's bytes come from. Errors are InputError.
class Feed {
 public:
  virtual ~Feed() = default;

  // The next piece, cut at a place that depends on nothing but the file. Empty only at the end.
  virtual std::string read() = 0;
  virtual Index stored_bytes_read() const = 0;
  virtual std::vector<std::string> unread_columns() const { return {}; }
  // For bytes that the encoding does not have.
  virtual std::string_view remedy() const = 0;
};

}  // namespace lockstep::records
