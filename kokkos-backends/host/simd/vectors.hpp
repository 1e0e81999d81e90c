#pragma once

#if defined(LOCKSTEP_GENERIC_VECTORS)
#include "host/families/generic_target.hpp"
#elif defined(__riscv)
#include "host/families/rvv_target.hpp"
#elif defined(__powerpc64__)
#include "host/families/vsx_target.hpp"
#else
#include <hwy/highway.h>
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "core/view.hpp"

// For a loop over an array of vectors that must stay in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 64")

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::int32_t> kIntegers;
constexpr hn::ScalableTag<std::uint32_t> kWords;
constexpr hn::Rebind<std::uint16_t, decltype(kFloats)> kHalves;  // one 16-bit number for each float
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Halves = hn::Vec<decltype(kHalves)>;
using Mask = hn::Mask<decltype(kFloats)>;

constexpr Index kLanes = hn::MaxLanes(kFloats);
// RISC-V has 32 too, but a vector of ours may take two.
constexpr Index kRegisters = HWY_TARGET <= HWY_AVX3 || HWY_TARGET == HWY_NEON ? 32 : HWY_ARCH_PPC ? 64 : 16;
constexpr Index kLineFloats = 16;  // in a cache line

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats zeros() { return hn::Zero(kFloats); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

// A float or a word from memory, in all lanes.
template <class Tag, class Lane>
HWY_INLINE hn::Vec<Tag> load_splat([[maybe_unused]] Tag tag, const Lane& value) {
#if HWY_ARCH_PPC
  // To save forming its address, g++ would take it through another register, in three instructions.
  hn::Vec<Tag> all;
  asm("lxvwsx %x0, %y1" : "=wa"(all) : "Z"(value));
  return all;
#else
  return hn::Set(tag, value);
#endif
}

// Keeps a NaN in `values`. Only x86's maximum does that by itself.
HWY_INLINE Floats at_least(float floor, Floats values) {
  if constexpr (HWY_ARCH_X86) return hn::Max(splat(floor), values);
  return hn::IfThenElse(values < splat(floor), splat(floor), values);
}

HWY_INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
HWY_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// The conversions of core/float16.hpp, with the same bits. The second argument only names the type.
HWY_INLINE Floats widen(Halves bits, Bfloat16 /*type*/) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}
HWY_INLINE Floats widen(Halves bits, Float16 /*type*/) {
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kFloats)>(), bits));
}
// Highway's own conversion truncates. Rounding must not carry a NaN's payload into its sign.
HWY_INLINE Halves narrow(Floats values, Bfloat16 /*type*/) {
  const Words bits = hn::BitCast(kWords, values);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const Words rounded =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), hn::Or(bits, hn::Set(kWords, 0x400000)),
                     bits + hn::Set(kWords, 0x7fff) + odd);
  return hn::DemoteTo(kHalves, hn::BitCast(kIntegers, hn::ShiftRight<16>(rounded)));
}
HWY_INLINE Halves narrow(Floats values, Float16 /*type*/) {
  return hn::BitCast(kHalves, hn::DemoteTo(hn::Rebind<hwy::float16_t, decltype(kFloats)>(), values));
}

// A row in whichever precision its tensor has. Every vector takes the same branch, which costs next to
// nothing, so a kernel needs no copy for each mixture of precisions.
template <class Byte>
struct BasicRow {
  Byte* data = nullptr;
  Precision precision = Precision::fp32;

  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const Byte>>>
  HWY_INLINE operator BasicRow<Const>() const {
    return {data, precision};
  }
};
using Row = BasicRow<std::byte>;
using ConstRow = BasicRow<const std::byte>;

// Of an empty tensor, a row whose data is null.
template <class Byte>
HWY_INLINE BasicRow<Byte> row_in(const BasicTensor<Byte>& tensor, Index row, Index first_column = 0) {
  if (tensor.empty()) return {};
  return {tensor.data + (row * tensor.stride + first_column) * bytes_per_element(tensor.precision),
          tensor.precision};
}

