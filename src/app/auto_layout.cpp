#include "app/auto_layout.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "comm/transport.hpp"
#include "core/error.hpp"
#include "data/images/images.hpp"
#include "forecast/report.hpp"
#include "interchange/origin.hpp"
#include "plan/fit.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kAwaitedLayout = "the choice of a layout";

// Rates decide only the speed, so a bad file must not end a chain of jobs.
std::optional<forecast::Measured> checked_rates(ops::Target target, const Log& log) {
  const std::filesystem::path file = forecast::default_rates_file(target);
  if (std::error_code unreadable; !std::filesystem::exists(file, unreadable)) return std::nullopt;
  try {
    return forecast::read_rates(file, target);
  } catch (const InputError& error) {
    log.warning("the layout is chosen by assumed rates: {}", error.what());
    return std::nullopt;
  }
}

// Collective. A node without the room for it in /dev/shm makes each rank keep its own copy of what it reads.
bool loses_shared_memory(const comm::Communicator& ranks, ops::Target target, const Job& job) {
  if (!plan::may_share_memory(job, target) || !comm::topology_of(ranks).shares_memory()) return false;
  for (Index phase = 0; phase <= plan::phase_of_step(job, job.train.steps); ++phase) {
    if (!plan::choose_topology(ranks, target, plan::in_phase(job, phase), Log(false)).shares_memory())
      return true;
  }
  return false;
}

}  // namespace

Index image_bytes_of(const Job& job) {
  if (job.model.family->data != model::DataKind::images) return 0;
  return data::Images::bytes_for({job.data.path.text, data::ImageSplit::train}) +
         data::Images::bytes_for({job.data.path.text, data::ImageSplit::test});
}

Index beside_images(Index bytes_per_rank, Index image_bytes, const forecast::Cluster& cluster) {
  return std::max<Index>(bytes_per_rank - (cluster.on_cpus() ? image_bytes / cluster.ranks_per_node : 0), 0);
}

std::optional<store::CheckpointHeader> header_for_layout(const comm::Communicator& ranks,
                                                         const input::Parameters& parameters) {
  if (parameters.automatic_keys().empty()) return std::nullopt;
  std::optional<store::Resumed> newest = interchange::newest_checkpoint(ranks, parameters.job().run);
  if (!newest) return std::nullopt;
  return std::move(newest->header);
}

forecast::AutoLayout settle_layout(input::Parameters& parameters, const forecast::Cluster& cluster,
                                   forecast::Rates rates, std::optional<Index> bytes_per_rank,
                                   const std::optional<store::CheckpointHeader>& resumed,
                                   bool has_shared_memory) {
  forecast::AutoRequest request{parameters.plainest_job(), parameters.automatic_keys(), cluster,
                                bytes_per_rank};
  if (request.keys.empty()) return {};
  request.job.run.shared_memory &= has_shared_memory;
  if (resumed) {
    const input::Parameters saved(resumed->input, "the checkpoint's input", {});
    request.resumed = {saved.job().parallel, resumed->step, resumed->error_ranks};
  }
  forecast::assume_the_rest(rates, request.job.train.precision, cluster);
  forecast::AutoLayout layout = forecast::choose_layout(request, rates);
  for (const forecast::Choice& choice : layout.choices) parameters.settle_choice(choice.key, choice.value);
  return layout;
}

// The root alone chooses, since nodes may see other files and have other memory.
void settle_layout(const Invocation& invocation, const plan::Machine& machine, input::Parameters& parameters,
                   std::optional<store::CheckpointHeader> resumed) {
  const std::vector<std::string_view> keys = parameters.automatic_keys();
  if (keys.empty()) return;
  const comm::Communicator& ranks = invocation.ranks;
  if (!resumed) resumed = header_for_layout(ranks, parameters);
  const forecast::Cluster cluster{ranks.size(), machine.node().size(), ops::thread_count(),
                                  invocation.target};
  std::optional<Index> bytes_per_rank = plan::memory_per_rank(ranks, machine);
  forecast::Rates rates;
  ranks.on_root(kAwaitedLayout, [&] {
    const Job& job = parameters.job();
    if (bytes_per_rank) bytes_per_rank = beside_images(*bytes_per_rank, image_bytes_of(job), cluster);
    if (const auto checked = checked_rates(cluster.target, invocation.log))
      forecast::take_measured(rates, *checked, job.train.precision, cluster, forecast::Rate::Source::check);
  });

  forecast::AutoLayout layout;
  for (const bool has_shared_memory : {true, false}) {
    ranks.on_root(kAwaitedLayout, [&] {
      layout = settle_layout(parameters, cluster, rates, bytes_per_rank, resumed, has_shared_memory);
      if (!layout.misfit.empty()) throw SettingError(std::string(keys.front()), layout.misfit);
    });
    for (const std::string_view key : keys) {
      const auto choice = std::ranges::find(layout.choices, key, &forecast::Choice::key);
      parameters.settle_choice(key, ranks.broadcast(ranks.is_root() ? choice->value : "", 0, kAwaitedLayout));
    }
    if (!has_shared_memory || !loses_shared_memory(ranks, cluster.target, parameters.job())) break;
  }
  forecast::print_choice(invocation.log, layout, bytes_per_rank, rates);
}

}  // namespace lockstep::app
