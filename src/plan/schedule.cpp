#include "plan/schedule.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "plan/plan.hpp"

namespace lockstep::plan {
namespace {

using namespace action;

struct Visit {
  Index unit;
  bool backward;
};

// Weights are fetched zero.prefetch_depth visits ahead of their use, and a gradient may travel during the
// zero.reduce_depth visits after its own. An offloaded sum is fetched with the weights of the visit that
// completes its term, and has one more visit to be stored.
class Builder {
 public:
  Builder(const Plan& plan, bool trains, bool keep_saved)
      : model_(plan.model),
        stage_(plan.stage),
        sharding_(plan.sharding),
        reducer_(*plan.reducer),
        muon_(plan.muon),
        trains_(trains),
        keep_saved_(keep_saved),
        units_(model_.units.size()),
        groups_(sharding_.layout().group_count()) {}

  Schedule build() && {
    const auto [begin, end] = stage_.units;
    std::vector<Visit> visits;
    for (Index unit = begin; unit < (trains_ && stage_.is_last() ? end - 1 : end); ++unit)
      visits.push_back({unit, false});
    const Index turn = std::ssize(visits);
    for (Index unit = end - 1; trains_ && unit >= std::max(begin, stage_.lowest_trained); --unit) {
      visits.push_back({unit, true});
      units_[unit].goes_backward = true;
      for (const GroupId group : gradients_written(unit))
        groups_[group].writers_ahead = ++groups_[group].writers_left;
    }
    if (visits.back().backward) schedule_.lag = stage_.count - 1 - stage_.number;
    Index fetched = 0;
    for (Index i = 0; i < std::ssize(visits); ++i) {
      const Visit& visit = visits[i];
      if (i == turn) list_ = &schedule_.backward;
      // With a lag, either half may run without the other.
      const Index horizon = schedule_.lag > 0 && i < turn ? turn : std::ssize(visits);
      while (fetched < horizon && fetched <= i + sharding_.settings().prefetch_depth)
        prefetch(visits[fetched++]);
      if (i == 0 && !stage_.is_first()) receive_input();
      if (i == turn && !stage_.is_last()) receive_d_output();
      for (const GroupId group : weights_read(visit)) emit(Acquire{group});
      visit.backward ? backward(visit.unit) : forward(visit.unit);
      release(visit);
      if (visit.backward) send_gradients(visit.unit);
    }
    finish_gradients(0);
    release_sums(storing_);
    close_step();
    memory().place();
    return std::move(schedule_);
  }

 private:
  struct UnitState {
    bool goes_backward = false;
    Slot input, saved;
  };
  struct GroupState {
    int readers = 0;        // visits that its weights were fetched for
    int writers_left = 0;   // visits that have yet to add to its gradient
    int writers_ahead = 0;  // those that have not been prefetched for
    bool gradient_begun = false;
    Slot weights, gradient, fetched_sum;
  };

  MemoryPlan& memory() { return schedule_.memory; }
  void emit(const Action& action) { list_->push_back(action); }
  Index input_bytes(Index unit) const { return unit > 0 ? model_.units[unit - 1]->footprint().output : 0; }

  Index d_input_bytes(Index unit) const { return unit > 0 ? input_bytes(unit) + stage_.tied_bytes : 0; }

  // From a round's forward pass to a unit's backward pass, if it has one. With a lag, several rounds are
  // between the two at once.
  Slot open_carried(Index unit, Index bytes) {
    if (schedule_.lag == 0 || !units_[unit].goes_backward) return memory().open(bytes);
    return memory().open_ring(bytes, std::min(schedule_.lag + 1, sharding_.place().rounds));
  }

  // The neighbour may take what is in it as late as the next tick.
  Slot open_outbox(comm::Direction direction, Index bytes) {
    emit(AwaitSent{direction});
    return memory().open_ring(bytes, 1);
  }

  void receive_input() {
    const Index first = stage_.units.begin;
    units_[first].input = open_carried(first, input_bytes(first));
    emit(Receive{comm::Direction::forward, units_[first].input});
  }

  void receive_d_output() {
    d_output_ = memory().open(d_input_bytes(stage_.units.end));
    emit(Receive{comm::Direction::backward, d_output_});
  }

  std::vector<GroupId> gradients_written(Index unit) const {
    std::vector<GroupId> groups = model_.units[unit]->groups();
    std::erase_if(groups, [&](GroupId group) { return !model_.parameters.trains(group); });
    return groups;
  }

  std::vector<GroupId> weights_read(const Visit& visit) const {
    const model::Unit& unit = *model_.units[visit.unit];
    if (visit.backward && !unit.backward_reads_weights()) return {};
    std::vector<GroupId> groups = gradients_written(visit.unit);
    for (const GroupId group : unit.groups()) {
      const Range frozen = sharding_.layout().frozen_parts(group);
      for (GroupId part = frozen.begin; part < frozen.end; ++part) groups.push_back(part);
    }
    return groups;
  }

