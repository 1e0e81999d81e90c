#include "zero/integer_sum.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::zero {
namespace {

// The elements in a piece of a join, for each of which both ends have two words.
Index joined_elements(const Sharding& sharding, GroupId group) {
  return std::min(round_up(sharding.layout().whole(group).size(), ops::kBlock), Index{1} << 20);
}

}  // namespace

const ReducerKind kIntegerSum{[](const Sharding& sharding) -> std::unique_ptr<ReducerPlan> {
  return std::make_unique<IntegerSumPlan>(sharding);
}};

IntegerSumPlan::IntegerSumPlan(const Sharding& sharding)
    : sharding_(sharding),
      forms_in_sums_(sharding.place().ranks() == 1 && sharding.precision() == Precision::fp32 &&
                     !sharding.offloads_weights()),
      keeps_sums_(sharding.place().rounds > 1 || forms_in_sums_ || sharding.offloads_weights()) {}

ReducerMemory IntegerSumPlan::memory() const {
  const Index sums = keeps_sums_ && !sharding_.offloads_weights() ? sharding_.sum_bytes() : 0;
  const Index inboxes = sharding_.inbox_bytes(Level::group) + sharding_.inbox_bytes(Level::replicas);
  // A rank that updates more than its shard gathers each group's sum.
  const bool gathers = sharding_.moments() == Placement::replicated;
  Index blocks = 0;
  for (const model::Parameter& parameter : sharding_.layout().parameters())
    blocks += parameter.trained ? parameter.whole_size() / parameter.block : 0;
  return {.sums = sums + inboxes,
          .shared = (gathers ? sums : 0) + inboxes,
          .update = gathers ? sharding_.largest(Placement::replicated) * kFloatBytes : 0,
          .checkpoint = blocks * kFloatBytes};
}

GradientWorkspace IntegerSumPlan::workspace(GroupId group) const {
  const Index formed = sharding_.expert_ranks(group) * sharding_.layout().whole(group).size() *
                       bytes_per_element(sharding_.gradient_precision(group));
  const Index sum = sharding_.sum_bytes(Placement::group_sharded, group);
  // A rank on no rail has no message, but must be done with its gradient when its neighbours are.
  const Index message = std::max<Index>(sharding_.sum_bytes(Placement::node_sharded, group), 1);
  return {.gradient = forms_in_sums_ && sharding_.place().rounds == 1 ? 0 : formed,
          .message = sharding_.shards(group).spans(Level::group) ? message : 0,
          .sum = keeps_sums_ ? 0 : sum,
          .fetched_sum = sharding_.offloads_weights() ? sum + aio::kPage : 0,
          .join = 4 * joined_elements(sharding_, group) * kFloatBytes + aio::kPage};
}

std::vector<Message> IntegerSumPlan::send(GroupId group, const Round& round) const {
  if (forms_in_sums_ && round.number == 0 && !round.last) return {};
  const ShardMesh& mesh = sharding_.mesh();
  const Index rail = sharding_.sum_bytes(Placement::node_sharded, group);
  const Index held = sharding_.sum_bytes(Placement::group_sharded, group);
  const Index term = sharding_.range(Placement::node_sharded, group).size() *
                     bytes_per_element(sharding_.gradient_precision(group));
  const bool crosses = sharding_.shards(group).spans(Level::group);
  std::vector<Message> messages = {
      sharding_.expert_ranks(group) > 1
          ? Message{Message::local, sharding_.expert_ranks(group) * term}
          : Message{Message::reduce_scatter, mesh.size(Level::node) * term, Level::node},
      {Message::local, rail + (round.number > 0 && !crosses ? rail : 0)}};
  if (crosses) {
    messages.push_back({Message::reduce_scatter, rail, Level::group});
    messages.push_back({Message::local, (round.number > 0 ? 3 : 2) * held});
  }
  if (round.last && mesh.size(Level::replicas) > 1)
    messages.push_back({Message::reduce_scatter, held, Level::replicas});
  if (round.last && (crosses || mesh.size(Level::replicas) > 1))
    messages.push_back({Message::local, 2 * sharding_.sum_bytes(Placement::sharded, group)});
  return messages;
}

std::vector<Message> IntegerSumPlan::apply() const {
  if (sharding_.moments() != Placement::replicated) return {};
  std::vector<Message> messages;
  for (const Level level : {Level::replicas, Level::group, Level::node}) {
    Index elements = 0;
    for (GroupId group = 0; group < sharding_.layout().trained_groups(); ++group)
      elements += sharding_.shards(group).spans(level) ? sharding_.range(whole_at(level), group).size() : 0;
    messages.push_back({Message::all_gather, elements * kFloatBytes, level});
  }
  return messages;
}

