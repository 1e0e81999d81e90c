#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "host/simd/byte_dots.hpp"

// The inner loop of a product with quantised weights: a few tokens meet one panel.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// A block of one token, rounded to signed bytes.
struct ActivationBlock {
  std::uint32_t words[kQuantisedBlock / kTileWord];
  float scale;
  std::int32_t offset;  // as byte_dots.hpp has it
};

// Each of these has an integer and a float sum in registers.
constexpr Index kTileTokens = kRegisters >= 32 ? 6 : 4;
constexpr Index kPanelVectors = kRegisters == 64 ? 4 : HWY_TARGET == HWY_RVV ? 1 : 2;

struct QuantisedTile {
  const ActivationBlock* a;  // [blocks, tokens]
  const std::byte* panel;
  Index blocks;
  Matrix<float> sums;  // [tokens, kPanelRows]
  // Weights that will be needed soon: so many bytes of them are fetched for each block.
  const std::byte* ahead;
  Index bytes_ahead;
};

// The kPanelVectors * kLanes rows of the panel from `first` on.
template <class Dot, Precision Type, Index Tokens>
HWY_INLINE void multiply_rows(const QuantisedTile& tile, Index first, const std::byte* ahead,
                              Index bytes_ahead) {
  constexpr Index kWordsInBlock = code_bytes(Type) / kTileWord;
  Floats totals[Tokens][kPanelVectors];
  for (auto& of_token : totals) std::ranges::fill(of_token, zeros());
  const ActivationBlock* a = tile.a;
  const std::byte* weights = tile.panel;
  for (Index block = 0; block < tile.blocks; ++block, a += Tokens, weights += tile_bytes(Type)) {
    for (Index at = 0; at < bytes_ahead; at += 64) prefetch_to_l2(ahead + at);
    ahead += bytes_ahead;
    Integers sums[Tokens][kPanelVectors];
    LOCKSTEP_UNROLL
    for (Index t = 0; t < Tokens; ++t) {
      LOCKSTEP_UNROLL
      for (Integers& sum : sums[t]) sum = Dot::begin(a[t].offset);
    }
    const auto* words = reinterpret_cast<const std::uint32_t*>(weights + kTileScaleBytes) + first;
    LOCKSTEP_UNROLL
    for (Index step = 0; step < kQuantisedBlock / kTileWord; ++step) {
      // Q4_0's words serve twice. Where registers are short, they are better loaded again than kept.
      if ((HWY_ARCH_PPC || HWY_ARCH_RVV) && step == kWordsInBlock) asm("" : "+r"(words));
      Words codes[kPanelVectors];
      LOCKSTEP_UNROLL
      for (Index v = 0; v < kPanelVectors; ++v) {
        codes[v] = hn::LoadU(kWords, words + step % kWordsInBlock * kPanelRows + v * kLanes);
        if (step >= kWordsInBlock) codes[v] = hn::ShiftRight<4>(codes[v]);
        if (Type == Precision::q4_0) codes[v] = hn::And(codes[v], hn::Set(kWords, 0x0f0f0f0f));
      }
      LOCKSTEP_UNROLL
      for (Index t = 0; t < Tokens; ++t) {
        const Words activations = load_splat(kWords, a[t].words[step]);
        LOCKSTEP_UNROLL
        for (Index v = 0; v < kPanelVectors; ++v) sums[t][v] = Dot::add(sums[t][v], codes[v], activations);
      }
    }
    LOCKSTEP_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) {
      const Floats scales = load(reinterpret_cast<const Float16*>(weights) + first + v * kLanes);
      LOCKSTEP_UNROLL
      for (Index t = 0; t < Tokens; ++t) {
        totals[t][v] = hn::MulAdd(hn::ConvertTo(kFloats, Dot::end(sums[t][v], a[t].offset)),
                                  scales * splat(a[t].scale), totals[t][v]);
      }
    }
  }
  LOCKSTEP_UNROLL
  for (Index t = 0; t < Tokens; ++t) {
    for (Index v = 0; v < kPanelVectors; ++v) store(totals[t][v], tile.sums.row(t) + first + v * kLanes);
  }
}

template <class Dot, Precision Type, Index Tokens>
void multiply_panel(const QuantisedTile& tile) {
  constexpr Index kRows = kPanelVectors * kLanes;
  const Index bytes = ceil_div(tile.bytes_ahead, kPanelRows / kRows);
  for (Index part = 0; part < kPanelRows / kRows; ++part)
    multiply_rows<Dot, Type, Tokens>(tile, part * kRows, tile.ahead + part * bytes * tile.blocks, bytes);
}

// One type of weights with one kind of instruction.
struct QuantisedMultiplier {
  int excess;
  std::array<void (*)(const QuantisedTile&), kTileTokens> multiply;  // for 1, 2, ... tokens
};

template <template <Precision> class Dot, Precision Type, Index... Fewer>
constexpr QuantisedMultiplier multiplier_of(std::integer_sequence<Index, Fewer...> /*tokens*/) {
  return {Dot<Type>::kExcess, {multiply_panel<Dot<Type>, Type, Fewer + 1>...}};
}

template <Precision Type>
const QuantisedMultiplier& quantised_multiplier() {
  constexpr auto kTokens = std::make_integer_sequence<Index, kTileTokens>();
  static const QuantisedMultiplier best =
      has_native_dot() ? multiplier_of<NativeDot, Type>(kTokens) : multiplier_of<PlainDot, Type>(kTokens);
  return best;
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