  void prefetch(const Visit& visit) {
    for (const GroupId group : weights_read(visit)) {
      if (groups_[group].readers++ > 0) continue;
      groups_[group].weights = memory().open(sharding_.gathered_bytes(group));
      emit(Prefetch{group, groups_[group].weights});
    }
    if (!visit.backward || !sharding_.offloads_weights()) return;
    for (const GroupId group : gradients_written(visit.unit)) {
      if (--groups_[group].writers_ahead > 0) continue;
      groups_[group].fetched_sum = memory().open(reducer_.workspace(group).fetched_sum);
      emit(FetchSum{group, groups_[group].fetched_sum});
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
    const model::Footprint footprint = unit.footprint();
    units_[index].saved = keep_saved_ ? open_carried(index, footprint.saved) : memory().open(footprint.saved);
    const Slot scratch = memory().open(footprint.forward_scratch);
    emit(Compute{&unit, /*backward=*/false, units_[index].input, output, units_[index].saved, scratch});
    memory().close(scratch);
  }

  void forward(Index index) {
    const bool leaves = index + 1 == stage_.units.end && !stage_.is_last();
    const Index bytes = input_bytes(index + 1);
    const Slot output =
        leaves ? open_outbox(comm::Direction::forward, bytes) : open_carried(index + 1, bytes);
    if (index + 1 < stage_.units.end) units_[index + 1].input = output;
    run_forward(index, output);
    if (leaves) emit(Send{comm::Direction::forward, output});
    if (!keep_saved_ || !units_[index].goes_backward) memory().close(units_[index].saved);
    if (!units_[index].goes_backward) memory().close(units_[index].input);
  }

  void backward(Index index) {
    const model::Unit& unit = *model_.units[index];
    if (!keep_saved_ && unit.footprint().saved > 0) run_forward(index, {});
    bool adds_to_tied = false;
    for (const GroupId group : gradients_written(index)) {
      if (std::exchange(groups_[group].gradient_begun, true)) {
        adds_to_tied = true;
        continue;
      }
      groups_[group].gradient = memory().open(reducer_.workspace(group).gradient);
      emit(BeginGradient{group, groups_[group].gradient});
    }
    const bool leaves = index == stage_.units.begin && index > stage_.lowest_trained;
    const Slot d_input = leaves ? open_outbox(comm::Direction::backward, d_input_bytes(index))
                                : memory().open(d_input_bytes(index));
    const Slot scratch = memory().open(unit.footprint().backward_scratch);
    emit(Compute{&unit,
                 /*backward=*/true,
                 units_[index].input,
                 {},
                 units_[index].saved,
                 scratch,
                 d_output_,
                 d_input,
                 adds_to_tied,
                 stage_.tied_bytes});
    if (leaves) emit(Send{comm::Direction::backward, d_input});
    for (const Slot slot : {scratch, units_[index].saved, units_[index].input, d_output_})
      memory().close(slot);
    d_output_ = d_input;
  }

  void send_gradients(Index index) {
    in_flight_.emplace_back();
    for (const GroupId group : gradients_written(index)) {
      GroupState& state = groups_[group];
      if (--state.writers_left > 0) continue;
      const zero::GradientWorkspace bytes = reducer_.workspace(group);
      const Slot message = memory().open(bytes.message);
      emit(SendGradient{group, message, memory().open(bytes.sum)});
      // What travels is the rounded terms, if any do.
      if (bytes.message > 0) memory().close(std::exchange(state.gradient, message));
      in_flight_.back().push_back(group);
    }
    finish_gradients(sharding_.settings().reduce_depth);
  }

  void finish_gradients(Index visits_in_flight) {
    const std::vector<GroupId> stored = std::exchange(storing_, {});
    for (; std::ssize(in_flight_) > visits_in_flight; in_flight_.pop_front()) {
      for (const GroupId group : in_flight_.front()) {
        emit(FinishGradient{group});
        memory().close(groups_[group].gradient);
        if (sharding_.offloads_weights()) storing_.push_back(group);
      }
    }
    release_sums(stored);
  }

  void release_sums(const std::vector<GroupId>& groups) {
    for (const GroupId group : groups) {
      emit(ReleaseSum{group});
      memory().close(groups_[group].fetched_sum);
    }
  }

  void close_step() {
    list_ = &schedule_.closing;
    if (!stage_.is_last()) emit(AwaitSent{comm::Direction::forward});
    if (trains_ && stage_.units.begin > stage_.lowest_trained) emit(AwaitSent{comm::Direction::backward});
    memory().close_rings();
    if (!trains_) return;
    for (const GroupId group : stage_.tied) {
      const Slot message = memory().open(reducer_.workspace(group).join);
      emit(JoinTied{group, message});
      memory().close(message);
    }
    schedule_.update = memory().open(std::max(reducer_.memory().update, muon_.workspace_bytes()));
  }

  const model::Model& model_;
  const Stage& stage_;
  const zero::Sharding& sharding_;
  const zero::ReducerPlan& reducer_;
  const zero::MuonPlan& muon_;
  bool trains_, keep_saved_;
  std::vector<UnitState> units_;
  std::vector<GroupState> groups_;
  Slot d_output_;
  std::deque<std::vector<GroupId>> in_flight_;  // by visit
  std::vector<GroupId> storing_;
  Schedule schedule_;
  std::vector<Action>* list_ = &schedule_.forward;
};

}  // namespace

Memory action::Compute::pass_tied_rows_on(const model::Pass& pass) const {
  const auto end_of = [&](Memory gradient) {
    return gradient.slice({gradient.size - tied_bytes, gradient.size});
  };
  if (pass.d_input.empty()) return end_of(pass.d_output);
  if (!pass.d_output.empty())
    pass.kernels.convert(row_of(vector_of<float>(end_of(pass.d_output))),
                         row_of(vector_of<float>(end_of(pass.d_input))));
  return end_of(pass.d_input);
}

Schedule schedule_training(const Plan& plan, Recompute recompute) {
  return Builder(plan, /*trains=*/true, recompute == Recompute::none).build();
}

Schedule schedule_evaluation(const Plan& plan) {
  return Builder(plan, /*trains=*/false, /*keep_saved=*/false).build();
}

}  // namespace lockstep::plan
