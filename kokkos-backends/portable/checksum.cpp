#include "ops/checksum.hpp"

#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// The sum is of integers, so the order in which the lanes add to it changes nothing.
template <class Bits>
void add_hashes(Matrix<const Bits> x, Bits infinity, RandomKey key, std::uint64_t* sum) {
  constexpr Index kStripElements = 1 << 16;
  constexpr Index kRowLanes = kOnHost ? 1 : kLanes;
  constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  const Index strip_rows = ceil_div(kStripElements, x.cols);
  for_each(
      "ops::add_checksum", ceil_div(x.rows, strip_rows) * kRowLanes, KOKKOS_LAMBDA(Index task) {
        const Range rows = piece_of(x.rows, strip_rows, task / kRowLanes);
        std::uint64_t own = 0;
        for (Index row = rows.begin; row < rows.end; ++row) {
          const std::uint64_t of_row = key.at(row).bits();
          for (Index col = task % kRowLanes; col < x.cols; col += kRowLanes) {
            // Instruction sets differ in their NaNs, and in the signs of zeros.
            const Bits magnitude = x(row, col) & kMagnitude;
            const Bits bits = magnitude > infinity ? Bits{kMagnitude}
                              : magnitude == 0     ? magnitude
                                                   : x(row, col);
            own += mix64(of_row + (static_cast<std::uint64_t>(col) << 32) + bits);
          }
        }
        Kokkos::atomic_add(sum, own);
      });
}

}  // namespace
}  // namespace lockstep::portable

namespace lockstep::ops {

void add_checksum(ConstTensor x, RandomKey key, std::uint64_t* sum) {
  if (x.rows == 0 || x.cols == 0) return;
  if (x.precision == Precision::fp32)
    return portable::add_hashes<std::uint32_t>(x.as<std::uint32_t>(), 0x7f800000, key, sum);
  const std::uint16_t infinity = x.precision == Precision::bf16 ? 0x7f80 : 0x7c00;
  portable::add_hashes<std::uint16_t>(x.as<std::uint16_t>(), infinity, key, sum);
}

}  // namespace lockstep::ops
