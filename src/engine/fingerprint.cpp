#include "engine/fingerprint.hpp"

#include <algorithm>
#include <bit>

namespace lockstep::engine {

void Fingerprint::take(const Gradient& gradient) {
  RandomKey hash = RandomKey().at(gradient.targets);
  std::ranges::fill(of_tensors_, 0);
  // Processors differ in their NaNs, and a skipped step leaves nothing of its numbers behind.
  if (gradient.is_usable()) {
    hash = hash.at(std::bit_cast<Index>(gradient.loss));
    for (model::ParameterId id = 0; id < std::ssize(of_tensors_); ++id) {
      const std::uint64_t checksum = gradient.checksums[id];
      hash = hash.at(static_cast<Index>(checksum));
      of_tensors_[id] = static_cast<std::uint16_t>(mix64(checksum));
    }
  }
  value_ = hash.bits();
}

}  // namespace lockstep::engine
