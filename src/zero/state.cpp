#include "zero/state.hpp"

namespace lockstep::zero {

State::State(const comm::Communicator& ranks, const Sharding& sharding, const ops::Kernels& kernels)
    : ranks_(ranks),
      sharding_(sharding),
      kernels_(kernels),
      weights_(ranks, sharding),
      masters_("zero::masters", sharding, sharding.masters(), sizeof(float)),
      moments_("zero::moments", sharding, sharding.moments(), sizeof(float), sharding.moment_count()),
      gradients_(ranks, sharding, kernels) {}

void State::initialise(RandomKey key) {
  for (const OwnedPart& part : owned_parts()) {
    const model::Parameter& parameter = sharding_.layout().parameters()[part.parameter];
    kernels_.fill_normal(key.at(parameter.name), part.elements.begin, parameter.initial.mean,
                         parameter.initial.deviation, part.weights);
  }
  share_owned_parts();
}

void State::update(const optim::Update& update, Memory loan) {
  const Layout& layout = sharding_.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const Piece weights = weights_.kept(group);
    const Piece moments = moments_.of(group);
    Piece sum = gradients_.sum(group);
    if (sharding_.moments() == Kept::whole) {
      sum = {loan.data, moments.range, sizeof(float)};
      start_gather(ranks_, layout, group, gradients_.sum(group), sum, sharing_);
      sharing_.wait("gradient sums");
    }
    layout.for_each_tensor(group, moments.range, [&](const Segment& segment) {
      const Range range = segment.in_group;
      if (range.empty()) return;
      update.apply(kernels_, {.gradient_sum = sum.floats(range),
                              .weights = masters(group).floats(range),
                              .moments = {moments.floats(range).data, sharding_.moment_count(), range.size(),
                                          moments_.copy_stride()},
                              .rounded = has_masters() ? weights.row(range, sharding_.precision()) : Tensor{},
                              .decays = layout.parameters()[segment.parameter].decays()});
    });
    if (sharding_.weights() == Kept::whole && sharding_.moments() == Kept::shard)
      start_sharing(group, weights);
  }
}

void State::start_sharing(GroupId group, const Piece& whole) {
  start_gather(ranks_, sharding_.layout(), group, whole, whole, sharing_);
}

void State::finish_sharing() { sharing_.wait("updated weights"); }

std::vector<OwnedPart> State::owned_parts() const {
  std::vector<OwnedPart> parts;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    sharding_.layout().for_each_tensor(group, sharding_.owned(group), [&](const Segment& segment) {
      OwnedPart part{segment.parameter, segment.in_tensor, masters(group).floats(segment.in_group)};
      for (Index moment = 0; moment < sharding_.moment_count(); ++moment) {
        part.moments.push_back(moments_.of(group, moment).floats(segment.in_group));
      }
      parts.push_back(std::move(part));
    });
  }
  return parts;
}

void State::share_owned_parts() {
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    if (const Range owned = sharding_.owned(group); has_masters())
      kernels_.convert(row_of(masters(group).floats(owned)),
                       weights_.kept(group).row(owned, sharding_.precision()));
    if (sharding_.weights() == Kept::whole) start_sharing(group, weights_.kept(group));
    if (sharding_.masters() == Kept::whole) start_sharing(group, masters(group));
    if (sharding_.moments() == Kept::whole) {
      for (Index moment = 0; moment < sharding_.moment_count(); ++moment)
        start_sharing(group, moments_.of(group, moment));
    }
    finish_sharing();
  }
}

}  // namespace lockstep::zero
