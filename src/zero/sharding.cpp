#include "zero/sharding.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::zero {
namespace {

Kept weights_at(Index stage, const Place& place) {
  if (stage < 3 || place.ranks() == 1) return Kept::whole;
  return place.topology.nodes() == 1 && !place.beside_others ? Kept::in_common : Kept::shard;
}

}  // namespace

// A lone rank's shard is the whole. It takes whichever name spares it a copy.
Sharding::Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
                   optim::Footprint optimizer, Place place)
    : layout_(parameters, place.ranks()),
      signs_(parameters, optimizer.compresses, place.ranks()),
      settings_(settings),
      precision_(precision),
      optimizer_(optimizer),
      place_(std::move(place)),
      weights_(weights_at(settings.stage, place_)),
      moments_(settings.stage == 0 && place_.ranks() > 1 ? Kept::whole : Kept::shard) {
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

comm::MessageMemory Sharding::message_memory() const {
  const Index sums = local_sum_bytes() + (moments_ == Kept::whole ? sum_bytes() : 0);
  if (weights_ != Kept::in_common) return {.own = weight_bytes() + sums + signs_.sign_bytes()};
  return {.own = sums, .common = elements(weights_) * bytes_per_element(precision_)};
}

Loans Sharding::loans(GroupId group) const {
  const Index whole = layout_.whole(group).size() * bytes_per_element(precision_);
  const Index mine = owned(group).size();
  const bool local = adds_locally();
  return {.gathered = weights_ == Kept::shard ? whole : 0,
          .gradient = forms_in_sums() && place_.rounds == 1
                          ? 0
                          : layout_.whole(group).size() * bytes_per_element(gradient_precision(group)),
          .message = gradient_precision(group) == precision_ || local ? 0 : whole,
          .inbox = inbox_bytes_[group],
          .sum = sums() == Kept::nothing ? mine * Index{sizeof(float)} : 0};
}

Index Sharding::update_loan() const {
  Index largest = 0;
  if (moments_ == Kept::whole) {
    for (GroupId group = 0; group < layout_.group_count(); ++group)
      largest = std::max(largest, layout_.whole(group).size());
  }
  return largest * Index{sizeof(float)};
}

}  // namespace lockstep::zero
