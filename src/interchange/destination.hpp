#pragma once

#include <filesystem>
#include <optional>

#include "core/index.hpp"
#include "core/interruption.hpp"

namespace lockstep::interchange {

// A model's directory or file that appears whole or not at all. It is written as a draft beside its place,
// which destruction removes unless it was published.
class Destination {
 public:
  enum class Kind { directory, gguf_file };

  // Throws InputError if `path` cannot be written, or holds anything. With `overwrite` it may hold a model of
  // that kind, and nothing else.
  Destination(const std::filesystem::path& path, bool overwrite, Kind kind = Kind::directory);
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination();

  // An empty directory, or a file that is yet to be created.
  std::filesystem::path draft() const { return kind_ == Kind::directory ? draft_ : draft_ / "model"; }
  // Throws InputError if the disk has less.
  void expect_room(Index bytes) const;
  // The draft's files must have been synced.
  void publish();

 private:
  void check_replaceable() const;

  std::filesystem::path given_;
  std::filesystem::path path_;
  std::filesystem::path draft_;  // a directory for either kind
  std::optional<RemoveIfInterrupted> unfinished_;
  bool overwrite_;
  Kind kind_;
};

}  // namespace lockstep::interchange
