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

// One number for each block of the whole tensor, which any tensor size can read. Its rows are the tensor's if
// they are whole blocks.
void place_as_blocks_of(const model::Parameter& parameter, store::ShardedTensor& saved) {
  const Index block = parameter.block;
  const Index width = parameter.whole_size() / parameter.shape.front();
  const bool has_rows = width > 1 && width % block == 0;
  saved.shape = has_rows ? std::vector{parameter.shape.front(), width / block}
                         : std::vector{ceil_div(parameter.whole_size(), block)};
  saved.is_copy = parameter.is_copy;
  const Selection& held = parameter.held;
  if (held.is_whole() || parameter.size() == 0) return;
  std::vector<Range> rows = held.row_ranges();
  if (has_rows) {
    saved.held = {
        std::move(rows), {held.col_range().begin / block, held.col_range().end / block}, width / block};
    return;
  }
  for (Range& range : rows) range = {range.begin * width / block, ceil_div(range.end * width, block)};
  saved.held = {std::move(rows), {0, 1}, 1};
}

}  // namespace

Grids::Blocks::Blocks(const Sharding& sharding, bool are_experts)
    : all(are_experts ? Placement::group_sharded : Placement::node_sharded),
      numbers(sharding.number_blocks(all, are_experts)),
      share(ceil_div(numbers.count,
                     are_experts ? sharding.mesh().size(Level::replicas) : sharding.mesh().nodes().nodes())),
      shards(
          sharding.mesh(), [this](Index shard) { return shard * share; }, all),
      shards_of_doubles(
          sharding.mesh(), [this](Index shard) { return 2 * shard * share; }, all),
      history("zero::bound_history", share * kFloatBytes),
      expected("zero::expected_bounds", shards.range(all).size() * kFloatBytes),
      bounds("zero::bounds", 2 * expected.memory().size),
      device_tensors("zero::blocks", std::ssize(numbers.tensors) * Index{sizeof(Range)}) {
  std::vector<Range> tensors;
  tensors.reserve(numbers.tensors.size());
  for (const BlockNumbers::OfTensor& tensor : numbers.tensors)
    tensors.push_back(shift(clamp(tensor.blocks, mine()), -mine().begin));
  ops::copy_to_device(tensors.data(), vector_of<Range>(device_tensors.memory()));
}

Grids::Grids(const comm::Axes& axes, const ShardGroups& groups, const Sharding& sharding,
             const ops::Kernels& kernels)
    : groups_(groups),
      sharding_(sharding),
      kernels_(kernels),
      saved_(sharding.layout().parameters().count()),
      device_surveys_("zero::surveys", std::ssize(saved_) * Index{sizeof(ops::Survey)}),
      device_floors_("zero::floors", std::ssize(saved_) * kFloatBytes),
      surveys_(saved_.size()),
      partial_surveys_(saved_.size()),
      floors_(saved_.size()) {
  blocks_.emplace_back(sharding, /*are_experts=*/false);
  if (sharding.expert_ranks() > 1) blocks_.emplace_back(sharding, /*are_experts=*/true);
  if (sharding.layout().parameters().are_blocks_cut()) find_saved_places(axes);
}

// Every rank lists all experts, so it learns the sizes of the others'.
void Grids::find_saved_places(const comm::Axes& axes) {
  std::vector<std::uint64_t> blocks;
  for (const model::Parameter& parameter : sharding_.layout().parameters()) {
    const bool counts = sharding_.is_expert_parallel(parameter) || axes.expert().is_root();
    blocks.push_back(counts ? ceil_div(parameter.size(), parameter.block) : 0);
  }
  axes.expert().add_up(blocks, "the others' plans");

  const comm::Communicator& parts = axes.model();
  std::vector<std::uint64_t> of_parts(parts.size() * blocks.size());
  parts.all_gather<std::uint64_t>(blocks, of_parts, "the others' plans");
  for (std::size_t index = 0; index < of_parts.size(); ++index) {
    Saved& saved = saved_[index % blocks.size()];
    if (static_cast<int>(index / blocks.size()) == parts.rank()) saved.before = saved.count;
    saved.count += static_cast<Index>(of_parts[index]);
  }
}

// The grids travel during the first forward pass.
void Grids::begin_step(Index terms, double loss_scale) {
  terms_ = terms;
  loss_scale_ = loss_scale;
  is_repeat_ = std::exchange(is_refined_, false);
  for (Blocks& blocks : blocks_) {
    if (!is_repeat_ && blocks.share > 0)
      ops::copy(blocks.history.memory(), comm::bytes_of(row_of(blocks.my_expected())));
    blocks.arriving = Gather(groups_, blocks.shards, Placement::sharded, blocks.piece_of_expected(),
                             blocks.all, blocks.piece_of_expected());
  }
}

