#include "zero/weights.hpp"

#include <algorithm>

namespace lockstep::zero {
namespace {

Extent room_for_weights(comm::Transport& transport, Storage& storage, const Sharding& sharding) {
  constexpr const char* kLabel = "zero::weights";
  if (sharding.offloads_weights())
    return storage.allocate(kLabel, sharding.weights_tier(), sharding.weight_bytes());
  return on_device(sharding.weights() == Placement::node_shared
                       ? transport.common()
                       : transport.allocate(kLabel, sharding.weight_bytes()));
}

}  // namespace

Weights::Weights(comm::Transport& transport, comm::Collectives& collectives, Storage& storage,
                 const Sharding& sharding)
    : collectives_(collectives),
      storage_(storage),
      sharding_(sharding),
      buffer_(sharding, sharding.weights(), room_for_weights(transport, storage, sharding),
              sharding.precision()),
      tensors_(sharding.layout().parameters().count()),
      arriving_(sharding.layout().group_count()) {
  fetches_.reserve(arriving_.size());
}

void Weights::prefetch(GroupId group, Memory buffer) {
  const Layout& layout = sharding_.layout();
  Piece whole{buffer.data, layout.whole(group), sharding_.precision()};
  if (sharding_.offloads_weights()) {
    whole.data = whole_pages(buffer).data;
    fetches_.push_back(
        {group, whole, storage_.start(buffer_.all(group), on_device(whole.at(buffer_.range(group))))});
  } else if (sharding_.weights() == Placement::sharded) {
    arriving_[group] = start_gather(collectives_, layout, group, buffer_.of(group), whole);
  } else {
    whole = buffer_.of(group);
  }
  layout.bind(group, whole.all(), sharding_.precision(), tensors_);
}

// Gathers must start in one order on all ranks, so it is the schedule that says when, and not the disk.
void Weights::gather_oldest_fetch() {
  const Fetch& fetch = fetches_.front();
  storage_.wait(fetch.shard);
  arriving_[fetch.group] =
      start_gather(collectives_, sharding_.layout(), fetch.group, fetch.whole, fetch.whole);
  fetches_.erase(fetches_.begin());
}

void Weights::acquire(GroupId group) {
  while (std::ranges::find(fetches_, group, &Fetch::group) != fetches_.end()) gather_oldest_fetch();
  collectives_.wait_to_read(arriving_[group], "weights");
}

void Weights::release(GroupId group) {
  collectives_.wait(arriving_[group], "the others to receive their weights");
  for (const ParameterId id : sharding_.layout().members(group)) tensors_[id] = {};
  while (!fetches_.empty() && !sharding_.gathers_late()) gather_oldest_fetch();
}

// Weights that a node shares do not move, and the gather only says when they are whole. No rank is still
// reading the old ones, since all have met for the gradient's norm.
void Weights::share(Index groups) {
  if (sharding_.weights() == Placement::sharded) return;
  for (GroupId group = 0; group < groups; ++group)
    arriving_[group] =
        start_gather(collectives_, sharding_.layout(), group, buffer_.of(group), buffer_.of(group));
}

}  // namespace lockstep::zero
