#include "zero/state.hpp"

#include <algorithm>

namespace lockstep::zero {
namespace {

// Among its tensor's.
Range packets_of(const Segment& segment) {
  return {segment.in_tensor.begin / ops::SignPacket::kElements, ops::packets_for(segment.in_tensor.end)};
}

}  // namespace

State::State(const comm::Axes& axes, comm::Transport& transport, const Sharding& sharding,
             const ops::Kernels& kernels)
    : ranks_(axes.data()),
      collectives_(transport.collectives(ranks_, sharding.settings().buckets)),
      sharding_(sharding),
      kernels_(kernels),
      storage_(axes.all(), sharding),
      weights_(transport, collectives_, storage_, sharding),
      masters_(sharding, sharding.masters(), Precision::fp32,
               storage_.allocate("zero::masters", sharding.optimizer_tier(), sharding.master_bytes())),
      moments_(sharding, sharding.moments(), Precision::fp32,
               storage_.allocate("zero::moments", sharding.optimizer_tier(), sharding.moment_bytes()),
               sharding.moment_count()),
      gradients_(axes, transport, collectives_, storage_, sharding, kernels),
      gathered_sums_(sharding, Placement::none, Precision::fp32, {}),
      to_device_(storage_, sharding, Tier::device),
      to_host_(storage_, sharding, Tier::host) {
  if (!sharding.signs().empty()) signs_.emplace(ranks_, transport, collectives_, sharding, kernels);
  if (sharding.measures_updates()) {
    measures_.emplace(Measures{{"zero::weight_squares", axes, sharding.layout(), sharding.update_tier()},
                               {"zero::direction_squares", axes, sharding.layout(), sharding.update_tier()}});
  }
}

template <class Visit>
void State::for_each_slice(Tier tier, Placement placement, Range groups, const Accesses& accesses,
                           const Visit& visit) {
  const Layout& layout = sharding_.layout();
  const auto visit_tensors = [&](GroupId group, Range range, const OffloadPipeline::Pieces& pieces) {
    const auto floats = [&](int operand, Range part) {
      return pieces[operand].range.empty() ? Vector<float>{} : pieces[operand].floats(part);
    };
    layout.for_each_tensor(group, range, [&](const Segment& segment) {
      const Range part = segment.in_group;
      if (part.empty()) return;
      visit(segment,
            optim::Slice{.gradient_sum = floats(0, part),
                         .weights = floats(1, part),
                         .moments = {floats(2, part).data, sharding_.moment_count(), part.size(),
                                     pieces[2].copy_stride},
                         .rounded = pieces[3].range.empty() ? Tensor{} : pieces[3].row(part),
                         .decays = layout.parameters()[segment.parameter].decays(),
                         .norms = measures_ ? measures_->of(segment.parameter) : optim::SquaredNorms{},
                         .signs = signs_ ? signs_->of(segment.parameter).slice(packets_of(segment))
                                         : Vector<ops::SignPacket>{},
                         .is_on_host = tier == Tier::host});
    });
  };
  (tier == Tier::host ? to_host_ : to_device_)
      .run(placement, groups,
           {accesses.sums,
            {masters(), accesses.masters},
            {moments_, sharding_.moment_count() > 0 ? accesses.moments : Operand::none},
            {weights_.buffer(), has_masters() ? accesses.rounded : Operand::none}},
           visit_tensors);
}

void State::initialise(RandomKey key) {
  const Accesses accesses{.sums = {gradients_.sums(), Operand::none}, .masters = Operand::written};
  for_each_slice(Tier::device, Placement::sharded, all_groups(), accesses,
                 [&](const Segment& segment, const optim::Slice& slice) {
                   const model::Parameter& parameter = sharding_.layout().parameters()[segment.parameter];
                   const RandomKey own_key = key.at(parameter.name);
                   const Index begin = segment.in_tensor.begin;
                   parameter.held.for_each_run(segment.in_tensor, [&](Range run, Index first) {
                     kernels_.fill_normal(own_key, first, parameter.initial.mean, parameter.initial.deviation,
                                          slice.weights.slice({run.begin - begin, run.end - begin}));
                   });
                 });
  share_owned_parts();
}

std::span<const double> State::squared_norms() {
  return signs_ && gradients_.stay_local() ? signs_->squared_norms(gradients_) : gradients_.squared_norms();
}

// Over the shard alone, also where a rank updates more.
void State::measure(const optim::Update& update) {
  if (!measures_) return;
  Measures& measures = *measures_;
  const Accesses accesses{
      .sums = {gradients_.sums(), Operand::read}, .masters = Operand::read, .moments = Operand::read};
  for_each_slice(sharding_.update_tier(), Placement::sharded, all_groups(), accesses,
                 [&](const Segment& segment, const optim::Slice& slice) {
                   update.measure(
                       kernels_, slice,
                       {measures.weights.squares_of(segment), measures.directions.squares_of(segment)});
                 });
  measures.weights.add_up("the weights' norms");
  measures.directions.add_up("the update's norms");
}

// Signs and their errors stay on the device, so a compressed update runs there.
void State::exchange_signs(const optim::Update& update) {
  if (!signs_) return;
  Signs& signs = *signs_;
  const Accesses accesses{
      .sums = {gradients_.own_sums(), gradients_.has_own_sum() ? Operand::read : Operand::none},
      .moments = Operand::read};
  for_each_slice(Tier::device, Placement::replicated, all_groups(), accesses,
                 [&](const Segment& segment, const optim::Slice& slice) {
                   update.propose(slice, signs.errors(segment.parameter).worker.slice(segment.in_tensor));
                 });
  signs.average();
}

void State::update(const optim::Update& update, Memory buffer) {
  const auto apply = [&](Tier tier, Range groups, const Operand& sums) {
    for_each_slice(
        tier, sharding_.moments(), groups, {sums, Operand::changed, Operand::changed, Operand::written},
        [&](const Segment& /*segment*/, const optim::Slice& slice) { update.apply(kernels_, slice); });
  };
  if (update.is_compressed())
    return apply(Tier::device, all_groups(), {gradients_.own_sums(), Operand::none});
  if (sharding_.moments() != Placement::replicated)
    return apply(sharding_.update_tier(), all_groups(), {gradients_.sums(), Operand::read});

  const Layout& layout = sharding_.layout();
  for (GroupId group = 0; group < layout.group_count(); ++group) {
    const Piece sum{buffer.data, layout.whole(group)};
    collectives_.wait(start_gather(collectives_, layout, group, gradients_.sums().of(group), sum),
                      "gradient sums");
    gathered_sums_.move_to(group, sum);
    apply(sharding_.update_tier(), {group, group + 1}, {gathered_sums_, Operand::read});
  }
}

void State::share_update() {
  if (sharding_.moments() == Placement::replicated) return;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) weights_.share(group);
}

