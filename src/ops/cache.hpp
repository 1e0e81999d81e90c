#pragma once

#include <cmath>
#include <cstdint>

#include "core/view.hpp"
#include "ops/operands.hpp"

// Attention for generation, which remembers the keys and values of the tokens before.
namespace lockstep::ops {

// The keys of this many positions are stored side by side, so that a vector holds one element of many.
constexpr Index kCacheBlock = 64;

// What one layer remembers of several sequences, each in a slot of its own.
struct CacheShape {
  Index slots;
  Index heads;     // key/value heads
  Index capacity;  // positions, in whole blocks
  Index head_size;

  // Of the keys, and as many of the values.
  LOCKSTEP_KERNEL_FUNCTION Index elements() const { return slots * heads * capacity * head_size; }

  // Keys are [slots, heads, capacity / kCacheBlock, head size, kCacheBlock].
  LOCKSTEP_KERNEL_FUNCTION Index key(Index slot, Index head, Index position) const {
    return value(slot, head, position - position % kCacheBlock) + position % kCacheBlock;
  }
  // Values are [slots, heads, capacity, head size].
  LOCKSTEP_KERNEL_FUNCTION Index value(Index slot, Index head, Index position) const {
    return ((slot * heads + head) * capacity + position) * head_size;
  }
};

// Stores each token's key and value at its position in its slot. Then each query attends to the positions of
// its slot up to its own. Tokens may come in any order, and a token's result has the same bits whichever
// others come with it.
struct CachedAttention {
  Qkv<ConstTensor> in;  // q: [tokens, heads * head size]    k, v: [tokens, key/value heads * head size]
  Vector<const std::int32_t> slots;      // [tokens]
  Vector<const std::int32_t> positions;  // [tokens]
  CacheShape shape;
  Tensor cache;  // [2, shape.elements()]: keys and values
  Tensor out;    // as q

  // Query heads that share a key/value head.
  Index group() const { return in.q.cols / in.k.cols; }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(shape.head_size)); }
};

}  // namespace lockstep::ops
