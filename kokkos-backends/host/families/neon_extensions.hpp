#pragma once

#include <cstdint>

#include "host/simd/vectors.hpp"

// Instructions that only some AArch64 processors have, by their encodings. An assembler takes their names
// only after an `.arch`, which would replace the user's -march for the rest of the file, and an old one not
// at all.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// The numbers of the registers: .Lv7 is 7.
#define LOCKSTEP_NUMBER_REGISTERS                                                                  \
  ".ifndef .Lv0\n"                                                                                 \
  ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
  ".equ .Lv\\n, \\n\n"                                                                             \
  ".endr\n"                                                                                        \
  ".endif\n"

// Each lane of the sums gains the dot product of its word in `words` with one word for all lanes.
constexpr std::uint32_t kSdot = 0x4f80e000;
constexpr std::uint32_t kBfdot = 0x4f40f000;

// The one word is the first of `same`, so it is loaded without being broadcast.
template <std::uint32_t Encoding, class Sums, class Vector>
HWY_INLINE Sums add_dot_products(Sums sums, Vector words, Vector same) {
  asm inline(LOCKSTEP_NUMBER_REGISTERS ".inst %c3 + .L%0 + (.L%1 << 5) + (.L%2 << 16)"
             : "+w"(sums.raw)
             : "w"(words.raw), "w"(hn::GetLane(same)), "i"(Encoding));
  return sums;
}

// BFCVTN and BFCVTN2
HWY_INLINE uint16x8_t round_to_bf16(Floats low, Floats high) {
  uint16x8_t both;
  asm inline(LOCKSTEP_NUMBER_REGISTERS
             ".inst 0x0ea16800 + .L%0 + (.L%1 << 5)\n"
             ".inst 0x4ea16800 + .L%0 + (.L%2 << 5)"
             : "=&w"(both)
             : "w"(low.raw), "w"(high.raw));
  return both;
}

#undef LOCKSTEP_NUMBER_REGISTERS

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
