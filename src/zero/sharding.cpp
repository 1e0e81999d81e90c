#include "zero/sharding.hpp"

#include <algorithm>

namespace lockstep::zero {

// A lone rank's shard is the whole. It takes whichever name spares it a copy.
Sharding::Sharding(const model::ParameterList& parameters, const Settings& settings, Precision precision,
                   Index moments, Place place)
    : layout_(parameters, place.ranks),
      precision_(precision),
      moment_count_(moments),
      place_(place),
      weights_(settings.stage == 3 && place.ranks > 1 ? Kept::shard : Kept::whole),
      moments_(settings.stage == 0 && place.ranks > 1 ? Kept::whole : Kept::shard) {}

Range Sharding::range(Kept kept, GroupId group) const {
  if (kept == Kept::nothing) return {};
  return kept == Kept::whole ? layout_.whole(group) : layout_.shard(group, place_.rank);
}

Index Sharding::elements(Kept kept) const {
  Index total = 0;
  for (GroupId group = 0; group < layout_.group_count(); ++group) total += range(kept, group).size();
  return total;
}

Loans Sharding::loans(GroupId group) const {
  const Index whole = layout_.whole(group).size() * bytes_per_element(precision_);
  const Index mine = owned(group).size();
  return {.gathered = weights_ == Kept::shard ? whole : 0,
          .gradient = forms_in_sums() && place_.rounds == 1
                          ? 0
                          : layout_.whole(group).size() * bytes_per_element(gradient_precision(group)),
          .message = gradient_precision(group) == precision_ ? 0 : whole,
          .inbox = (place_.ranks - 1) * mine * bytes_per_element(precision_),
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