// The lanes of a whole vector, and the first few only.
struct AllLanes {
  HWY_INLINE static Index count() { return kLanes; }
  HWY_INLINE static Floats read(const float* from) { return hn::LoadU(kFloats, from); }
  HWY_INLINE static Halves read(const std::uint16_t* from) { return hn::LoadU(kHalves, from); }
  HWY_INLINE static void write(Floats values, float* to) { hn::StoreU(values, kFloats, to); }
  HWY_INLINE static void write(Halves bits, std::uint16_t* to) { hn::StoreU(bits, kHalves, to); }
  HWY_INLINE static Floats valid_or(Floats values, Floats /*other*/) { return values; }
};

class FirstLanes {
 public:
  HWY_INLINE explicit FirstLanes(Index count) : valid_(hn::FirstN(kFloats, count)), count_(count) {}

  HWY_INLINE Index count() const { return count_; }
  // The other lanes are zero.
  HWY_INLINE Floats read(const float* from) const {
    if constexpr (kMasksFloats) return hn::MaskedLoad(valid_, kFloats, from);
    return read_padded(kFloats, from);
  }
  HWY_INLINE Halves read(const std::uint16_t* from) const {
    if constexpr (kMasksHalves) return hn::MaskedLoad(hn::FirstN(kHalves, count_), kHalves, from);
    return read_padded(kHalves, from);
  }
  HWY_INLINE void write(Floats values, float* to) const {
    if constexpr (kMasksFloats) return hn::BlendedStore(values, valid_, kFloats, to);
    write_padded(values, kFloats, to);
  }
  HWY_INLINE void write(Halves bits, std::uint16_t* to) const {
    if constexpr (kMasksHalves) return hn::BlendedStore(bits, hn::FirstN(kHalves, count_), kHalves, to);
    write_padded(bits, kHalves, to);
  }
  HWY_INLINE Floats valid_or(Floats values, Floats other) const {
    return hn::IfThenElse(valid_, values, other);
  }

 private:
  // NEON cannot mask at all, nor AVX2 16-bit lanes, and Highway's stand-ins would touch memory beyond the
  // row.
  static constexpr bool kMasksFloats = HWY_TARGET != HWY_NEON;
  static constexpr bool kMasksHalves = kMasksFloats && HWY_TARGET != HWY_AVX2;

  template <class Tag, class Lane>
  HWY_INLINE hn::Vec<Tag> read_padded(Tag tag, const Lane* from) const {
    Lane padded[kLanes] = {};
    std::memcpy(padded, from, count_ * sizeof(Lane));
    return hn::LoadU(tag, padded);
  }
  template <class Tag, class Lane>
  HWY_INLINE void write_padded(hn::Vec<Tag> values, Tag tag, Lane* to) const {
    Lane padded[kLanes];
    hn::StoreU(values, tag, padded);
    std::memcpy(to, padded, count_ * sizeof(Lane));
  }

  Mask valid_;
  Index count_;
};

// The vector at one column of any row: floats, Bfloat16s, Float16s or a Row. A loop's body is written once
// for whole vectors and for the short one that ends a row, so a tail has the arithmetic of the rest.
template <class Lanes>
struct At {
  Index column;
  Lanes lanes;

  HWY_INLINE Floats load(const float* row) const { return lanes.read(row + column); }
  template <class Half>
  HWY_INLINE Floats load(const Half* row) const {
    return widen(lanes.read(reinterpret_cast<const std::uint16_t*>(row) + column), Half{});
  }
  HWY_INLINE Floats load(ConstRow row) const {
    if (row.precision == Precision::fp32) return load(reinterpret_cast<const float*>(row.data));
    const Halves bits = lanes.read(reinterpret_cast<const std::uint16_t*>(row.data) + column);
    return row.precision == Precision::bf16 ? widen(bits, Bfloat16{}) : widen(bits, Float16{});
  }

