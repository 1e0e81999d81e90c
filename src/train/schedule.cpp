#include "train/schedule.hpp"

#include <deque>
#include <utility>

namespace lockstep::train {
namespace {

using namespace action;

struct Visit {
  Index unit;
  bool backward;
};

// Weights are fetched zero.prefetch_depth visits ahead of their use, and a gradient may travel during the
// zero.reduce_depth visits after its own.
class Builder {
 public:
  Builder(const model::Model& model, const zero::Sharding& sharding, bool keep_saved)
      : model_(model),
        sharding_(sharding),
        keep_saved_(keep_saved),
        units_(model.units.size()),
        groups_(model.parameters.group_count()) {}

  Schedule build(const std::vector<Visit>& visits) && {
    for (const Visit& visit : visits) {
      if (!visit.backward) continue;
      units_[visit.unit].goes_backward = true;
      for (const GroupId group : model_.units[visit.unit]->groups()) ++groups_[group].writers_left;
    }
    Index fetched = 0;
    for (Index i = 0; i < std::ssize(visits); ++i) {
      const Visit& visit = visits[i];
      while (fetched < std::ssize(visits) && fetched <= i + sharding_.settings().prefetch_depth)
        prefetch(visits[fetched++]);
      for (const GroupId group : weights_read(visit)) emit(Acquire{group});
      visit.backward ? backward(visit.unit) : forward(visit.unit);
      release(visit);
      if (visit.backward) send_gradients(visit.unit);
    }
    finish_gradients(0);
    if (visits.back().backward) schedule_.update = memory().open(sharding_.update_loan());
    memory().place();
    return std::move(schedule_);
  }

 private:
  struct UnitState {
    bool goes_backward = false;
    Slot input, saved;
  };
  struct GroupState {
    int readers = 0;       // visits that its weights were fetched for
    int writers_left = 0;  // visits that have yet to add to its gradient
    bool gradient_begun = false;
    Slot weights, gradient, inbox;
  };

  MemoryPlan& memory() { return schedule_.memory; }
  void emit(const Action& action) { schedule_.actions.push_back(action); }

  std::vector<GroupId> weights_read(const Visit& visit) const {
    const model::Unit& unit = *model_.units[visit.unit];
    return !visit.backward || unit.backward_reads_weights() ? unit.groups() : std::vector<GroupId>{};
  }

  void prefetch(const Visit& visit) {
    for (const GroupId group : weights_read(visit)) {
      if (groups_[group].readers++ > 0) continue;
      groups_[group].weights = memory().open(sharding_.loans(group).gathered);
      emit(Prefetch{group, groups_[group].weights});
    }
  }

  void release(const Visit& visit) {
    for (const GroupId group : weights_read(visit)) {
      if (--groups_[group].readers > 0) continue;
      emit(Release{group});
      memory().close(groups_[group].weights);
    }
  }

  // Opens the unit's saved memory, and leaves it open.
  void run_forward(Index index, Slot output) {
    const model::Unit& unit = *model_.units[index];
    units_[index].saved = memory().open(unit.footprint().saved);
    const Slot scratch = memory().open(unit.footprint().forward_scratch);
    emit(Forward{&unit, units_[index].input, output, units_[index].saved, scratch});
    memory().close(scratch);
  }

  void forward(Index index) {
    const Slot output = memory().open(model_.units[index]->footprint().output);
    if (index + 1 < std::ssize(units_)) units_[index + 1].input = output;
    run_forward(index, output);
    if (!keep_saved_) memory().close(units_[index].saved);
    if (!units_[index].goes_backward) memory().close(units_[index].input);
  }

  void backward(Index index) {
    const model::Unit& unit = *model_.units[index];
    if (!keep_saved_ && unit.footprint().saved > 0) run_forward(index, {});
    for (const GroupId group : unit.groups()) {
      if (std::exchange(groups_[group].gradient_begun, true)) continue;
      groups_[group].gradient = memory().open(sharding_.loans(group).gradient);
      emit(BeginGradient{group, groups_[group].gradient});
    }
    const Slot d_input = memory().open(index > 0 ? model_.units[index - 1]->footprint().output : 0);
    const Slot scratch = memory().open(unit.footprint().backward_scratch);
    emit(Backward{&unit, units_[index].input, d_output_, d_input, units_[index].saved, scratch});
    for (const Slot slot : {scratch, units_[index].saved, units_[index].input, d_output_})
      memory().close(slot);
    d_output_ = d_input;
  }

  void send_gradients(Index index) {
    travelling_.emplace_back();
    for (const GroupId group : model_.units[index]->groups()) {
      GroupState& state = groups_[group];
      if (--state.writers_left > 0) continue;
      const zero::Loans loans = sharding_.loans(group);
      const Slot message = memory().open(loans.message);
      state.inbox = memory().open(loans.inbox);
      emit(SendGradient{group, message, state.inbox, memory().open(loans.sum)});
      // What travels is the rounded copy, if there is one.
      if (loans.message > 0) memory().close(std::exchange(state.gradient, message));
      travelling_.back().push_back(group);
    }
    finish_gradients(sharding_.settings().reduce_depth);
  }

  void finish_gradients(Index visits_left_travelling) {
    for (; std::ssize(travelling_) > visits_left_travelling; travelling_.pop_front()) {
      for (const GroupId group : travelling_.front()) {
        emit(FinishGradient{group});
        memory().close(groups_[group].gradient);
        memory().close(groups_[group].inbox);
      }
    }
  }

  const model::Model& model_;
  const zero::Sharding& sharding_;
  bool keep_saved_;
  std::vector<UnitState> units_;
  std::vector<GroupState> groups_;
  Slot d_output_;
  std::deque<std::vector<GroupId>> travelling_;  // by visit
  Schedule schedule_;
};

std::vector<Visit> forward_through(Index units) {
  std::vector<Visit> visits;
  visits.reserve(units);
  for (Index unit = 0; unit < units; ++unit) visits.push_back({unit, false});
  return visits;
}

}  // namespace

Schedule schedule_training(const model::Model& model, const zero::Sharding& sharding, Recompute recompute) {
  const Index last = std::ssize(model.units) - 1;
  std::vector<Visit> visits = forward_through(last);
  for (Index unit = last; unit >= 0; --unit) visits.push_back({unit, true});
  return Builder(model, sharding, recompute == Recompute::none).build(visits);
}

Schedule schedule_evaluation(const model::Model& model, const zero::Sharding& sharding) {
  return Builder(model, sharding, /*keep_saved=*/false).build(forward_through(std::ssize(model.units)));
}

}  // namespace lockstep::train
