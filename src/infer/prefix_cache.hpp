#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "infer/decoder.hpp"

namespace lockstep::infer {

// Fewer tokens than this are computed again, where sharing them would take a wait or a snapshot.
constexpr Index kWorthSharing = 16;

// Knows which tokens each slot of a decoder's cache holds, also after its sequence has ended, and how many of
// them another sequence can take over without a bit changing. Of a recurrent model, that is all of them, or
// those up to the slot's snapshot.
class PrefixCache {
 public:
  using IdSpan = std::span<const std::int32_t>;

  explicit PrefixCache(const Capacity& capacity) : capacity_(capacity), slots_(capacity.slots) {}

  // The leading ids whose keys and values are the same for both prompts. Never the last of `prompt`, which
  // must go through the model for its logits.
  Index in_common(IdSpan prompt, IdSpan other) const;

  // The longest such beginning that a slot holds: `to` itself, if none has more.
  model::PrefixCopy find(IdSpan prompt, std::int32_t to) const;
  // `copy.to` begins with the prompt, of which it takes that much.
  void begin(IdSpan prompt, const model::PrefixCopy& copy);
  // The token follows those of its slot.
  void add(const Token& token);

  // Where a snapshot of a prompt that has taken over `reused` positions would save most, if later prompts are
  // like the slots' texts and `others`.
  Index best_snapshot(IdSpan prompt, Index reused, std::span<const IdSpan> others) const;
  // The copy that makes one, of all that the slot holds.
  model::PrefixCopy take_snapshot(std::int32_t slot);

 private:
  struct Slot {
    std::vector<std::int32_t> ids;  // as far as they have one rotation
    Index rotation = 0;
    Index overwritten = 0;  // the first positions, which a window's ring may have lost
    Index length = 0;       // with the tokens that are not in `ids`
    Index snapshot = 0;     // its positions
  };

  // The same for all lengths at which keys are rotated alike.
  Index rotation_at(Index length) const;
  Index in_common(IdSpan prompt, const Slot& slot) const;

  Capacity capacity_;
  std::vector<Slot> slots_;
};

}  // namespace lockstep::infer