std::unique_ptr<Reducer> IntegerSumPlan::start(const comm::Axes& axes, comm::Transport& transport,
                                               State& state) const {
  return std::make_unique<IntegerSum>(*this, axes, transport, state);
}

IntegerSum::IntegerSum(const IntegerSumPlan& plan, const comm::Axes& axes, comm::Transport& transport,
                       State& state)
    : ranks_(axes.data()),
      sharding_(plan.sharding_),
      state_(state),
      groups_(sharding_.layout().trained_groups()),
      plan_(plan),
      peers_(state.shard_groups()),
      sums_(sharding_, Placement::none, {}),
      gathered_sums_(sharding_, Placement::none, {}),
      tensors_(sharding_.expert_ranks() * sharding_.layout().parameters().count()),
      own_terms_(sharding_.expert_ranks() + 1),
      grids_(axes, peers_, sharding_, state.kernels()),
      norms_("zero::block_squares", axes.all(), sharding_) {
  if (!plan.keeps_sums_) return;
  constexpr const char* kLabel = "zero::gradient_sums";
  const Extent all = sharding_.moments() == Placement::replicated
                         ? on_device(transport.allocate(kLabel, sharding_.sum_bytes()))
                         : state.storage().allocate(kLabel, sharding_.weights_tier(), sharding_.sum_bytes());
  for (Index group = 0, first = 0; group < std::ssize(groups_); first += groups_[group++].stored.size()) {
    Group& entry = groups_[group];
    entry.stored = all.slice(first, sharding_.sum_bytes(Placement::group_sharded, group) / kFloatBytes);
    sums_.move_to(group, sharding_.range(Placement::group_sharded, group), entry.stored);
    if (!sharding_.offloads_weights())
      entry.sum = words_in(entry.stored.memory(), Placement::group_sharded, group);
  }
}

Piece IntegerSum::words_in(Memory memory, Placement placement, GroupId group) const {
  const Range range = sharding_.range(placement, group);
  return {memory.data, range, Precision::fp32, range.size()};
}

void IntegerSum::begin_step(optim::Progress /*done*/, Index terms, double loss_scale) {
  grids_.begin_step(terms, loss_scale);
}

std::optional<Piece> IntegerSum::formed_in(GroupId group, const Round& round) const {
  return plan_.forms_in_sums_ && round.number == 0 ? std::optional(groups_[group].sum) : std::nullopt;
}

void IntegerSum::begin(GroupId group, const Round& round, Memory gradient) {
  const Layout& layout = sharding_.layout();
  Group& entry = groups_[group];
  entry.round = round;
  entry.gradient =
      formed_in(group, round)
          .value_or(Piece{gradient.data, layout.whole(group), sharding_.gradient_precision(group)});
  entry.gradient.copy_stride = layout.whole(group).size();
  for (int term = 0; term < sharding_.expert_ranks(group); ++term) {
    layout.bind(group, entry.gradient.copy(term).all(), entry.gradient.precision,
                std::span(tensors_).subspan(term * layout.parameters().count()));
  }
}

void IntegerSum::send(GroupId group, Memory message, Memory sum) {
  Group& entry = groups_[group];
  const Round& round = entry.round;
  if (plan_.forms_in_sums_ && round.number == 0 && !round.last) return;
  if (!plan_.keeps_sums_) {
    entry.sum = words_in(sum, Placement::group_sharded, group);
    entry.stored = on_device(sum);
    sums_.move_to(group, entry.sum.range, entry.stored);
  }
  entry.message = words_in(message, Placement::node_sharded, group);
  state_.storage().wait(entry.moving);
  grids_.acquire();

  if (has(Level::node, group)) {
    const Index contributors = clamp({0, round.active_ranks}, sharding_.mesh().neighbours()).size();
    entry.reading = peers_.at(Level::node)
                        ->start(comm::ReadTerms{entry.gradient.row(), static_cast<int>(contributors),
                                                [this, group](auto terms) {
                                                  add_terms(group, terms, {0, std::ssize(terms)});
                                                }});
  } else {
    add_own_terms(group);
  }
  if (!has(Level::group, group) && !(round.last && has(Level::replicas, group))) return;
  peers_.wait(Level::node, entry.reading, "gradients");
  has(Level::group, group) ? start_sum(group, Level::group, entry.message)
                           : start_sum(group, Level::replicas, entry.sum);
}

