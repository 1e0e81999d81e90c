#include "zero/sharding.hpp"

#include <algorithm>
#include <utility>

#include "ops/gpu.hpp"
#include "ops/operands.hpp"

namespace lockstep::zero {
namespace {

bool offloads(const Settings& settings) {
  return settings.offload.optimizer != Home::device || settings.offload.weights != Home::device;
}

// What the settings come to on this device, at this stage and on this many nodes.
Settings in_effect(Settings settings, bool has_host, const Place& place) {
  Offload& offload = settings.offload;
  if (settings.stage < 3) offload.weights = Home::device;
  for (Home* home : {&offload.optimizer, &offload.weights}) {
    if (*home == Home::host && !has_host) *home = Home::device;
  }
  // A shard has one unit's time to be fetched, before it sets out over the network.
  if (offload.weights != Home::device && place.topology.nodes() > 1) ++settings.prefetch_depth;
  return settings;
}

Kept weights_at(const Settings& settings, const Place& place) {
  if (settings.offload.weights != Home::device) return Kept::shard;
  if (settings.stage < 3 || place.ranks() == 1) return Kept::whole;
  return place.topology.nodes() == 1 && !place.beside_others ? Kept::in_common : Kept::shard;
}

}  // namespace

// A lone rank's shard is the whole. It takes whichever name spares it a copy. With offload, tensors begin
// where blocks do, so that any run of blocks is whole pages on a disk.
Sharding::Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
                   optim::Footprint optimizer, Place place)
    : has_host_(ops::target != ops::Target::cpu),
      settings_(in_effect(settings, has_host_, place)),
      layout_(parameters, place.ranks(), offloads(settings_) ? ops::kBlock : Layout::kLeastAlignment),
      signs_(parameters, optimizer.compresses, place.ranks()),
      precision_(precision),
      optimizer_(optimizer),
      place_(std::move(place)),
      weights_(weights_at(settings_, place_)),
      moments_(settings.stage == 0 && place_.ranks() > 1 ? Kept::whole : Kept::shard),
      piece_elements_(std::max(largest(moments_), ops::kBlock)) {
  if (offloads(settings_))
    piece_elements_ = std::min(piece_elements_, round_up(settings_.offload.piece, ops::kBlock));
  // Sizing an inbox takes a visit to every node, and most groups are like the one before.
  for (GroupId group = 0; group < layout_.group_count(); ++group) {
    inbox_bytes_.push_back(group > 0 && layout_.are_alike(group - 1, group)
                               ? inbox_bytes_.back()
                               : comm::inbox_bytes(place_.topology, place_.rank, layout_.shards(group),
                                                   adds_locally() ? Precision::fp32 : precision_, order()));
  }
}

Range Sharding::range(Kept kept, GroupId group) const {
  if (kept == Kept::nothing) return {};
  return kept == Kept::shard ? layout_.shard(group, place_.rank) : layout_.whole(group);
}

Index Sharding::elements(Kept kept) const {
  Index total = 0;
  for (GroupId group = 0; group < layout_.group_count(); ++group) total += range(kept, group).size();
  return total;
}

Index Sharding::largest(Kept kept) const {
  Index most = 0;
  for (GroupId group = 0; group < layout_.group_count(); ++group)
    most = std::max(most, range(kept, group).size());
  return most;
}

Offloaded Sharding::kept_in(Home home) const {
  const bool has_weights = weights_home() == home;
  const bool has_optimizer = optimizer_home() == home;
  return {
      .weights = has_weights ? weight_bytes() : 0,
      .masters = has_optimizer ? master_bytes() : 0,
      .moments = has_optimizer ? moment_bytes() : 0,
      .gradient_sums = has_weights ? sum_bytes() : 0,
      .buffers = settings_.offload.buffers * (lane_bytes(home) + (home == Home::host ? staging_bytes() : 0))};
}

// The device has lanes even if it does not update: it draws the first weights, and rounds restored ones.
Index Sharding::lane_bytes(Home side) const {
  if (side != Home::device && side != update_side()) return 0;
  constexpr Index kFloat = sizeof(float);
  Index bytes = 0;
  if (weights_home() != side) bytes += bytes_per_element(precision_) + kFloat;
  if (optimizer_home() != side) bytes += (moment_count() + (masters() == Kept::nothing ? 0 : 1)) * kFloat;
  return bytes * piece_elements_;
}

Index Sharding::staging_bytes() const {
  if (!has_host_ || !uses(Home::disk)) return 0;
  return std::max(piece_elements_, weights_home() == Home::disk ? largest(Kept::shard) : 0) *
         Index{sizeof(float)};
}

Index Sharding::disk_bytes_in_update() const {
  const Offloaded disk = kept_in(Home::disk);
  const Index read =
      disk.gradient_sums + disk.moments + (masters() == Kept::nothing ? disk.weights : disk.masters);
  return (measures_updates() ? 2 : 1) * read + disk.weights + disk.masters + disk.moments;
}

comm::MessageMemory Sharding::message_memory() const {
  const Index sums = local_sum_bytes() + (moments_ == Kept::whole ? sum_bytes() : 0);
  if (weights_ != Kept::in_common) return {.own = kept_in(Home::device).weights + sums + signs_.sign_bytes()};
  return {.own = sums, .common = elements(weights_) * bytes_per_element(precision_)};
}

Loans Sharding::loans(GroupId group) const {
  const Index whole = layout_.whole(group).size() * bytes_per_element(precision_);
  const Index mine = owned(group).size();
  const bool local = adds_locally();
  const Index to_page = offloads_weights() ? aio::kPage : 0;
  return {.gathered = weights_ == Kept::shard ? whole + to_page : 0,
          .gradient = forms_in_sums() && place_.rounds == 1
                          ? 0
                          : layout_.whole(group).size() * bytes_per_element(gradient_precision(group)),
          .message = gradient_precision(group) == precision_ || local ? 0 : whole,
          .inbox = inbox_bytes_[group],
          .sum = sums() == Kept::nothing ? mine * Index{sizeof(float)} : 0,
          .fetched_sum = offloads_weights() ? mine * Index{sizeof(float)} + to_page : 0};
}

Index Sharding::update_loan() const {
  return moments_ == Kept::whole ? largest(Kept::whole) * Index{sizeof(float)} : 0;
}

}  // namespace lockstep::zero
