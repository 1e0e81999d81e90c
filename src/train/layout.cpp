#include "train/layout.hpp"

#include <functional>

#include "core/quantity.hpp"
#include "plan/fit.hpp"

namespace lockstep::train {
namespace {

Job with_shard_ranks(const comm::Communicator& ranks, const plan::Machine& machine, Job job) {
  job.zero.shard_ranks = plan::choose_shard_ranks(ranks, machine, job);
  return job;
}

// A base has model.from's own values, whatever the precision. Random ones were rounded as they were drawn.
void note_rounded_base(const store::Base& base, const Job& job, const Log& log) {
  const Precision stored = base.reader().tensors().front().precision;
  if (job.starts_from_weights() || stored == Precision::fp32 || stored == job.train.precision) return;
  log.line("note     the frozen tensors were rounded to {} when the run began, and keep those values in {}",
           name_of(stored), name_of(job.train.precision));
}

}  // namespace

Layout::Layout(const comm::Communicator& ranks, const plan::Machine& machine, const Request& request,
               const Job& phase, const Log& log)
    : job(with_shard_ranks(ranks, machine, phase)),
      plan(job, plan::choose_topology(ranks, machine.target(), job, log), ranks.rank(), machine.target()),
      offload_lines(plan::check_offload(ranks, machine, job, plan)),
      spare_bytes(
          plan::check_memory(ranks, machine, job, plan, std::bind_front(request.what_would_fit, phase))) {}

void settle_rank_state(store::CheckpointHeader& position, const Job& job, int ranks, const Log& log) {
  const std::string_view state = zero::reducer_for(job.optimizer).rank_state;
  if (position.error_ranks == 0 || (!state.empty() && position.error_ranks == ranks)) return;
  if (!state.empty()) {
    log.line("note     {} were saved by {}, and start from zero on {}", state,
             counted(position.error_ranks, "rank"), ranks);
  }
  position.error_ranks = 0;
}

std::optional<store::Base> open_base(const comm::Communicator& ranks, const plan::Plan& plan,
                                     const std::optional<store::Resumed>& resumed) {
  if (!resumed || plan.base_bytes() == 0) return std::nullopt;
  return store::Base(ranks, resumed->path, resumed->header.base);
}

std::optional<store::Base> load_weights(const comm::Communicator& ranks, const Request& request,
                                        const Layout& layout, engine::Engine& engine,
                                        const std::optional<store::Resumed>& resumed, const Log& log) {
  std::optional<store::Base> base = open_base(ranks, layout.plan, resumed);
  if (base) {
    note_rounded_base(*base, layout.job, log);
    base->load(engine.state().base_state());
    engine.state().load_quantised(
        [&](const model::Parameter& parameter, Range elements, Precision precision, std::byte* to) {
          base->read("weights/" + parameter.name, parameter.held, elements, precision, to);
        });
  }
  if (resumed) {
    engine.state().share_owned_parts();
  } else {
    engine.state().initialise(plan::random_key(layout.job, "weights"), request.first_weights);
  }
  return base;
}

}  // namespace lockstep::train
