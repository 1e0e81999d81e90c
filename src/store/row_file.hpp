#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/file.hpp"

namespace lockstep::store {

// A CSV file whose first column counts up from 1, however often the run was restarted. Failures throw
// std::system_error.
class RowFile {
 public:
  // Drops the rows that an earlier attempt wrote beyond `resumed`, which is 0 for a fresh run.
  RowFile(const std::filesystem::path& path, std::string_view header, Index resumed);

  // Whole lines. Those that cannot be written are kept, and tried again by the next call of either.
  void append(std::string_view text);
  void sync();

 private:
  File file_;
  Index length_;
  std::string unwritten_;
};

}  // namespace lockstep::store