void IntegerSum::add_own_terms(GroupId group) {
  const Group& entry = groups_[group];
  const int terms = sharding_.expert_ranks(group);
  const Index first_rank = ranks_.rank() - ranks_.rank() % terms;
  Index count = 0;
  if (plan_.forms_in_sums_ && entry.round.number == 1) own_terms_[count++] = entry.sum.data;
  for (Index term = 0; term < terms && first_rank + term < entry.round.active_ranks; ++term)
    own_terms_[count++] = entry.gradient.copy(term).data;
  const Index at_once = state_.kernels().target() == ops::Target::cpu ? std::ssize(own_terms_) : 2;
  for (Index part = 0; part < std::max<Index>(ceil_div(count, at_once), 1); ++part)
    add_terms(group, std::span(own_terms_).first(count), piece_of(count, at_once, part));
}

void IntegerSum::add_terms(GroupId group, std::span<const std::byte* const> terms, Range part) {
  const Group& entry = groups_[group];
  const bool follows = part.begin > 0 || entry.round.number > (plan_.forms_in_sums_ ? 1 : 0);
  const ops::RoundedSum sum{.precision = entry.gradient.precision,
                            .terms = terms.data() + part.begin,
                            .count = part.size(),
                            .adds_to_bounds = follows};
  if (has(Level::group, group)) return round_terms(group, entry.message.range, sum, {}, entry.message);
  const bool is_complete =
      entry.round.last && part.end == std::ssize(terms) && !has(Level::replicas, group) && !is_joined(group);
  round_terms(group, entry.sum.range, sum, follows ? entry.sum : Piece{}, is_complete ? Piece{} : entry.sum);
}

// Adds `terms` to `earlier`, if there is any. Without a place for the words, the result is the step's floats,
// in the place of `earlier` or else of the sum.
void IntegerSum::round_terms(GroupId group, Range range, const ops::RoundedSum& terms, const Piece& earlier,
                             const Piece& to) {
  sharding_.layout().for_each_tensor(group, range, [&](const Segment& segment) {
    const Range part = segment.in_group;
    if (part.empty()) return;
    const auto words = [&](const Piece& piece) -> Matrix<ops::Word> {
      if (piece.range.empty()) return {};
      return {vector_of<ops::Word>(piece.at(part)).data, sharding_.words(group), part.size(),
              piece.copy_stride};
    };
    ops::RoundedSum sum = terms;
    grids_.describe(segment, sum);
    sum.elements = part;
    sum.block = segment.block;
    sum.earlier = words(earlier);
    sum.words = words(to);
    if (to.range.empty()) {
      sum.floats = (earlier.range.empty() ? groups_[group].sum : earlier).floats(part);
      sum.block_squares = norms_.squares_of(segment);
      sum.block_checksums = norms_.checksums_of(segment);
    }
    state_.kernels().add_rounded(sum);
  });
}

void IntegerSum::start_sum(GroupId group, Level level, const Piece& words) {
  Group& entry = groups_[group];
  for (Index word = 0; word < sharding_.words(group); ++word)
    entry.adding[word] =
        peers_.start_sum(level, sharding_.shards(group), words.copy(word), ops::Summand::word);
  entry.is_between_replicas = level == Level::replicas;
}

void IntegerSum::wait_for_sum(GroupId group, Level level) {
  for (comm::Request& request : groups_[group].adding)
    peers_.wait(level, std::exchange(request, {}), "gradients");
}

// The replicas' sum holds up nothing before the step's end, unless its memory is needed.
void IntegerSum::finish(GroupId group) {
  Group& entry = groups_[group];
  peers_.wait(Level::node, entry.reading, "gradients");
  if (has(Level::group, group)) {
    wait_for_sum(group, Level::group);
    for (Index word = 0; word < sharding_.words(group) && !entry.sum.range.empty(); ++word) {
      const Memory term = entry.message.copy(word).at(entry.sum.range);
      const Memory sum = entry.sum.copy(word).all();
      entry.round.number == 0 ? ops::copy(term, sum)
                              : state_.kernels().add_exactly(ops::Summand::word, term, sum);
    }
    if (entry.round.last) start_sum(group, Level::replicas, entry.sum);
  }
  if (!sharding_.offloads_weights()) return;
  complete(group);
  entry.moving = state_.storage().start(on_device({entry.sum.data, entry.stored.bytes.size()}), entry.stored);
}