std::vector<OwnedPart> State::owned_parts() const {
  std::vector<OwnedPart> parts;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) {
    sharding_.layout().for_each_tensor(group, sharding_.owned(group), [&](const Segment& segment) {
      OwnedPart part{segment.parameter, segment.in_tensor, {masters().at(group, segment.in_group)}};
      for (Index moment = 0; moment < sharding_.moment_count(); ++moment) {
        part.moments.push_back({moments_.at(group, segment.in_group, moment)});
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
  storage_.flush();
  if (has_masters()) {
    to_device_.run(Placement::sharded, all_groups(),
                   {{masters_, Operand::read}, {weights_.buffer(), Operand::written}},
                   [&](GroupId /*group*/, Range range, const OffloadPipeline::Pieces& pieces) {
                     kernels_.convert(pieces[0].row(range), pieces[1].row(range));
                   });
  }
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group) weights_.share(group);
  collectives_.finish();
  if (sharding_.moments() == Placement::replicated) share_optimizer_state();
}

// It travels only this once, so it has no place in the window.
void State::share_optimizer_state() {
  comm::Transport transport(ranks_, comm::Topology(ranks_.size(), 1), {}, kernels_);
  comm::Collectives& apart = transport.collectives(ranks_);
  const auto share = [&](GroupId group, Range range, const Piece& piece) {
    const comm::Partition parts = [&layout = sharding_.layout(), group, range](int rank) {
      const Range shard = layout.shard(group, rank);
      return Range{std::clamp(shard.begin, range.begin, range.end) - range.begin,
                   std::clamp(shard.end, range.begin, range.end) - range.begin};
    };
    apart.start(comm::AllGather{piece.row(range).slice_cols(parts(apart.rank())), piece.row(range), parts});
  };
  to_device_.run(Placement::replicated, all_groups(),
                 {{masters_, has_masters() ? Operand::changed : Operand::none}, {moments_, Operand::changed}},
                 [&](GroupId group, Range range, const OffloadPipeline::Pieces& pieces) {
                   if (has_masters()) share(group, range, pieces[0]);
                   for (Index moment = 0; moment < sharding_.moment_count(); ++moment)
                     share(group, range, pieces[1].copy(moment));
                   apart.finish();
                 });
}

}  // namespace lockstep::zero
