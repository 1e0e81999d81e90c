#include "zero/grids.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "zero/state.hpp"

namespace lockstep::zero {
namespace {

// Many terms leave fewer bits to spare, but their bounds are also steadier.
double headroom_for(Index terms) { return std::clamp(8192.0 / static_cast<double>(terms), 8.0, 32.0); }

// A quiet block may wake, so its bound counts as at least this much of its tensor's typical one.
float floor_for(Index terms) { return std::clamp(32.0F / static_cast<float>(terms), 1.0F / 32, 1.0F); }

// A tensor whose largest bound is this far below the expected one has lost too many bits.
constexpr float kCoarsest = 1024;
// The history is a maximum that decays. One spike, or the fall after it, leaves it within this factor.
constexpr float kDecay = 0.97F;
constexpr float kLargestJump = 64;

}  // namespace

Grids::Grids(const comm::Axes& axes, const ShardGroups& groups, const Sharding& sharding,
             const ops::Kernels& kernels)
    : groups_(groups),
      sharding_(sharding),
      kernels_(kernels),
      numbers_(sharding.number_blocks(Placement::node_sharded)),
      saved_(numbers_.tensors.size()),
      share_(ceil_div(numbers_.count, groups.mesh().nodes().nodes())),
      shards_(groups.mesh(), [this](Index shard) { return shard * share_; }),
      shards_of_doubles_(groups.mesh(), [this](Index shard) { return 2 * shard * share_; }),
      history_("zero::bound_history", share_ * kFloatBytes),
      expected_("zero::expected_bounds", shards_.range(Placement::node_sharded).size() * kFloatBytes),
      bounds_("zero::bounds", 2 * expected_.memory().size),
      device_tensors_("zero::blocks", std::ssize(saved_) * Index{sizeof(Range)}),
      device_surveys_("zero::surveys", std::ssize(saved_) * Index{sizeof(ops::Survey)}),
      device_floors_("zero::floors", std::ssize(saved_) * kFloatBytes),
      surveys_(saved_.size()),
      floors_(saved_.size()) {
  std::vector<Range> tensors;
  std::vector<Index> blocks;
  for (ParameterId id = 0; id < std::ssize(saved_); ++id) {
    tensors.push_back(shift(clamp(numbers_.tensors[id].blocks, mine()), -mine().begin));
    blocks.push_back(ceil_div(sharding.layout().parameters()[id].size(), ops::kBlock));
  }
  ops::copy_to_device(tensors.data(), vector_of<Range>(device_tensors_.memory()));

  const comm::Communicator& parts = axes.model();
  std::vector<Index> of_parts(parts.size() * blocks.size());
  parts.all_gather<Index>(blocks, of_parts, "the others' plans");
  for (std::size_t index = 0; index < of_parts.size(); ++index) {
    Saved& saved = saved_[index % blocks.size()];
    if (static_cast<int>(index / blocks.size()) == parts.rank()) saved.before = saved.count;
    saved.count += of_parts[index];
  }
}

// The grids travel during the first forward pass.
void Grids::begin_step(Index terms, double loss_scale) {
  terms_ = terms;
  loss_scale_ = loss_scale;
  is_repeat_ = std::exchange(is_refined_, false);
  if (!is_repeat_ && share_ > 0) ops::copy(history_.memory(), comm::bytes_of(row_of(my_expected())));
  arriving_ = Gather(groups_, shards_, Placement::sharded, piece_of_expected(), Placement::node_sharded,
                     piece_of_expected());
}

void Grids::describe(const Segment& segment, ops::RoundedSum& sum) const {
  const BlockNumbers::OfTensor& tensor = numbers_.tensors[segment.parameter];
  const Range blocks = shift(segment.blocks(), tensor.origin);
  sum.grids = my_bounds().grids;
  sum.grids.expected = vector_of<float>(expected_.memory()).slice(blocks);
  sum.bounds = vector_of<double>(bounds_.memory()).slice(blocks);
  // As much as lets the terms' second words add up within one.
  if (sharding_.is_table(tensor.group))
    sum.fine_scale =
        std::ldexp(1.0F, 32 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(terms_))));
}

