#include "forecast/bounds.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "forecast/forecast.hpp"
#include "plan/fit.hpp"

namespace lockstep::forecast {

Bounds::Profile Bounds::profile(Job job) const {
  const Index samples = job.train.global_batch;
  const int parts = static_cast<int>(job.parallel.tensor);
  job.train.micro_batch = job.train.global_batch = std::clamp<Index>(16384 / job.model.sequence, 1, samples);
  job.train.recompute = Recompute::none;
  job.parallel.pipeline = job.parallel.expert = 1;
  job.zero = {};
  const comm::Topology topology(parts,
                                plan::may_share_memory(job, cluster_.target) ? cluster_.ranks_per_node : 1);
  std::optional<plan::Plan> plan;
  try {
    plan.emplace(job, topology, /*rank=*/0, cluster_.target);
  } catch (const SettingError&) {
    return {};
  }
  const Cost cost = simulate_step(*plan, /*rank=*/0, cluster_, rates_).rounds;
  const double batch = job.train.micro_batch;
  Profile profile{.units = std::ssize(plan->model.units),
                  .lowest_trained = plan->stage.lowest_trained,
                  .elements = 1.0 * plan->sharding.elements(zero::Placement::replicated),
                  .moments = 1.0 * plan->sharding.moment_bytes() / sizeof(float),
                  .forward_seconds = cost[Part::forward] / batch,
                  .seconds = (cost[Part::forward] + cost[Part::backward] + cost[Part::tensor]) / batch};
  for (const auto& unit : std::span(plan->model.units).subspan(profile.lowest_trained)) {
    profile.saved_bytes += unit->footprint().saved / batch;
    profile.input_bytes += unit->footprint().output / batch;
  }
  const zero::Layout& layout = plan->sharding.layout();
  for (model::GroupId group = 0; group < layout.trained_groups(); ++group)
    profile.largest_group = std::max<double>(profile.largest_group, layout.whole(group).size());
  for (model::GroupId group = layout.trained_groups(); group < layout.group_count(); ++group)
    profile.frozen_bytes += plan->sharding.weight_bytes(zero::Placement::replicated, group);
  profile.process_bytes = plan::process_bytes(*plan, cluster_.threads) - plan::norm_bytes(*plan);
  return profile;
}

std::optional<Bounds::Least> Bounds::of(const Job& job, int ranks) {
  const auto [parts, stages, expert_ranks] = job.parallel;
  if (!profiles_.contains(parts)) profiles_[parts] = profile(job);
  const Profile& whole = profiles_[parts];
  if (stages > whole.units) return std::nullopt;
  const comm::Mesh mesh = plan::mesh_of(job, ranks);
  const bool shares_memory = plan::may_share_memory(job, cluster_.target);
  const double samples = job.train.micro_batch;
  const Index rounds = plan::BatchPlan{job.train.global_batch / job.train.micro_batch, mesh.data}.rounds();
  const bool recomputes = job.train.recompute == Recompute::full;
  const Precision precision = job.train.precision;

  // A rank's share of the model, at best.
  const double elements = whole.elements / stages;
  const double weights = elements * bytes_per_element(precision);
  const double state =
      sizeof(float) * (whole.moments / stages + (precision == Precision::fp32 ? 0 : elements));
  const double frozen = whole.frozen_bytes / stages;
  // The first stage may be a layer short of its share, and holds several rounds only if it goes backward.
  const Index held = whole.lowest_trained <= 1 ? std::min(stages, rounds) : 1;
  const double in_flight = stages == 1 ? 1 : held * (1.0 / stages - 1.5 / whole.units);
  const double activations =
      std::max(in_flight, 0.0) * samples * (whole.input_bytes + (recomputes ? 0 : whole.saved_bytes));
  const zero::Offload& offload = job.zero.offload;
  const auto stays = [&](zero::Tier tier) {
    return zero::tier_on(cluster_.target, tier) == zero::Tier::device;
  };
  const double own_state = state / (job.zero.stage > 0 ? mesh.data : mesh.expert);
  const double sums =
      expert_ranks > 1 ? elements * sizeof(float) / mesh.expert : 0;  // of a whole shard group
  const int sharers = shares_memory ? std::min(mesh.data, cluster_.ranks_per_node) : 1;
  const double own_weights = job.zero.stage < 3
                                 ? weights / mesh.expert + frozen / std::max(sharers, mesh.expert)
                             : stays(offload.weights) ? (weights + frozen) / mesh.data
                                                      : 0;
  // The largest group's gradient, unless it is formed in the sums, and its weights if they must be fetched.
  const bool fetches = job.zero.stage == 3 &&
                       (!stays(offload.weights) || (mesh.data > 1 && !shares_memory)) && expert_ranks == 1;
  const int buffers = (mesh.data > 1 || precision != Precision::fp32 ? 1 : 0) + (fetches ? 1 : 0);
  const double workspace =
      std::max(activations, buffers * whole.largest_group * bytes_per_element(precision));
  const double kept = own_weights + (stays(offload.optimizer) ? own_state + sums : 0);
  // Of several stages, the one with that group may have nothing else.
  const double bytes =
      whole.process_bytes + (stages == 1 ? kept + workspace : std::max(kept + activations, workspace));

  // Recomputation leaves out the last product of each layer, and the layers that do not go backward.
  const double repeated = recomputes ? 0.6 * (whole.units - whole.lowest_trained) / whole.units : 0;
  const double sample = whole.seconds + repeated * whole.forward_seconds;
  const double computing = sample * samples * (rounds + stages - 1) / stages;
  // Each element of the sums and the weights leaves a node once, if there are several.
  const Index nodes = ceil_div(mesh.ranks(), cluster_.ranks_per_node) / stages;
  const double leaving = std::max(0.0, 1 - parts / std::max<double>(nodes, 1)) *
                         (elements * sizeof(float) + weights) / mesh.expert;
  const double traffic =
      zero::reducer_for(job.optimizer).sends_gradients ? leaving / rates_.network_bandwidth.value : 0;
  // Tokens and their gradients go to the experts and back, and the computing waits for them.
  const model::Settings& model = job.model;
  const double routed = 4.0 * rounds * samples * model.sequence * model.experts.per_token * model.hidden *
                        bytes_per_element(precision) * model.sparse_layers() / stages;
  const double routing = routed * cluster_.ranks_per_node / parts *
                         std::max(0.0, 1 - 1.0 * cluster_.ranks_per_node / mesh.expert) /
                         rates_.network_bandwidth.value;
  const double on_disk = offload.optimizer == zero::Tier::disk ? own_state * cluster_.ranks_per_node : 0;
  return Least{bytes, std::max(computing + routing, traffic) + 2 * on_disk / rates_.disk_bandwidth.value};
}

}  // namespace lockstep::forecast
