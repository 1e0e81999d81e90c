#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

namespace lockstep::text {

template <class T>
struct HugePageAllocator {
  using value_type = T;
  static constexpr std::size_t kHugePageBytes = 2 << 20;

  HugePageAllocator() = default;
  template <class Other>
  explicit HugePageAllocator(const HugePageAllocator<Other>& /*other*/) {}

  static std::align_val_t alignment_for(std::size_t count) {
    return std::align_val_t{count * sizeof(T) >= kHugePageBytes ? kHugePageBytes : alignof(T)};
  }

  T* allocate(std::size_t count) {
    void* memory = ::operator new(count * sizeof(T), alignment_for(count));
    if (count * sizeof(T) >= kHugePageBytes) ::madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }

  void deallocate(T* memory, std::size_t count) { ::operator delete(memory, alignment_for(count)); }
  bool operator==(const HugePageAllocator&) const = default;
};

// For megabytes that are read at random places: with small pages, most reads would also miss the TLB.
template <class T>
using Table = std::vector<T, HugePageAllocator<T>>;

}  // namespace lockstep::text
