#include "zero/sharding.hpp"

#include <algorithm>
#include <utility>

#include "ops/operands.hpp"

namespace lockstep::zero {
namespace {

bool offloads(const Settings& settings) {
  return settings.offload.optimizer != Tier::device || settings.offload.weights != Tier::device;
}

// What the settings come to on this device, at this stage and on this many nodes.
Settings in_effect(Settings settings, ops::Target target, const ShardMesh& mesh) {
  Offload& offload = settings.offload;
  offload.optimizer = tier_on(target, offload.optimizer);
  offload.weights = settings.stage < 3 ? Tier::device : tier_on(target, offload.weights);
  // A shard has one unit's time to be fetched, before it sets out over the network.
  if (offload.weights != Tier::device && mesh.size(Level::group) > 1) ++settings.prefetch_depth;
  return settings;
}

Placement weights_at(const Settings& settings, const ShardMesh& mesh) {
  if (settings.stage < 3) return Placement::replicated;
  if (settings.offload.weights != Tier::device || mesh.size(Level::group) > 1)
    return Placement::group_sharded;
  return mesh.nodes().shares_memory() ? Placement::node_shared : Placement::replicated;
}

}  // namespace

// A lone rank's shard is the whole. It takes whichever name spares it a copy. With offload, tensors begin
// where blocks do, so that any run of blocks is whole pages on a disk.
Sharding::Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
                   optim::Footprint optimizer, DataParallel place, ops::Target target)
    : has_host_(target != ops::Target::cpu),
      mesh_(ShardMesh::of(place, settings.shard_ranks.value_or(place.ranks())).value()),
      settings_(in_effect(settings, target, mesh_)),
      layout_(parameters, mesh_.owners(), offloads(settings_) ? ops::kBlock : Layout::kLeastAlignment,
              {precision, /*kernels_widen=*/!has_host_}, /*pads=*/has_host_,
              mesh_.shards(Placement::group_sharded)),
      precision_(precision),
      optimizer_(optimizer),
      place_(std::move(place)),
      weights_(weights_at(settings_, mesh_)),
      frozen_(weights_ == Placement::replicated && mesh_.nodes().shares_memory() ? Placement::node_shared
                                                                                 : weights_),
      moments_(settings.stage == 0 && place_.ranks() > 1 ? Placement::replicated : Placement::sharded) {
  for (GroupId group = 0; group < layout_.group_count(); ++group) {
    shards_.emplace_back(
        mesh_, [this, group](Index shard) { return layout_.shard_start(group, shard); },
        layout_.is_expert_parallel(group) ? Placement::group_sharded : Placement::replicated);
  }
  piece_elements_ = std::max(largest(moments_), ops::kBlock);
  if (offloads(settings_))
    piece_elements_ = std::min(piece_elements_, round_up(settings_.offload.piece, ops::kBlock));
}

Range Sharding::range(Placement placement, GroupId group, Members members) const {
  if (members == Members::all) return range(placement, group);
  const Range last = layout_.orthogonalised(group);
  return clamp(members == Members::orthogonalised ? last : Range{0, last.begin}, range(placement, group));
}

Index Sharding::elements(Placement placement, Members members) const {
  Index total = 0;
  for (GroupId group = 0; group < layout_.trained_groups(); ++group)
    total += range(placement, group, members).size();
  return total;
}

Index Sharding::largest(Placement placement, bool with_frozen) const {
  Index most = 0;
  for (GroupId group = 0; group < (with_frozen ? layout_.group_count() : layout_.trained_groups()); ++group)
    most = std::max(most, range(placement, group).size());
  return most;
}

BlockNumbers Sharding::number_blocks(Placement placement, std::optional<bool> expert_parallel) const {
  BlockNumbers numbers{std::vector<BlockNumbers::OfTensor>(layout_.parameters().count())};
  for (GroupId group = 0; group < layout_.trained_groups(); ++group) {
    if (expert_parallel && layout_.is_expert_parallel(group) != *expert_parallel) continue;
    layout_.for_each_tensor(group, range(placement, group), [&](const Segment& segment) {
      const Index origin = numbers.count - segment.blocks().begin;
      numbers.tensors[segment.parameter] = {group, shift(segment.blocks(), origin), origin};
      numbers.count += segment.blocks().size();
    });
  }
  return numbers;
}

