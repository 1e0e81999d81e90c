#include "forecast/auto_layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "input/automatic.hpp"
#include "optim/optimizer.hpp"
#include "plan/shard_ranks.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::forecast {
namespace {

constexpr Index kAmpleBytes = std::numeric_limits<Index>::max();

Index with_room(Index bytes) { return static_cast<Index>(static_cast<double>(bytes) / plan::kWithRoom); }

class Chooser {
 public:
  Chooser(const AutoRequest& request, const Rates& rates);

  AutoLayout choose() const;

 private:
  bool varies(std::string_view key) const { return std::ranges::count(request_.keys, key) > 0; }
  // Those of the keys that are auto, with whose values `layout` lacks the bits that the run is to have.
  std::vector<Choice> rounding_choices(const Job& layout) const;
  std::optional<Fitting::Layout> fastest(Index bytes_per_rank, bool keeps_bits) const;
  std::optional<Fitting::Layout> best(Index bytes_per_rank) const;
  AutoLayout result(const Fitting::Layout& found) const;
  std::optional<std::string> note_on_faster(double seconds) const;
  void check_rank_state() const;
  [[noreturn]] void refuse_ranks() const;
  std::string describe_misfit() const;

  const AutoRequest& request_;
  const Rates& rates_;
  Parallel kept_;              // whose bits the run is to have
  std::vector<Index> phases_;  // that are ahead, the one with the most tokens first
  Job job_;                    // in that phase, and with what its bits need
  Keys held_ = {"train.micro_batch", "zero.offload", "zero.offload_weights"};
};

Chooser::Chooser(const AutoRequest& request, const Rates& rates)
    : request_(request),
      rates_(rates),
      kept_(request.resumed ? request.resumed->parallel : request.job.parallel) {
  const Job& whole = request.job;
  const Index step = request.resumed ? request.resumed->step : 0;
  phases_ = {plan::phase_of_step(whole, step + 1)};
  while (phases_.back() < plan::phase_of_step(whole, whole.train.steps))
    phases_.push_back(phases_.back() + 1);
  std::ranges::stable_sort(phases_, std::greater(), [&](Index phase) {
    const Range steps = plan::steps_of_phase(whole, phase);
    const TrainingPhase& own = whole.phases[phase];
    return 1.0 * (steps.end - std::max(steps.begin, step)) * own.global_batch * own.sequence;
  });
  job_ = plan::in_phase(whole, phases_.front());

  for (const Choice& choice : layout_of(job_)) {
    if (!varies(choice.key)) held_.emplace(choice.key);
  }
  for (const Choice& choice : rounding_choices(job_)) {
    if (choice.key == "parallel.pipeline") {
      job_.parallel.pipeline = kept_.pipeline;
    } else {
      // No other size has its bits, and the search might not try this one.
      job_.parallel.tensor = kept_.tensor;
      held_.emplace(choice.key);
    }
  }
}

std::vector<Choice> Chooser::rounding_choices(const Job& layout) const {
  std::vector<Choice> choices = layout_of(layout);
  std::erase_if(choices, [&](const Choice& choice) {
    return !varies(choice.key) ||
           !input::changes_rounding(choice.key, layout, kept_, request_.cluster.target);
  });
  return choices;
}

// With the run's bits, or with other ones. Then any number of such nodes must be able to keep the tensor
// size.
std::optional<Fitting::Layout> Chooser::fastest(Index bytes_per_rank, bool keeps_bits) const {
  const auto admits = [&](const Job& layout) {
    if (rounding_choices(layout).empty() != keeps_bits) return false;
    return keeps_bits || !varies("parallel.tensor") ||
           request_.cluster.ranks_per_node % layout.parallel.tensor == 0;
  };
  const Fitting fitting = find_layouts(job_, request_.cluster, rates_,
                                       {.bytes_per_rank = bytes_per_rank,
                                        .held = held_,
                                        .layouts = 1,
                                        .admits = admits,
                                        .other_phases = {phases_.begin() + 1, phases_.end()},
                                        .insists = true});
  if (fitting.layouts.empty()) return std::nullopt;
  return fitting.layouts.front();
}

std::optional<Fitting::Layout> Chooser::best(Index bytes_per_rank) const {
  for (const bool keeps_bits : {true, false}) {
    if (!keeps_bits && request_.resumed) break;
    for (const Index bytes : {with_room(bytes_per_rank), bytes_per_rank}) {
      if (std::optional<Fitting::Layout> layout = fastest(bytes, keeps_bits)) return layout;
    }
  }
  return std::nullopt;
}

// Only the user can trade the plainest layout's bits for speed, and does so best before the first step.
std::optional<std::string> Chooser::note_on_faster(double seconds) const {
  constexpr double kWorthTelling = 1.1;
  const auto other = fastest(with_room(request_.bytes_per_rank.value_or(kAmpleBytes)), /*keeps_bits=*/false);
  if (!other || seconds < kWorthTelling * other->seconds) return std::nullopt;
  std::string given;
  for (const Choice& choice : rounding_choices(other->job))
    given += fmt::format("{}{} = {}", given.empty() ? "" : " and ", choice.key, choice.value);
  return fmt::format("{} would be {:.1f} times as fast, with other bits; auto leaves that to you", given,
                     seconds / other->seconds);
}

AutoLayout Chooser::result(const Fitting::Layout& found) const {
  const Job& layout = found.job;
  AutoLayout chosen{layout_of(layout)};
  std::erase_if(chosen.choices, [&](const Choice& choice) { return !varies(choice.key); });
  for (const Choice& choice : rounding_choices(layout)) {
    chosen.notes.push_back(fmt::format("{} = {} has a rounding of its own, which later jobs will keep",
                                       choice.key, choice.value));
  }
  if (!request_.resumed && chosen.notes.empty()) {
    if (const auto note = note_on_faster(found.seconds)) chosen.notes.push_back(*note);
  }
  if (const std::string_view state = zero::reducer_for(job_.optimizer).rank_state; !state.empty()) {
    chosen.notes.push_back(fmt::format("{} belong to the ranks, so later jobs will need {} too", state,
                                       counted(request_.cluster.ranks, "rank")));
  }
  return chosen;
}

void Chooser::check_rank_state() const {
  const std::string_view state = zero::reducer_for(job_.optimizer).rank_state;
  const Index saved_by = request_.resumed ? request_.resumed->error_ranks : 0;
  if (state.empty() || saved_by == 0 || saved_by == request_.cluster.ranks) return;
  throw SettingError(std::string(request_.keys.front()),
                     fmt::format("cannot keep the bits, since {0} were saved by {1}; start {1}, or replace "
                                 "each auto by a value to go on with other bits",
                                 state, counted(saved_by, "rank")));
}

void Chooser::refuse_ranks() const {
  // A key that is given may be at fault, and then says so itself.
  for (const Index phase : phases_) {
    plan::for_phase(request_.job, phase,
                    [&](const Job& job) { make_forecast(job, request_.cluster, rates_); });
  }
  const std::vector<Choice> kept = changes_between(plan::in_phase(request_.job, phases_.front()), job_);
  const Choice blamed = kept.empty() ? Choice{request_.keys.front()} : kept.front();
  const std::string ranks = counted(request_.cluster.ranks, "rank");
  if (kept.empty())
    throw SettingError(std::string(blamed.key), fmt::format("finds no layout of {}; give a value", ranks));
  throw SettingError(
      std::string(blamed.key),
      fmt::format(
          "finds no layout of {} with the bits of the checkpoint, which has {} = {}; start a multiple "
          "of {} ranks, or give a value to go on with other bits",
          ranks, blamed.key, blamed.value,
          job_.parallel.tensor * job_.parallel.pipeline * job_.parallel.expert));
}

std::string Chooser::describe_misfit() const {
  const Index largest = std::ranges::max(phases_, {}, [&](Index phase) {
    const Job own = plan::in_phase(job_, phase);
    return own.train.micro_batch * own.model.sequence;
  });
  const Index bytes = request_.bytes_per_rank.value_or(kAmpleBytes);
  return fmt::format("finds no layout of {} that {}fits in {} a rank; {}{}",
                     counted(request_.cluster.ranks, "rank"), request_.resumed ? "keeps the bits and " : "",
                     format_bytes(bytes),
                     job_.phases.empty() ? "" : fmt::format("in phase {}, ", largest + 1),
                     what_would_fit(plan::in_phase(job_, largest), request_.cluster, bytes));
}

AutoLayout Chooser::choose() const {
  check_rank_state();
  if (request_.bytes_per_rank) {
    if (const std::optional<Fitting::Layout> layout = best(*request_.bytes_per_rank)) return result(*layout);
  }
  const std::optional<Fitting::Layout> layout = best(kAmpleBytes);
  if (!layout) refuse_ranks();
  AutoLayout chosen = result(*layout);
  if (request_.bytes_per_rank) chosen.misfit = describe_misfit();
  return chosen;
}

}  // namespace

AutoLayout choose_layout(const AutoRequest& request, const Rates& rates) {
  return Chooser(request, rates).choose();
}

}  // namespace lockstep::forecast
