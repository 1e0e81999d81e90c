#include "zero/weights.hpp"

#include <algorithm>

namespace lockstep::zero {

Weights::Weights(comm::Transport& transport, comm::Collectives& collectives, const Sharding& sharding)
    : collectives_(collectives),
      sharding_(sharding),
      kept_("zero::weights", sharding, sharding.weights(), sharding.precision(), 1,
            sharding.weights() == Kept::in_common
                ? transport.common()
                : transport.allocate("zero::weights", sharding.weight_bytes())),
      tensors_(sharding.layout().parameters().count()),
      arriving_(sharding.layout().group_count()) {}

void Weights::prefetch(GroupId group, Memory loan) {
  const Layout& layout = sharding_.layout();
  Piece whole = kept(group);
  if (sharding_.weights() == Kept::shard) {
    whole = {loan.data, layout.whole(group), whole.precision};
    arriving_[group] = start_gather(collectives_, layout, group, kept(group), whole);
  }
  layout.bind(group, whole.all(), sharding_.precision(), tensors_);
}

void Weights::acquire(GroupId group) { collectives_.wait_to_read(arriving_[group], "weights"); }

void Weights::release(GroupId group) {
  collectives_.wait(arriving_[group], "the others to receive their weights");
  const Range members = sharding_.layout().parameters().members(group);
  std::fill_n(tensors_.begin() + members.begin, members.size(), Tensor{});
}

// Weights that are in common do not move, and the gather only says when they are whole. No rank is still
// reading the old ones, since all have met for the gradient's norm.
void Weights::share(GroupId group) {
  if (sharding_.weights() != Kept::shard)
    arriving_[group] = start_gather(collectives_, sharding_.layout(), group, kept(group), kept(group));
}

}  // namespace lockstep::zero
