#pragma once

#include <filesystem>
#include <optional>

#include "core/interruption.hpp"

namespace lockstep::interchange {

// A model directory that appears whole or not at all. Its files are written into a draft beside it, which
// destruction removes unless it was published.
class Destination {
 public:
  // Throws InputError if `path` cannot be written, or holds anything. With `overwrite` it may hold a model's
  // files, and no others.
  Destination(const std::filesystem::path& path, bool overwrite);
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination();

  const std::filesystem::path& draft() const { return draft_; }
  // The draft's files must have been synced.
  void publish();

 private:
  void check_replaceable() const;

  std::filesystem::path given_;
  std::filesystem::path path_;
  std::filesystem::path draft_;
  std::optional<RemoveIfInterrupted> unfinished_;
  bool overwrite_;
};

}  // namespace lockstep::interchange
