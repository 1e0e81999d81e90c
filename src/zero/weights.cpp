#include "zero/weights.hpp"

#include <algorithm>

namespace lockstep::zero {
namespace {

ShardedBuffer allocate_weights(comm::Transport& transport, Storage& storage, const Sharding& sharding) {
  constexpr const char* kLabel = "zero::weights";
  Extent common = on_device(transport.common());
  Extent own = sharding.offloads_weights()
                   ? storage.allocate(kLabel, sharding.weights_tier(), sharding.weight_bytes())
                   : on_device(transport.allocate(kLabel, sharding.message_memory().own));
  const auto room_for = [&](Placement placement) -> Extent& {
    return placement == Placement::node_shared ? common : own;
  };
  ShardedBuffer buffer(sharding, sharding.weights(), room_for(sharding.weights()), sharding.precision());
  const Layout& layout = sharding.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const Range range = sharding.range(sharding.weights(group), group);
    Extent& room = room_for(sharding.weights(group));
    room.precision = layout.weight_precision(group);
    if (group >= layout.trained_groups()) buffer.add_group(range, room.slice(0, range.size()));
    room.bytes.begin += range.size() * bytes_per_element(room.precision);
  }
  return buffer;
}

}  // namespace

Weights::Weights(comm::Transport& transport, comm::Collectives& collectives, Storage& storage,
                 const Sharding& sharding)
    : collectives_(collectives),
      storage_(storage),
      sharding_(sharding),
      buffer_(allocate_weights(transport, storage, sharding)),
      tensors_(sharding.layout().parameters().count()),
      arriving_(sharding.layout().group_count()) {
  fetches_.reserve(arriving_.size());
}

void Weights::prefetch(GroupId group, Memory buffer) {
  const Layout& layout = sharding_.layout();
  Piece whole{buffer.data, layout.whole(group), layout.weight_precision(group)};
  if (sharding_.offloads_weights()) {
    whole.data = whole_pages(buffer).data;
    fetches_.push_back(
        {group, whole, storage_.start(buffer_.all(group), on_device(whole.at(buffer_.range(group))))});
  } else if (sharding_.weights() == Placement::sharded) {
    arriving_[group] = start_gather(collectives_, layout, group, buffer_.of(group), whole);
  } else {
    whole = buffer_.of(group);
  }
  layout.bind(group, whole.all(), whole.precision, tensors_);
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

// Weights that a node shares do not move within it, and the gather says when they are whole. No rank is still
// reading the old ones, since all have met for the gradient's norm.
void Weights::share(Index groups) {
  if (sharding_.weights() == Placement::sharded) return;
  for (GroupId group = 0; group < groups; ++group)
    arriving_[group] =
        start_gather(collectives_, sharding_.layout(), group, buffer_.of(group), buffer_.of(group));
}

}  // namespace lockstep::zero
