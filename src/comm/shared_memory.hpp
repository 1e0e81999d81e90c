#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "comm/window.hpp"

namespace lockstep::comm {

// Bytes that one rank of a node writes once, and all of them read. Making and destroying it are collective.
class SharedMemory {
 public:
  // `fill` runs on the node's first rank and must not communicate; all ranks throw what it throws. If `bytes`
  // would take more than half of the room for windows, each rank gets a copy.
  SharedMemory(const Communicator& node, Index bytes, const std::function<void(std::byte*)>& fill);

  // Collective: how many copies of `bytes` the node would hold.
  static int copies(const Communicator& node, Index bytes);

  // Aligned for any number.
  const std::byte* data() const { return data_; }
  // Whether there was no room for a shared copy.
  bool is_replicated() const { return is_replicated_; }

 private:
  std::optional<Window> window_;
  std::unique_ptr<std::byte[]> copy_;
  std::byte* data_ = nullptr;
  bool is_replicated_ = false;
};

}  // namespace lockstep::comm
