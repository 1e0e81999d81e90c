#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine.hpp"

namespace lockstep::engine {

// A checksum of a step's loss and summed gradient. It is the same on all ranks, and no layout changes it.
class Fingerprint {
 public:
  explicit Fingerprint(Index tensors) : of_tensors_(tensors) {}

  void take(const Gradient& gradient);

  std::uint64_t value() const { return value_; }
  // By ParameterId. A run keeps them for every step, so they are only long enough to say where it differs.
  std::span<const std::uint16_t> of_tensors() const { return of_tensors_; }

 private:
  std::uint64_t value_ = 0;
  std::vector<std::uint16_t> of_tensors_;
};

}  // namespace lockstep::engine