Index Sharding::sum_bytes() const {
  Index total = 0;
  for (GroupId group = 0; group < layout_.trained_groups(); ++group)
    total += sum_bytes(Placement::group_sharded, group);
  return total;
}

// Half of a message arrives at once, and a long one in pieces.
Index Sharding::inbox_bytes(Level level) const {
  constexpr Index kLongestPiece = Index{16} << 20;
  if (level == Level::node || mesh_.size(level) == 1 || !mesh_.is_owner()) return 0;
  const Index shares = mesh_.owners() / mesh_.shards(whole_at(level)).size();
  Index longest = 0;
  for (GroupId group = 0; group < layout_.trained_groups(); ++group) {
    if (shards_[group].spans(level))
      longest =
          std::max(longest, layout_.whole(group).size() / (layout_.is_expert_parallel(group) ? 1 : shares));
  }
  return comm::kMostOnNetwork * std::min(round_up(longest / 2 + 1, ops::kBlock) * kFloatBytes, kLongestPiece);
}

Index Sharding::weight_bytes(Placement placement) const {
  Index total = 0;
  for (GroupId group = 0; group < layout_.group_count(); ++group)
    total += weights(group) == placement ? weight_bytes(placement, group) : 0;
  return total;
}

Index Sharding::weight_bytes() const {
  return weight_bytes(Placement::group_sharded) + weight_bytes(Placement::replicated) +
         ceil_div(weight_bytes(Placement::node_shared), mesh_.size(Level::node));
}

TierBytes Sharding::bytes_in(Tier tier) const {
  const bool has_weights = weights_tier() == tier;
  const bool has_optimizer = optimizer_tier() == tier;
  return {.weights = has_weights ? weight_bytes() : 0,
          .masters = has_optimizer ? master_bytes() : 0,
          .moments = has_optimizer ? moment_bytes() + momentum_bytes() : 0,
          .gradient_sums = has_weights && offloads_weights() ? sum_bytes() : 0,
          .buffers =
              settings_.offload.buffers * (staging_bytes(tier) + (tier == Tier::host ? bounce_bytes() : 0))};
}

// The device has staging buffers even if it does not update: it rounds the first weights, and restored ones.
Index Sharding::staging_bytes(Tier tier) const {
  if (tier != Tier::device && tier != update_tier()) return 0;
  Index bytes = 0;
  if (weights_tier() != tier) bytes += bytes_per_element(precision_) + kFloatBytes;
  if (optimizer_tier() != tier)
    bytes += (moment_count() + (masters() == Placement::none ? 0 : 1)) * kFloatBytes;
  return bytes * piece_elements_;
}

Index Sharding::bounce_bytes() const {
  if (!has_host_ || !uses(Tier::disk)) return 0;
  if (weights_tier() != Tier::disk) return piece_elements_ * kFloatBytes;
  Index most =
      std::max(piece_elements_, largest(Placement::group_sharded, /*with_frozen=*/true)) * kFloatBytes;
  for (GroupId group = 0; group < layout_.trained_groups(); ++group)
    most = std::max(most, sum_bytes(Placement::group_sharded, group));
  return most;
}

Index Sharding::disk_bytes_in_update() const {
  const TierBytes disk = bytes_in(Tier::disk);
  const Index weights = disk.weights == 0 ? 0 : elements(moments_) * bytes_per_element(precision_);
  const Index read = (disk.gradient_sums == 0 ? 0 : float_bytes(moments_)) + disk.moments +
                     (masters() == Placement::none ? weights : disk.masters);
  // Muon reads its sums once more, and replaces them.
  const Index replaced = disk.gradient_sums == 0 ? 0 : momentum_bytes();
  return (measures_updates() ? 2 : 1) * read + 2 * replaced + weights + disk.masters + disk.moments;
}

comm::MessageMemory Sharding::message_memory() const {
  if (offloads_weights()) return {};
  return {.own = weight_bytes(Placement::group_sharded) + weight_bytes(Placement::replicated),
          .common = weight_bytes(Placement::node_shared)};
}

Index Sharding::gathered_bytes(GroupId group) const {
  if (weights(group) != Placement::group_sharded) return 0;
  return weight_bytes(Placement::replicated, group) + (offloads_weights() ? aio::kPage : 0);
}

}  // namespace lockstep::zero