ops::Bounds Grids::my_bounds() const {
  return {{my_expected(), static_cast<double>(terms_) * loss_scale_, headroom_for(terms_)},
          vector_of<double>(bounds_.memory()).slice(mine()),
          vector_of<Range>(device_tensors_.memory())};
}

std::span<ops::Survey> Grids::survey() {
  acquire();
  const Piece bounds{bounds_.memory().data, shards_of_doubles_.range(Placement::node_sharded)};
  for (const Level level : {Level::group, Level::replicas}) {
    groups_.wait(level, groups_.start_sum(level, shards_of_doubles_, bounds, ops::Summand::whole_double),
                 "the gradient's bounds");
  }
  const Vector<ops::Survey> surveys = vector_of<ops::Survey>(device_surveys_.memory());
  kernels_.survey_bounds(my_bounds(), surveys);
  ops::copy_to_host(surveys, surveys_.data());
  return surveys_;
}

// An expert may have no token in one step and most of them in the next, so each tensor counts as one with the
// same of its layer's other experts.
void Grids::pool_experts() {
  const model::ParameterList& parameters = sharding_.layout().parameters();
  for (ParameterId id = 0; id < parameters.count(); ++id) {
    if (const auto& expert = parameters[id].expert; expert && expert->first != id)
      surveys_[expert->first] += surveys_[id];
  }
  for (ParameterId id = 0; id < parameters.count(); ++id) {
    if (const auto& expert = parameters[id].expert) surveys_[id] = surveys_[expert->first];
  }
}

bool Grids::accept_or_refine() {
  pool_experts();
  const auto is_lost = [](const ops::Survey& survey) { return std::isinf(survey.largest); };
  const auto fits = [](const ops::Survey& survey) {
    return survey.misfits == 0 && survey.largest_expected <= kCoarsest * survey.largest;
  };
  if (std::ranges::any_of(surveys_, is_lost) || std::ranges::all_of(surveys_, fits)) return true;
  revise({.expected = my_expected(), .most_rise = INFINITY, .decay = 0, .most_excess = 1});
  is_refined_ = true;
  return false;
}

void Grids::remember() {
  revise({.expected = vector_of<float>(history_.memory()),
          .most_rise = kLargestJump,
          .decay = kDecay,
          .most_excess = is_repeat_ ? kLargestJump : INFINITY});
}

// A table has one grid, since a row that was idle may be the largest in the next step.
void Grids::revise(ops::Revision revision) {
  for (std::size_t id = 0; id < floors_.size(); ++id)
    floors_[id] = sharding_.is_table(numbers_.tensors[id].group) ? surveys_[id].largest
                                                                 : floor_for(terms_) * surveys_[id].typical();
  ops::copy_to_device(floors_.data(), vector_of<float>(device_floors_.memory()));
  revision.floors = vector_of<float>(device_floors_.memory());
  kernels_.revise_grids(my_bounds(), revision);
}

void Grids::add_saved_state(store::ShardedState& tensors) const {
  for (ParameterId id = 0; id < std::ssize(saved_); ++id) {
    const model::Parameter& parameter = sharding_.layout().parameters()[id];
    if (!parameter.trained) continue;
    const Range blocks = clamp(numbers_.tensors[id].blocks, mine());
    const Range owned =
        blocks.empty() ? Range{} : shift(blocks, saved_[id].before - numbers_.tensors[id].origin);
    tensors.push_back(
        saved_tensor("gradient_bounds/" + parameter.name, {saved_[id].count}, owned,
                     on_device(history_.memory()).slice(blocks.begin - mine().begin, blocks.size())));
    tensors.back().is_optional = true;
  }
}

}  // namespace lockstep::zero