void Grids::acquire() {
  for (Blocks& blocks : blocks_) blocks.arriving.wait("the gradient's grids");
}

void Grids::describe(const Segment& segment, ops::RoundedSum& sum) const {
  const Blocks& blocks = blocks_of(segment.parameter);
  const BlockNumbers::OfTensor& tensor = blocks.numbers.tensors[segment.parameter];
  const Range numbers = shift(segment.blocks(), tensor.origin);
  sum.grids = my_bounds(blocks).grids;
  sum.grids.expected = vector_of<float>(blocks.expected.memory()).slice(numbers);
  sum.bounds = vector_of<double>(blocks.bounds.memory()).slice(numbers);
  // As much as lets the terms' second words add up within one.
  if (sharding_.is_table(tensor.group))
    sum.fine_scale =
        std::ldexp(1.0F, 32 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(terms_))));
}

Memory Grids::bounds_of(GroupId group) const {
  const std::span<const ParameterId> members = sharding_.layout().members(group);
  const Blocks& blocks = blocks_of(members.front());
  return blocks.bounds.memory().slice(
      {blocks.numbers.tensors[members.front()].blocks.begin * Index{sizeof(double)},
       blocks.numbers.tensors[members.back()].blocks.end * Index{sizeof(double)}});
}

ops::Bounds Grids::my_bounds(const Blocks& blocks) const {
  return {{blocks.my_expected(), static_cast<double>(terms_) * loss_scale_, headroom_for(terms_)},
          vector_of<double>(blocks.bounds.memory()).slice(blocks.mine()),
          vector_of<Range>(blocks.device_tensors.memory())};
}

std::span<ops::Survey> Grids::survey() {
  acquire();
  std::ranges::fill(surveys_, ops::Survey{});
  for (const Blocks& blocks : blocks_) {
    const Piece bounds{blocks.bounds.memory().data, blocks.shards_of_doubles.range(blocks.all)};
    for (const Level level : {Level::group, Level::replicas}) {
      groups_.wait(level,
                   groups_.start_sum(level, blocks.shards_of_doubles, bounds, ops::Summand::whole_double),
                   "the gradient's bounds");
    }
    const Vector<ops::Survey> surveys = vector_of<ops::Survey>(device_surveys_.memory());
    kernels_.survey_bounds(my_bounds(blocks), surveys);
    ops::copy_to_host(surveys, partial_surveys_.data());
    for (std::size_t id = 0; id < surveys_.size(); ++id) surveys_[id] += partial_surveys_[id];
  }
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
  for (const Blocks& blocks : blocks_)
    revise(blocks, {.expected = blocks.my_expected(), .most_rise = INFINITY, .decay = 0, .most_excess = 1});
  is_refined_ = true;
  return false;
}

void Grids::remember() {
  for (const Blocks& blocks : blocks_) {
    revise(blocks, {.expected = vector_of<float>(blocks.history.memory()),
                    .most_rise = kLargestJump,
                    .decay = kDecay,
                    .most_excess = is_repeat_ ? kLargestJump : INFINITY});
  }
}

// A table has one grid, since a row that was idle may be the largest in the next step.
void Grids::revise(const Blocks& blocks, ops::Revision revision) {
  for (std::size_t id = 0; id < floors_.size(); ++id)
    floors_[id] = sharding_.is_table(blocks.numbers.tensors[id].group)
                      ? surveys_[id].largest
                      : floor_for(terms_) * surveys_[id].typical();
  ops::copy_to_device(floors_.data(), vector_of<float>(device_floors_.memory()));
  revision.floors = vector_of<float>(device_floors_.memory());
  kernels_.revise_grids(my_bounds(blocks), revision);
}

void Grids::add_saved_state(store::ShardedState& tensors) const {
  for (ParameterId id = 0; id < std::ssize(saved_); ++id) {
    const model::Parameter& parameter = sharding_.layout().parameters()[id];
    if (!parameter.trained) continue;
    const Blocks& blocks = blocks_of(id);
    const BlockNumbers::OfTensor& tensor = blocks.numbers.tensors[id];
    const Range mine = clamp(tensor.blocks, blocks.mine());
    const Range owned = mine.empty() ? Range{} : shift(mine, saved_[id].before - tensor.origin);
    tensors.push_back(saved_tensor(
        "gradient_bounds/" + parameter.name, {saved_[id].count}, owned,
        on_device(blocks.history.memory()).slice(mine.begin - blocks.mine().begin, mine.size())));
    tensors.back().is_optional = true;
    if (!sharding_.layout().parameters().are_blocks_cut()) place_as_blocks_of(parameter, tensors.back());
  }
}

}  // namespace lockstep::zero
