#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "store/checkpoint_reader.hpp"

// A run's frozen tensors are saved once, as its base: a file beside the checkpoints that never changes. Each
// checkpoint has its manifest, with a line for each tensor's path, type and checksum, and the file is named
// by the checksum of that. All that takes or keeps `ranks` is collective, and throws on all ranks together.
namespace lockstep::store {

// By the tensors' paths.
std::map<std::string, Precision> types_in(const std::string& manifest);

// For a run that has no checkpoint yet. Returns the manifest, once the file is durable.
std::string save_base(const comm::Communicator& ranks, const std::filesystem::path& run,
                      const ShardedState& state);

// What a job that was killed may have left.
void remove_unfinished_base(const std::filesystem::path& run);

// The base of one checkpoint. If it is missing, damaged or another's, that is an InputError and never Damage,
// because the checkpoint itself is whole.
class Base {
 public:
  Base(const comm::Communicator& ranks, const std::filesystem::path& checkpoint, const std::string& manifest);

  const std::filesystem::path& path() const { return path_; }
  const CheckpointReader& reader() const { return reader_; }

  // As CheckpointReader's.
  void load(const ShardedState& state) const;
  void verify() const;
  // Some of the `held` elements of a tensor. It is not collective, and checks nothing.
  void read(const std::string& path, const Selection& held, Range elements, Precision precision,
            std::byte* to) const;

  // Gives `run` a hard link to it, or else a copy, unless it is there already.
  void add_to(const std::filesystem::path& run) const;

 private:
  const comm::Communicator& ranks_;
  std::filesystem::path path_;
  CheckpointReader reader_;
};

}  // namespace lockstep::store
