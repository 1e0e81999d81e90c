#include "engine/pass_checksums.hpp"

#include <algorithm>

#include "ops/checksum.hpp"

namespace lockstep::engine {

PassChecksums::PassChecksums(const plan::Plan& plan)
    : plan_(plan),
      on_host_(2 * plan.model.units.size()),
      sums_("engine::pass_checksums", count() * Index{sizeof(std::uint64_t)}) {}

void PassChecksums::clear() {
  std::ranges::fill(on_host_, 0);
  ops::copy_to_device(on_host_.data(), vector_of<std::uint64_t>(sums_.memory()));
}

void PassChecksums::add(ConstTensor values, RandomKey key) const {
  ops::add_checksum(values, key, vector_of<std::uint64_t>(sums_.memory()).data + pass_);
}

void PassChecksums::add_pass(const plan::action::Compute& action, const model::Pass& pass, Memory result,
                             bool has_batch) {
  const auto& units = plan_.model.units;
  const Index unit =
      std::ranges::find_if(units, [&](const auto& each) { return each.get() == action.unit; }) -
      units.begin();
  pass_ = action.backward ? count() - 1 - unit : unit;
  if (!has_batch) return;
  const RandomKey key;
  if (!action.backward) return add(action.unit->output_in(pass, result), key.at("output"));
  if (unit > plan_.stage.lowest_trained) add(units[unit - 1]->output_in(pass, result), key.at("d_input"));
  if (unit + 1 == std::ssize(units) && plan_.tensor.rank == 0)
    add(row_of(pass.batch.metric(0).slice({0, pass.batch.terms()})), key.at("losses"));
}

// An expert has a term for each rank of its group that has a micro-batch.
void PassChecksums::add_gradient(model::GroupId group, std::span<const Tensor> gradients, int replica,
                                 const zero::Round& round) {
  const int terms = plan_.sharding.expert_ranks(group);
  for (int term = 0; term < terms && replica - replica % terms + term < round.active_ranks; ++term) {
    for (const model::ParameterId id : plan_.sharding.layout().members(group)) {
      const Index place = term * plan_.model.parameters.count() + id;
      add(gradients[place], RandomKey().at(place));
    }
  }
}

std::span<const std::uint64_t> PassChecksums::read() {
  ops::copy_to_host(vector_of<std::uint64_t>(sums_.memory()), on_host_.data());
  return on_host_;
}

}  // namespace lockstep::engine
