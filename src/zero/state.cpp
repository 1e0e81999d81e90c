#include "zero/state.hpp"

namespace lockstep::zero {

State::State(const comm::Axes& axes, comm::Transport& transport, const Sharding& sharding,
             const ops::Kernels& kernels)
    : ranks_(axes.data()),
      collectives_(transport.collectives(ranks_, sharding.settings().buckets)),
      sharding_(sharding),
      kernels_(kernels),
      weights_(transport, collectives_, sharding),
      masters_("zero::masters", sharding, sharding.masters(), Precision::fp32),
      moments_("zero::moments", sharding, sharding.moments(), Precision::fp32, sharding.moment_count()),
      gradients_(axes, transport, collectives_, sharding, kernels) {
  if (!sharding.signs().empty()) signs_.emplace(ranks_, transport, collectives_, sharding, kernels);
  if (sharding.measures_updates()) {
    measures_.emplace(Measures{{"zero::weight_squares", axes, sharding.layout()},
                               {"zero::direction_squares", axes, sharding.layout()}});
  }
}

void State::initialise(RandomKey key) {
  for (const OwnedPart& part : owned_parts()) {
    const model::Parameter& parameter = sharding_.layout().parameters()[part.parameter];
    const RandomKey own_key = key.at(parameter.name);
    parameter.held.for_each_run(part.elements, [&](Range run, Index first) {
      kernels_.fill_normal(
          own_key, first, parameter.initial.mean, parameter.initial.deviation,
          part.weights.slice({run.begin - part.elements.begin, run.end - part.elements.begin}));
    });
  }
  share_owned_parts();
}

std::span<const double> State::squared_norms() {
  return signs_ && gradients_.stay_local() ? signs_->squared_norms(gradients_) : gradients_.squared_norms();
}

optim::Slice State::slice(GroupId group, const Segment& segment, Vector<const float> gradient_sum) const {
  const Range range = segment.in_group;
  return {.gradient_sum = gradient_sum,
          .weights = masters(group).floats(range),
          .moments = {moments_.of(group).floats(range).data, sharding_.moment_count(), range.size(),
                      moments_.copy_stride()},
          .rounded = has_masters() ? weights_.kept(group).row(range) : Tensor{},
          .decays = sharding_.layout().parameters()[segment.parameter].decays(),
          .norms = measures_ ? measures_->of(segment.parameter) : optim::SquaredNorms{},
          .signs = signs_ ? signs_->of(segment.parameter) : Vector<ops::SignPacket>{}};
}

// Over the shard alone, also where a rank updates more.
void State::measure(const optim::Update& update) {
  if (!measures_) return;
  Measures& measures = *measures_;
  const Layout& layout = sharding_.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    layout.for_each_tensor(group, sharding_.owned(group), [&](const Segment& segment) {
      if (segment.in_group.empty()) return;
      update.measure(kernels_, slice(group, segment, gradients_.sum(group).floats(segment.in_group)),
                     {measures.weights.squares_of(segment), measures.directions.squares_of(segment)});
    });
  }
  measures.weights.add_up("the weights' norms");
  measures.directions.add_up("the update's norms");
}

void State::exchange_signs(const optim::Update& update) {
  if (!signs_) return;
  const Layout& layout = sharding_.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    layout.for_each_tensor(group, layout.whole(group), [&](const Segment& segment) {
      const Vector<float> own =
          gradients_.has_own_sum() ? gradients_.own_sum(group).floats(segment.in_group) : Vector<float>{};
      update.propose(slice(group, segment, own), signs_->errors(segment.parameter).worker);
    });
  }
  signs_->average();
}

void State::update(const optim::Update& update, Memory loan) {
  const Layout& layout = sharding_.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const Range updated = moments_.of(group).range;
    Piece sum = gradients_.sum(group);
    if (update.is_compressed()) {
      sum = gradients_.own_sum(group);
    } else if (sharding_.moments() == Kept::whole) {
      sum = {loan.data, updated};
      collectives_.wait(start_gather(collectives_, layout, group, gradients_.sum(group), sum),
                        "gradient sums");
    }
    layout.for_each_tensor(group, updated, [&](const Segment& segment) {
      if (!segment.in_group.empty())
        update.apply(kernels_, slice(group, segment, sum.floats(segment.in_group)));
    });
  }
}

void State::share_update() {
  if (sharding_.moments() == Kept::whole) return;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) weights_.share(group);
}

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

std::vector<Errors> State::errors() const {
  std::vector<Errors> errors;
  for (ParameterId id = 0; signs_ && id < sharding_.layout().parameters().count(); ++id)
    errors.push_back(signs_->errors(id));
  return errors;
}

void State::share_owned_parts() {
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    if (const Range owned = sharding_.owned(group); has_masters())
      kernels_.convert(masters(group).row(owned), weights_.kept(group).row(owned));
    weights_.share(group);
  }
  collectives_.finish();
  if (sharding_.moments() == Kept::whole) share_optimizer_state();
}

// It travels only this once, so it has no place in the window.
void State::share_optimizer_state() {
  comm::Transport transport(ranks_, comm::Topology(ranks_.size(), 1), {}, kernels_);
  comm::Collectives& apart = transport.collectives(ranks_);
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    const auto share = [&](const Piece& whole) {
      start_gather(apart, sharding_.layout(), group, whole, whole);
    };
    if (has_masters()) share(masters(group));
    for (Index moment = 0; moment < sharding_.moment_count(); ++moment) share(moments_.of(group, moment));
  }
  apart.finish();
}

}  // namespace lockstep::zero
