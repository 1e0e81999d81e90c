#include "zero/gradients.hpp"

namespace lockstep::zero {

Gradients::Gradients(const comm::Axes& axes, comm::Transport& transport, comm::Collectives& collectives,
                     Storage& storage, const Sharding& sharding, const ops::Kernels& kernels)
    : ranks_(axes.data()),
      collectives_(collectives),
      storage_(storage),
      sharding_(sharding),
      kernels_(kernels),
      sums_(sharding, sharding.sums(), Precision::fp32,
            sharding.moments() == Placement::replicated
                ? on_device(transport.allocate("zero::gradient_sums", sharding.sum_bytes()))
                : storage.allocate("zero::gradient_sums", sharding.weights_tier(), sharding.sum_bytes())),
      local_sums_(sharding, sharding.local_sums(), Precision::fp32,
                  on_device(transport.allocate("zero::local_sums", sharding.local_sum_bytes()))),
      tensors_(sharding.layout().parameters().count()),
      groups_(sharding.layout().group_count()),
      norms_("zero::block_squares", axes, sharding.layout()) {
  for (GroupId group = 0; group < std::ssize(groups_); ++group) {
    Group& state = groups_[group];
    if (!sharding.offloads_weights()) state.sum = sums_.of(group);
    const Range owned = sharding.owned(group);
    sharding.layout().for_each_tensor(group, owned, [&](const Segment& segment) {
      const Range place = segment.in_group;
      if (!place.empty()) state.tensors.push_back({place.begin - owned.begin, place.end - owned.begin});
    });
  }
}

const ShardedBuffer* Gradients::formed_in(const Round& round) const {
  if (round.number > 0 || sharding_.precision() != Precision::fp32) return nullptr;
  if (local_ || sharding_.adds_locally()) return &local_sums_;
  return sharding_.forms_in_sums() ? &sums_ : nullptr;
}

void Gradients::fetch_sum(GroupId group, const Round& round, Memory buffer) {
  Group& state = groups_[group];
  state.sum = {whole_pages(buffer).data, sharding_.owned(group)};
  if (round.number > 0) state.moving = storage_.start(sums_.all(group), on_device(state.sum.all()));
}

void Gradients::begin(GroupId group, const Round& round, Memory gradient_buffer) {
  Piece& gradient = groups_[group].gradient;
  const Layout& layout = sharding_.layout();
  const ShardedBuffer* const sums = formed_in(round);
  gradient = sums != nullptr
                 ? sums->of(group)
                 : Piece{gradient_buffer.data, layout.whole(group), sharding_.gradient_precision(group)};
  layout.bind(group, gradient.all(), gradient.precision, tensors_);
}

void Gradients::add_locally(GroupId group, const Round& round) const {
  if (ranks_.rank() >= round.active_ranks || formed_in(round) != nullptr) return;
  const Piece& gradient = groups_[group].gradient;
  const Tensor none = gradient.row().slice_rows({});
  kernels_.ordered_sum({.terms = {gradient.row(), none, none},
                        .accumulate = round.number > 0,
                        .sum = local_sums_.of(group).floats(gradient.range)});
}

void Gradients::ready(GroupId group, const Round& round, Memory message_buffer, Memory inbox_buffer,
                      Memory sum_buffer) {
  if (round.number == 0) has_own_sum_ = ranks_.rank() < round.active_ranks;
  if (local_) return add_locally(group, round);
  Group& state = groups_[group];
  if (sharding_.sums() == Placement::none) {
    state.sum = {sum_buffer.data, sharding_.owned(group)};
    sums_.move_to(group, state.sum);
  }
  storage_.wait(state.moving);
  comm::ReduceScatter reduction{.term = state.gradient.row(),
                                .contributors = round.active_ranks,
                                .parts = sharding_.layout().shards(group),
                                .sum = state.sum.floats(state.sum.range),
                                .accumulate = round.number > 0,
                                .order = sharding_.order(),
                                .inbox = inbox_buffer,
                                .tensors = state.tensors,
                                .block_squares = round.last ? norms_.squares_of(group) : Vector<float>{}};
  if (sharding_.adds_locally()) {
    add_locally(group, round);
    reduction.term = local_sums_.of(group).row();
    if (round.number > 0) reduction.contributors = ranks_.size();
    reduction.accumulate = false;
  } else if (!message_buffer.empty()) {
    const Tensor message = Piece{message_buffer.data, state.gradient.range, sharding_.precision()}.row();
    if (ranks_.rank() < round.active_ranks) kernels_.convert(reduction.term, message);
    reduction.term = message;
  }
  const bool already_added = sharding_.adds_locally() || formed_in(round) != nullptr;
  if (round.last || !already_added) state.reducing = collectives_.start(reduction);
}

void Gradients::finish(GroupId group) {
  Group& state = groups_[group];
  collectives_.wait(state.reducing, "gradients");
  if (sharding_.offloads_weights())
    state.moving = storage_.start(on_device(state.sum.all()), sums_.all(group));
}

void Gradients::join(GroupId group, comm::Collectives& ends, Memory message_buffer, Memory scratch_buffer) {
  const Group& state = groups_[group];
  if (sums_.range(group).empty()) return;
  const Piece message{whole_pages(message_buffer).data, sums_.range(group)};
  const Tensor both = message.row();
  // An offloaded sum needs no other place than the message.
  const bool is_offloaded = sharding_.offloads_weights();
  const Piece& sum = is_offloaded ? message : state.sum;
  is_offloaded ? storage_.wait(storage_.start(sums_.all(group), on_device(message.all())))
               : ops::copy(sum.all(), message.all());
  ends.wait(ends.start(comm::Allreduce{both, scratch_buffer}), "the gradient of the tied weights");
  Range blocks;
  for (const Range tensor : state.tensors) {
    blocks = {blocks.end, blocks.end + ceil_div(tensor.size(), ops::kBlock)};
    const Tensor term = both.slice_cols(tensor);
    const Tensor none = term.slice_rows({});
    kernels_.ordered_sum({.terms = {term, none, none},
                          .accumulate = false,
                          .sum = sum.floats(sum.range).slice(tensor),
                          .block_squares = norms_.squares_of(group).slice(blocks)});
  }
  if (is_offloaded) storage_.wait(storage_.start(on_device(sum.all()), sums_.all(group)));
}

}  // namespace lockstep::zero
