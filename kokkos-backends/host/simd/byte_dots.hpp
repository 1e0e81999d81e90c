#pragma once

#include "core/quantisation.hpp"
#include "host/simd/vectors.hpp"

#if HWY_TARGET == HWY_NEON
#include <sys/auxv.h>

#include "host/families/neon_extensions.hpp"
#endif

// The instructions that add four products of bytes to each 32-bit lane. Each instruction set has a PlainDot,
// and a NativeDot for the processors of it that have one instruction for this. The sums are exact, so which
// of them runs changes no bit.
//
// Weights are Q8_0's signed bytes, or Q4_0's codes from 0 to 15, and activations are signed. A block's sums
// are begin(offset), add() for each word, and end(sums, offset), where offset = -kExcess * the activations'
// sum.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

using Integers = hn::Vec<decltype(kIntegers)>;

// `Excess`: by how much the bytes that are multiplied exceed the codes.
template <int Excess>
struct WideSums {
  static constexpr int kExcess = Excess;
  HWY_INLINE static Integers begin(std::int32_t offset) {
    return hn::Set(kIntegers, Excess == 0 ? 0 : offset);
  }
  HWY_INLINE static Integers end(Integers sums, std::int32_t /*offset*/) { return sums; }
};

template <Precision Type>
struct PlainDot;

#if HWY_ARCH_X86

#if HWY_TARGET <= HWY_AVX3
// Unsigned times signed bytes, in pairs, as 16-bit numbers.
HWY_INLINE Integers pair_products(Words a, Words b) { return {_mm512_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Integers add_pairs(Integers x) { return {_mm512_madd_epi16(x.raw, _mm512_set1_epi16(1))}; }
HWY_INLINE Words times_sign(Words x, Words of) {
  return {_mm512_mask_sub_epi8(x.raw, _mm512_movepi8_mask(of.raw), _mm512_setzero_si512(), x.raw)};
}

// VNNI multiplies unsigned bytes by signed ones. It is in assembly, as its intrinsic needs a wider target.
template <Precision Type>
struct NativeDot : WideSums<Type == Precision::q8_0 ? 128 : 8> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    if constexpr (Type == Precision::q8_0) weights = hn::Xor(weights, hn::Set(kWords, 0x80808080));
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(activations.raw));
    return sums;
  }
};
inline bool has_native_dot() { return __builtin_cpu_supports("avx512vnni"); }
#else
HWY_INLINE Integers pair_products(Words a, Words b) { return {_mm256_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Integers add_pairs(Integers x) { return {_mm256_madd_epi16(x.raw, _mm256_set1_epi16(1))}; }
HWY_INLINE Words times_sign(Words x, Words of) { return {_mm256_sign_epi8(x.raw, of.raw)}; }
#endif

// With the weights' signs moved to the activations, a pair of products fits 16 bits.
template <>
struct PlainDot<Precision::q8_0> : WideSums<0> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    return sums + add_pairs(pair_products(times_sign(weights, weights), times_sign(activations, weights)));
  }
};

// Sixteen products fit 16 bits, so a block is widened only once.
template <>
struct PlainDot<Precision::q4_0> {
  static constexpr int kExcess = 8;
  HWY_INLINE static Integers begin(std::int32_t /*offset*/) { return hn::Zero(kIntegers); }
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    constexpr hn::ScalableTag<std::int16_t> kShorts;
    return hn::BitCast(
        kIntegers, hn::BitCast(kShorts, sums) + hn::BitCast(kShorts, pair_products(weights, activations)));
  }
  HWY_INLINE static Integers end(Integers sums, std::int32_t offset) {
    return add_pairs(sums) + hn::Set(kIntegers, offset);
  }
};

#elif HWY_TARGET == HWY_NEON

template <Precision Type>
struct PlainDot : WideSums<Type == Precision::q8_0 ? 0 : 8> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    const int8x16_t a = vreinterpretq_s8_u32(weights.raw);
    const int8x16_t b = vreinterpretq_s8_u32(activations.raw);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return Integers(vpadalq_s16(sums.raw, pairs));
  }
};

template <Precision Type>
struct NativeDot : WideSums<Type == Precision::q8_0 ? 0 : 8> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    return add_dot_products<kSdot>(sums, weights, activations);
  }
};
inline bool has_native_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#elif HWY_ARCH_PPC

// vmsummbm multiplies signed bytes by unsigned ones.
template <Precision Type>
struct PlainDot : WideSums<Type == Precision::q8_0 ? 128 : 8> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    if constexpr (Type == Precision::q8_0) weights = hn::Xor(weights, hn::Set(kWords, 0x80808080));
    return vec_msum(__builtin_bit_cast(__vector signed char, activations),
                    __builtin_bit_cast(__vector unsigned char, weights), sums);
  }
};

#else

// The others have no such instruction. All tokens share the widened weights, and an activation is a scalar.
template <Precision Type>
struct PlainDot : WideSums<Type == Precision::q8_0 ? 0 : 8> {
  HWY_INLINE static Integers add(Integers sums, Words weights, Words activations) {
    LOCKSTEP_UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
      const Integers widened = hn::ShiftRight<24>(hn::BitCast(kIntegers, weights << (24 - shift)));
      sums += widened * hn::Set(kIntegers, static_cast<std::int8_t>(hn::GetLane(activations) >> shift));
    }
    return sums;
  }
};

#endif

#if HWY_TARGET > HWY_AVX3 && HWY_TARGET != HWY_NEON
template <Precision Type>
using NativeDot = PlainDot<Type>;
inline bool has_native_dot() { return false; }
#endif

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