void IntegerSum::complete(GroupId group) {
  if (!std::exchange(groups_[group].is_between_replicas, false)) return;
  wait_for_sum(group, Level::replicas);
  if (!is_joined(group))
    round_terms(group, sharding_.owned(group), {.adds_to_bounds = true}, groups_[group].sum, {});
}

void IntegerSum::fetch_sum(GroupId group, const Round& round, Memory fetched_sum) {
  Group& entry = groups_[group];
  entry.sum = words_in(whole_pages(fetched_sum), Placement::group_sharded, group);
  if (round.number > 0)
    entry.moving =
        state_.storage().start(entry.stored, on_device({entry.sum.data, entry.stored.bytes.size()}));
}

// Each end has filled its half of `both`, and adds the other's to that.
void IntegerSum::add_other_end(comm::Collectives& ends, ops::Summand type, Memory both) const {
  const auto half = [floats = both.size / kFloatBytes](int end) { return share_of(floats, 2, end); };
  const Tensor all = row_of(vector_of<float>(both));
  const Tensor mine = all.slice_cols(half(ends.rank()));
  ends.wait(ends.start(comm::AllGather{mine, all, half}), "the gradient of the tied weights");
  state_.kernels().add_exactly(type, comm::bytes_of(all.slice_cols(half(1 - ends.rank()))),
                               comm::bytes_of(mine));
}

// The ends add their words and their bounds, and so have what one stage would.
void IntegerSum::join(GroupId group, comm::Collectives& ends, Memory message) {
  complete(group);
  message = whole_pages(message);
  const Index length = joined_elements(sharding_, group);
  const Index half = 2 * length * kFloatBytes;
  const Memory bounds = grids_.bounds_of(group);
  for (Index piece = 0; piece < ceil_div(bounds.size, half); ++piece) {
    const Memory some = bounds.slice(piece_of(bounds.size, half, piece));
    const Memory mine = message.slice(shift({0, some.size}, ends.rank() * some.size));
    ops::copy(some, mine);
    add_other_end(ends, ops::Summand::whole_double, message.slice({0, 2 * some.size}));
    ops::copy(mine, some);
  }

  Storage& storage = state_.storage();
  const auto move = [&](const Extent& from, const Extent& to) {
    sharding_.offloads_weights() ? storage.wait(storage.start(from, to))
                                 : ops::copy(from.memory(), to.memory());
  };
  const Range held = sharding_.range(Placement::group_sharded, group);
  const Range owned = sharding_.owned(group);
  for (Index piece = 0; piece < ceil_div(owned.size(), length); ++piece) {
    const Range part = shift(piece_of(owned.size(), length, piece), owned.begin);
    const Memory both = message.slice({0, 4 * part.size() * kFloatBytes});
    const Piece words{both.data + ends.rank() * both.size / 2, part, Precision::fp32, part.size()};
    const auto stored = [&](Index word) {
      return groups_[group].stored.slice(word * held.size() + part.begin - held.begin, part.size());
    };
    for (const Index word : {0, 1}) move(stored(word), on_device(words.copy(word).all()));
    add_other_end(ends, ops::Summand::word, both);
    round_terms(group, part, {.adds_to_bounds = true}, words, {});
    move(on_device(words.all()), stored(0));
  }
}

std::optional<std::span<const double>> IntegerSum::end_step(std::span<ExactSum> totals) {
  for (GroupId group = std::ssize(groups_) - 1; group >= 0; --group) complete(group);
  const std::span<const double> squares = norms_.all_reduce("the gradient's norm", totals, grids_.survey());
  return grids_.accept_or_refine() ? std::optional(squares) : std::nullopt;
}

void IntegerSum::apply(const optim::Update& update, Memory workspace) {
  grids_.remember();
  state_.measure(update, sums_);
  const Layout& layout = sharding_.layout();
  if (sharding_.moments() != Placement::replicated) return state_.apply(update, state_.trained(), sums_);
  for (GroupId group = 0; group < layout.trained_groups(); ++group) {
    const Piece sum{workspace.data, layout.whole(group)};
    Gather(peers_, sharding_.shards(group), Placement::sharded, sums_.of(group), Placement::replicated, sum)
        .wait("gradient sums");
    gathered_sums_.move_to(group, sum.range, on_device(sum.all()));
    state_.apply(update, {group, group + 1}, gathered_sums_);
  }
}

}  // namespace lockstep::zero
