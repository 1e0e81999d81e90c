#include "store/checksum.hpp"

#include <algorithm>
#include <bit>

#include "core/random.hpp"

namespace lockstep::store {
namespace {

template <class Bits, class Element>
[[gnu::always_inline]] inline Checksum sum_of_terms(Index first, std::span<const Element> elements) {
  constexpr std::uint64_t kStride = 0x9e3779b97f4a7c15;
  std::uint64_t position = static_cast<std::uint64_t>(first) * kStride;
  Checksum sum = 0;
  for (const Element element : elements) {
    position += kStride;
    sum += mix64(position + std::bit_cast<Bits>(element));
  }
  return sum;
}

#ifdef __x86_64__
// The same loop, for processors that multiply vectors of 64-bit integers.
[[gnu::target("avx512f,avx512dq")]] Checksum checksum_avx512(Index first, std::span<const float> elements) {
  return sum_of_terms<std::uint32_t>(first, elements);
}
#endif

}  // namespace

Checksum checksum(Index first, std::span<const float> elements) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq")) return checksum_avx512(first, elements);
#endif
  return sum_of_terms<std::uint32_t>(first, elements);
}

Checksum checksum(std::string_view text) { return sum_of_terms<std::uint8_t>(0, std::span(text)); }

std::vector<Checksum> combine(const comm::Communicator& ranks, std::span<const Checksum> parts) {
  // In batches of tensors, so that the memory does not grow with the number of ranks.
  const Index batch = std::max(1, (1 << 18) / ranks.size());
  std::vector<Checksum> sums(parts.size());
  std::vector<Checksum> gathered;
  for (Index b = 0; b < ceil_div(std::ssize(parts), batch); ++b) {
    const Range tensors = piece_of(std::ssize(parts), batch, b);
    gathered.resize(tensors.size() * ranks.size());
    ranks.all_gather(parts.subspan(tensors.begin, tensors.size()), std::span(gathered), "checksums");
    for (Index i = 0; i < std::ssize(gathered); ++i) sums[tensors.begin + i % tensors.size()] += gathered[i];
  }
  return sums;
}

}  // namespace lockstep::store
