#include "zero/weights.hpp"

#include <algorithm>

namespace lockstep::zero {
namespace {

constexpr std::string_view kAwaitedWeights = "weights";

ShardedBuffer allocate_weights(comm::Transport& transport, Storage& storage, const Sharding& sharding) {
  constexpr const char* kLabel = "zero::weights";
  Extent common = on_device(transport.common());
  Extent own = sharding.offloads_weights()
                   ? storage.allocate(kLabel, sharding.weights_tier(), sharding.weight_bytes())
                   : on_device(transport.allocate(kLabel, sharding.message_memory().own));
  const auto room_for = [&](Placement placement) -> Extent& {
    return placement == Placement::node_shared ? common : own;
  };
  ShardedBuffer buffer(sharding, Placement::none, {}, sharding.precision());
  const Layout& layout = sharding.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const Range range = sharding.range(sharding.weights(group), group);
    Extent& room = room_for(sharding.weights(group));
    room.precision = layout.weight_precision(group);
    const Extent extent = room.slice(0, range.size());
    group < layout.trained_groups() ? buffer.move_to(group, range, extent) : buffer.add_group(range, extent);
    room.bytes.begin += range.size() * bytes_per_element(room.precision);
  }
  return buffer;
}

}  // namespace

Weights::Weights(comm::Transport& transport, const ShardGroups& peers, Storage& storage,
                 const Sharding& sharding)
    : peers_(peers),
      storage_(storage),
      sharding_(sharding),
      buffer_(allocate_weights(transport, storage, sharding)),
      tensors_(sharding.layout().parameters().count()),
      arriving_(sharding.layout().group_count()),
      is_stale_(arriving_.size()) {
  fetches_.reserve(arriving_.size());
}

void Weights::prefetch(GroupId group, Memory buffer) {
  const Layout& layout = sharding_.layout();
  Piece whole{buffer.data, layout.whole(group), layout.weight_precision(group)};
  if (sharding_.offloads_weights()) {
    whole.data = whole_pages(buffer).data;
    fetches_.push_back(
        {group, whole, storage_.start(buffer_.all(group), on_device(whole.at(buffer_.range(group))))});
  } else if (sharding_.weights(group) == Placement::group_sharded) {
    arriving_[group].wait(kAwaitedWeights);
    arriving_[group] = Gather(peers_, sharding_.shards(group), Placement::group_sharded, buffer_.of(group),
                              Placement::replicated, whole);
  } else {
    arriving_[group].advance(kAwaitedWeights);
    whole = buffer_.of(group);
  }
  layout.bind(group, whole.all(), whole.precision, tensors_);
}

// Gathers must start in one order on all ranks, so it is the schedule that says when, and not the disk.
void Weights::gather_oldest_fetch() {
  const auto& [group, whole, shard] = fetches_.front();
  const Shards& shards = sharding_.shards(group);
  storage_.wait(shard);
  if (is_stale_[group]) {
    Gather(peers_, shards, Placement::sharded, whole, Placement::group_sharded, whole).wait(kAwaitedWeights);
    storage_.wait(storage_.start(on_device(whole.at(buffer_.range(group))), buffer_.all(group)));
    is_stale_[group] = false;
  }
  arriving_[group] = Gather(peers_, shards, Placement::group_sharded, whole, Placement::replicated, whole);
  fetches_.erase(fetches_.begin());
}

void Weights::acquire(GroupId group) {
  while (std::ranges::find(fetches_, group, &Fetch::group) != fetches_.end()) gather_oldest_fetch();
  arriving_[group].wait_to_read(kAwaitedWeights);
}

void Weights::release(GroupId group) {
  arriving_[group].wait("the others to receive their weights");
  for (const ParameterId id : sharding_.layout().members(group)) tensors_[id] = {};
  while (!fetches_.empty() && !sharding_.gathers_late()) gather_oldest_fetch();
}

// Weights that a node shares do not move within it, and the gather says when they are whole. No rank is still
// reading the old ones, since all have met for the gradient's norm.
void Weights::share(Index groups) {
  if (sharding_.offloads_weights()) {
    std::fill_n(is_stale_.begin(), groups, sharding_.mesh().size(Level::replicas) > 1);
    return;
  }
  for (GroupId group = 0; group < groups; ++group)
    arriving_[group] = Gather(peers_, sharding_.shards(group), Placement::sharded, buffer_.of(group),
                              std::min(sharding_.weights(group), Placement::replicated), buffer_.of(group));
}

void Weights::finish_sharing() {
  for (Gather& gather : arriving_) gather.wait(kAwaitedWeights);
}

}  // namespace lockstep::zero
