#include "zero/ordered_sum.hpp"

namespace lockstep::zero {

const ReducerKind kOrderedSum{[](const Sharding& sharding) -> std::unique_ptr<ReducerPlan> {
  return std::make_unique<OrderedSumPlan>(sharding);
}};

OrderedSumPlan::OrderedSumPlan(const Sharding& sharding, bool needs_local_sums)
    : sharding_(sharding),
      order_(sharding.settings().reproducible ? comm::Order::by_rank : comm::Order::any),
      adds_locally_(sharding.settings().may_add_locally() && sharding.place().ranks() > 1 &&
                    sharding.place().rounds > 1),
      forms_in_sums_(sharding.place().ranks() == 1 && sharding.precision() == Precision::fp32 &&
                     !sharding.offloads_weights()),
      local_sums_(adds_locally_ || needs_local_sums ? Placement::replicated : Placement::none) {
  const DataParallel& place = sharding.place();
  const bool once = place.rounds == 1 || adds_locally_;
  sums_ = once && !forms_in_sums_ && !sharding.offloads_weights() ? Placement::none : Placement::sharded;
  // Sizing an inbox takes a visit to every node, and most groups are like the one before.
  const Layout& layout = sharding.layout();
  for (GroupId group = 0; group < layout.trained_groups(); ++group) {
    inbox_bytes_.push_back(group > 0 && layout.are_alike(group - 1, group)
                               ? inbox_bytes_.back()
                               : comm::inbox_bytes(place.topology, place.rank, layout.shards(group),
                                                   adds_locally_ ? Precision::fp32 : sharding.precision(),
                                                   order_));
  }
}

ReducerMemory OrderedSumPlan::memory() const {
  const Index sums = sharding_.offloads_weights() ? 0 : sharding_.float_bytes(sums_);
  const Index local = sharding_.float_bytes(local_sums_);
  // A rank that updates more than its shard gathers each group's sum.
  const bool gathers = sharding_.moments() == Placement::replicated;
  return {.sums = sums + local,
          .shared = (gathers ? sums : 0) + local,
          .update = gathers ? sharding_.largest(Placement::replicated) * kFloatBytes : 0};
}

GradientWorkspace OrderedSumPlan::workspace(GroupId group) const {
  const Index elements = sharding_.layout().whole(group).size();
  const Index mine = sharding_.owned(group).size() * kFloatBytes;
  const Precision formed = sharding_.gradient_precision(group);
  const bool rounds = formed != sharding_.precision() && !adds_locally_;
  return {
      .gradient = forms_in_sums_ && sharding_.place().rounds == 1 ? 0 : elements * bytes_per_element(formed),
      .message = rounds ? elements * bytes_per_element(sharding_.precision()) : 0,
      .inbox = inbox_bytes_[group],
      .sum = sums_ == Placement::none ? mine : 0,
      .fetched_sum = sharding_.offloads_weights() ? mine + aio::kPage : 0};
}

Message OrderedSumPlan::local_addition(GroupId group, const Round& round) const {
  if (round.number == 0 && sharding_.precision() == Precision::fp32) return {Message::local, 0};
  const Index each =
      bytes_per_element(sharding_.gradient_precision(group)) + (round.number == 0 ? 1 : 2) * kFloatBytes;
  return {Message::local, sharding_.layout().whole(group).size() * each};
}

std::vector<Message> OrderedSumPlan::send(GroupId group, const Round& round) const {
  const Index elements = sharding_.layout().whole(group).size();
  if (adds_locally_ && !round.last) return {local_addition(group, round)};
  if (adds_locally_)
    return {local_addition(group, round),
            {Message::reduce_scatter, elements * kFloatBytes, Precision::fp32, order_}};
  const Index formed = elements * bytes_per_element(sharding_.gradient_precision(group));
  if (forms_in_sums_ && round.number == 0) return {{Message::local, round.last ? formed : 0}};
  const Index sent = elements * bytes_per_element(sharding_.precision());
  return {{Message::local, formed == sent ? 0 : formed + sent},
          {Message::reduce_scatter, sent, sharding_.precision(), order_, round.number > 0}};
}

std::vector<Message> OrderedSumPlan::apply() const {
  if (sharding_.moments() != Placement::replicated) return {};
  return {{Message::all_gather, sharding_.float_bytes(Placement::replicated)}};
}

std::unique_ptr<Reducer> OrderedSumPlan::start(const comm::Axes& axes, comm::Transport& transport,
                                               State& state) const {
  return std::make_unique<OrderedSum>(*this, axes, transport, state);
}

OrderedSum::OrderedSum(const OrderedSumPlan& plan, const comm::Axes& axes, comm::Transport& transport,
                       State& state)
    : ranks_(axes.data()),
      sharding_(plan.sharding_),
      state_(state),
      local_sums_(sharding_, plan.local_sums_,
                  on_device(transport.allocate("zero::local_sums", sharding_.float_bytes(plan.local_sums_)))),
      plan_(plan),
      sums_(sharding_, plan.sums_,
            sharding_.moments() == Placement::replicated
                ? on_device(transport.allocate("zero::gradient_sums", sharding_.float_bytes(plan.sums_)))
                : state.storage().allocate("zero::gradient_sums", sharding_.weights_tier(),
                                           sharding_.float_bytes(plan.sums_))),
      gathered_sums_(sharding_, Placement::none, {}),
      tensors_(sharding_.layout().parameters().count()),
      groups_(sharding_.layout().trained_groups()),
      norms_("zero::block_squares", axes, sharding_.layout()) {
  for (GroupId group = 0; group < std::ssize(groups_); ++group) {
    if (!sharding_.offloads_weights()) groups_[group].sum = sums_.of(group);
    const Range owned = sharding_.owned(group);
    sharding_.layout().for_each_tensor(group, owned, [&](const Segment& segment) {
      if (!segment.in_group.empty()) groups_[group].tensors.push_back(shift(segment.in_group, -owned.begin));
    });
  }
}

const ShardedBuffer* OrderedSum::formed_in(const Round& round) const {
  if (round.number > 0 || sharding_.precision() != Precision::fp32) return nullptr;
  if (adds_locally()) return &local_sums_;
  return plan_.forms_in_sums_ ? &sums_ : nullptr;
}

void OrderedSum::begin(GroupId group, const Round& round, Memory gradient) {
  const Layout& layout = sharding_.layout();
  const ShardedBuffer* const sums = formed_in(round);
  const Piece& piece = groups_[group].gradient =
      sums != nullptr ? sums->of(group)
                      : Piece{gradient.data, layout.whole(group), sharding_.gradient_precision(group)};
  layout.bind(group, piece.all(), piece.precision, tensors_);
}

void OrderedSum::add_locally(GroupId group, const Round& round) const {
  if (ranks_.rank() >= round.active_ranks || formed_in(round) != nullptr) return;
  const Piece& gradient = groups_[group].gradient;
  state_.kernels().ordered_sum({.terms = only(gradient.row()),
                                .accumulate = round.number > 0,
                                .sum = local_sums_.of(group).floats(gradient.range)});
}

void OrderedSum::send(GroupId group, const Round& round, Memory message, Memory inbox, Memory sum) {
  Group& entry = groups_[group];
  if (plan_.sums_ == Placement::none) {
    entry.sum = {sum.data, sharding_.owned(group)};
    sums_.move_to(group, entry.sum);
  }
  state_.storage().wait(entry.moving);
  comm::ReduceScatter reduction{.term = entry.gradient.row(),
                                .contributors = round.active_ranks,
                                .parts = sharding_.layout().shards(group),
                                .sum = entry.sum.floats(entry.sum.range),
                                .accumulate = round.number > 0,
                                .order = plan_.order_,
                                .inbox = inbox,
                                .tensors = entry.tensors,
                                .block_squares = round.last ? norms_.squares_of(group) : Vector<float>{}};
  if (adds_locally()) {
    add_locally(group, round);
    reduction.term = local_sums_.of(group).row();
    if (round.number > 0) reduction.contributors = ranks_.size();
    reduction.accumulate = false;
  } else if (!message.empty()) {
    const Tensor rounded = Piece{message.data, entry.gradient.range, sharding_.precision()}.row();
    if (ranks_.rank() < round.active_ranks) state_.kernels().convert(reduction.term, rounded);
    reduction.term = rounded;
  }
  const bool already_added = adds_locally() || formed_in(round) != nullptr;
  if (round.last || !already_added) entry.reducing = state_.collectives().start(reduction);
}

void OrderedSum::finish(GroupId group) {
  Group& entry = groups_[group];
  state_.collectives().wait(entry.reducing, "gradients");
  if (sharding_.offloads_weights())
    entry.moving = state_.storage().start(on_device(entry.sum.all()), sums_.all(group));
}

void OrderedSum::fetch_sum(GroupId group, const Round& round, Memory fetched_sum) {
  Group& entry = groups_[group];
  entry.sum = {whole_pages(fetched_sum).data, sharding_.owned(group)};
  if (round.number > 0) entry.moving = state_.storage().start(sums_.all(group), on_device(entry.sum.all()));
}

void OrderedSum::join(GroupId group, comm::Collectives& ends, Memory message, Memory scratch) {
  if (sums_.range(group).empty()) return;
  Storage& storage = state_.storage();
  const Piece both{whole_pages(message).data, sums_.range(group)};
  // An offloaded sum needs no other place than the message.
  const bool is_offloaded = sharding_.offloads_weights();
  const Piece& sum = is_offloaded ? both : groups_[group].sum;
  is_offloaded ? storage.wait(storage.start(sums_.all(group), on_device(both.all())))
               : ops::copy(sum.all(), both.all());
  ends.wait(ends.start(comm::Allreduce{both.row(), scratch}), "the gradient of the tied weights");
  sharding_.layout().for_each_tensor(group, both.range, [&](const Segment& segment) {
    if (segment.in_group.empty()) return;
    state_.kernels().ordered_sum({.terms = only(both.row(segment.in_group)),
                                  .sum = sum.floats(segment.in_group),
                                  .block_squares = norms_.squares_of(segment)});
  });
  if (is_offloaded) storage.wait(storage.start(on_device(sum.all()), sums_.all(group)));
}

void OrderedSum::apply(const optim::Update& update, Memory workspace) {
  state_.measure(update, sums_);
  const Layout& layout = sharding_.layout();
  if (sharding_.moments() != Placement::replicated) return state_.apply(update, state_.trained(), sums_);
  comm::Collectives& collectives = state_.collectives();
  for (GroupId group = 0; group < layout.trained_groups(); ++group) {
    const Piece sum{workspace.data, layout.whole(group)};
    collectives.wait(start_gather(collectives, layout, group, sums_.of(group), sum), "gradient sums");
    gathered_sums_.move_to(group, sum);
    state_.apply(update, {group, group + 1}, gathered_sums_);
  }
}

}  // namespace lockstep::zero
