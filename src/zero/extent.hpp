#pragma once

#include <span>

#include "core/view.hpp"
#include "zero/settings.hpp"

namespace lockstep::aio {
class ScratchFile;
}

namespace lockstep::zero {

// Consecutive bytes in one of the homes.
struct Extent {
  Home home = Home::device;
  Range bytes;  // from one of these:
  std::byte* base = nullptr;
  const aio::ScratchFile* file = nullptr;

  Extent slice(Range part) const {
    return {home, {bytes.begin + part.begin, bytes.begin + part.end}, base, file};
  }
  // Unless it is on disk.
  Memory memory() const { return {base + bytes.begin, bytes.size()}; }

  // To and from the host's memory, at once and on any thread. Storage::flush must follow a write.
  void read(std::byte* to) const;
  void write(const std::byte* from) const;
};

inline Extent on_device(Memory memory) { return {Home::device, {0, memory.size}, memory.data}; }

// An extent of fp32 numbers.
struct Stored {
  Extent extent;

  Index size() const { return extent.bytes.size() / Index{sizeof(float)}; }
  Extent at(Index first, Index count) const {
    return extent.slice({first * Index{sizeof(float)}, (first + count) * Index{sizeof(float)}});
  }
  void read(Index first, std::span<float> to) const {
    at(first, std::ssize(to)).read(std::as_writable_bytes(to).data());
  }
  void write(Index first, std::span<const float> from) const {
    at(first, std::ssize(from)).write(std::as_bytes(from).data());
  }
};

}  // namespace lockstep::zero
