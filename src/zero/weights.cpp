#include "zero/weights.hpp"

#include <algorithm>

namespace lockstep::zero {

Weights::Weights(const comm::Communicator& ranks, const Sharding& sharding)
    : ranks_(ranks),
      sharding_(sharding),
      kept_("zero::weights", sharding, sharding.weights(), bytes_per_element(sharding.precision())),
      tensors_(sharding.layout().parameters().count()),
      arriving_(sharding.layout().group_count()) {}

void Weights::prefetch(GroupId group, Memory loan) {
  const Layout& layout = sharding_.layout();
  Piece whole = kept(group);
  if (sharding_.weights() == Kept::shard) {
    whole = {loan.data, layout.whole(group), whole.element_bytes};
    start_gather(ranks_, layout, group, kept(group), whole, arriving_[group]);
  }
  layout.bind(group, whole.all(), sharding_.precision(), tensors_);
}

void Weights::acquire(GroupId group) { arriving_[group].wait("weights"); }

void Weights::release(GroupId group) {
  const Range members = sharding_.layout().parameters().members(group);
  std::fill_n(tensors_.begin() + members.begin, members.size(), Tensor{});
}

void Weights::share_owned_parts() {
  if (sharding_.weights() != Kept::whole) return;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    start_gather(ranks_, sharding_.layout(), group, kept(group), kept(group), arriving_[group]);
    acquire(group);
  }
}

}  // namespace lockstep::zero
