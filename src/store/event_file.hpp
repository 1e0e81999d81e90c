#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/file.hpp"

namespace lockstep::store {

// One attempt's scalars, as a TensorBoard event file. Failures throw std::system_error.
//
// A series whose tag has " vs " in it has an axis of its own, such as tokens. All others share the main axis,
// on which x never decreases, and each step's points begin with one of them.
class EventFile {
 public:
  // Removes the points beyond `resumed_x` from the files that `run` has in `directory`, so that each step
  // appears once. Other runs' files stay.
  EventFile(const std::filesystem::path& directory, const std::filesystem::path& run, Index resumed_x);

  void add(std::string_view tag, std::string_view tag_suffix, Index x, double value);
  // Writes what was added. Until then nothing is allocated, once the buffers have grown.
  void flush();
  void sync() const { file_.sync(); }

 private:
  void end_event();

  File file_;
  Index length_ = 0;
  std::string tag_, event_, records_;
};

}  // namespace lockstep::store