  HWY_INLINE void store(Floats values, float* row) const { lanes.write(values, row + column); }
  template <class Half>
  HWY_INLINE void store(Floats values, Half* row) const {
    lanes.write(narrow(values, Half{}), reinterpret_cast<std::uint16_t*>(row) + column);
  }
  HWY_INLINE void store(Floats values, Row row) const {
    if (row.precision == Precision::fp32) return store(values, reinterpret_cast<float*>(row.data));
    lanes.write(row.precision == Precision::bf16 ? narrow(values, Bfloat16{}) : narrow(values, Float16{}),
                reinterpret_cast<std::uint16_t*>(row.data) + column);
  }

  HWY_INLINE Floats valid_or(Floats values, Floats other) const { return lanes.valid_or(values, other); }
};
using Whole = At<AllLanes>;
using Tail = At<FirstLanes>;

// A whole vector of floats, Bfloat16s or Float16s.
template <class Real>
HWY_INLINE Floats load(const Real* from) {
  return Whole{0}.load(from);
}
template <class Real>
HWY_INLINE void store(Floats values, Real* to) {
  Whole{0}.store(values, to);
}

template <class Body>
HWY_INLINE void for_each_vector(Index columns, const Body& body) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) body(Whole{column});
  if (column < columns) body(Tail{column, FirstLanes(columns - column)});
}

// A sum along a row has this many lanes, whatever a vector's width, so that all instruction sets add in one
// order.
constexpr Index kSumLanes = 16;
constexpr Index kSumVectors = kSumLanes / kLanes;

// The second half is added to the first until one number is left.
HWY_INLINE float sum_of(Floats values) {
  float lanes[kLanes];
  store(values, lanes);
  LOCKSTEP_UNROLL
  for (Index half = kLanes / 2; half > 0; half /= 2) {
    LOCKSTEP_UNROLL
    for (Index i = 0; i < half; ++i) lanes[i] += lanes[half + i];
  }
  return lanes[0];
}

// Calls body(at, Floats& sum...) for each vector of a row, and returns the totals of those `Count` sums.
// Lanes past the row's end must gain only zeros.
template <std::size_t Count, class Body>
HWY_INLINE std::array<float, Count> sums_along(Index columns, const Body& body) {
  Floats sums[Count][kSumVectors];
  for (auto& vectors : sums) {
    for (Floats& sum : vectors) sum = zeros();
  }
  const auto add = [&](auto at, Index vector) HWY_ATTR __attribute__((always_inline)) {
    static_assert(Count <= 2);
    if constexpr (Count == 1) body(at, sums[0][vector]);
    if constexpr (Count == 2) body(at, sums[0][vector], sums[1][vector]);
  };
  Index column = 0;
  for (; column + kSumLanes <= columns; column += kSumLanes) {
    LOCKSTEP_UNROLL
    for (Index vector = 0; vector < kSumVectors; ++vector) add(Whole{column + vector * kLanes}, vector);
  }
  // The rest goes through the first vector. Turning them round permutes each level's pairs, and changes no
  // total.
  for (; column < columns; column += kLanes) {
    add(Tail{column, FirstLanes(std::min(columns - column, kLanes))}, 0);
    for (auto& vectors : sums) {
      const Floats first = vectors[0];
      LOCKSTEP_UNROLL
      for (Index vector = 1; vector < kSumVectors; ++vector) vectors[vector - 1] = vectors[vector];
      vectors[kSumVectors - 1] = first;
    }
  }
  std::array<float, Count> totals;
  LOCKSTEP_UNROLL
  for (std::size_t number = 0; number < Count; ++number) {
    LOCKSTEP_UNROLL
    for (Index half = kSumVectors / 2; half > 0; half /= 2) {
      for (Index vector = 0; vector < half; ++vector) sums[number][vector] += sums[number][half + vector];
    }
    totals[number] = sum_of(sums[number][0]);
  }
  return totals;
}

template <class Body>
HWY_INLINE float sum_along(Index columns, const Body& body) {
  return sums_along<1>(columns, body)[0];
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
