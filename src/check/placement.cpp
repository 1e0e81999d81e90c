#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "check/checks.hpp"
#include "comm/world.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "ops/gpu.hpp"
#include "plan/node.hpp"

namespace lockstep::check {
namespace {

struct Rank {
  std::array<char, 64> host;
  std::array<char, 64> processors;
  Index threads;
  ops::InstructionSet widest;
  double peak_per_thread;
  // Of its node.
  Index node_threads;
  Index node_cores;
  Index node_processors;
  int gpu = -1;
  int ranks_on_gpu = 0;
};

Rank describe_this_rank(const plan::Machine& machine) {
  const comm::Communicator& node = machine.node();
  const Processors mine = plan::usable_processors();
  Rank rank{.threads = ops::thread_count(), .widest = ops::widest_instruction_set()};
  host_name().copy(rank.host.data(), rank.host.size() - 1);
  format_processors(mine).copy(rank.processors.data(), rank.processors.size() - 1);

  const Processors seen = union_of(node.all_gather(mine, "the others' processors"));
  rank.node_processors = seen.count();
  rank.node_cores = plan::cores_of(seen).count();
  for (const Index threads : node.all_gather(rank.threads, "the others' threads"))
    rank.node_threads += threads;
  if (const std::optional<ops::Gpu> gpu = ops::gpu()) rank.gpu = gpu->number;
  rank.ranks_on_gpu = rank.gpu < 0 ? 0 : machine.memory_budget().sharers.size();
  rank.peak_per_thread = ops::measure_peak(machine.instruction_set(), 0.2).value_or(0) / rank.threads;
  return rank;
}

void judge(const std::vector<Rank>& all, const plan::Machine& machine, Findings& findings) {
  const auto first_that = [&](const auto& is_so) {
    const auto rank = std::ranges::find_if(all, is_so);
    return rank == all.end() ? nullptr : &*rank;
  };
  if (const Rank* rank = first_that([](const Rank& r) { return r.node_threads > r.node_processors; })) {
    findings.warnings.push_back(fmt::format(
        "{} runs {} on {}; start fewer ranks, lower OMP_NUM_THREADS, or ask the scheduler for more cores",
        rank->host.data(), counted(rank->node_threads, "thread"),
        counted(rank->node_processors, "processor")));
  }
  if (const Rank* rank = first_that([](const Rank& r) { return r.node_threads < r.node_cores; })) {
    findings.warnings.push_back(
        fmt::format("{} uses {} of its ranks' {} cores; unset OMP_NUM_THREADS or start more ranks",
                    rank->host.data(), rank->node_threads, rank->node_cores));
  }
  const double fastest = std::ranges::max(all, {}, &Rank::peak_per_thread).peak_per_thread;
  if (const Rank* slow = first_that([&](const Rank& r) { return r.peak_per_thread < 0.7 * fastest; })) {
    findings.warnings.push_back(
        fmt::format("rank {} on {} has {:.0f}% of the fastest rank's speed, and a run goes at the pace of "
                    "its slowest; see what else runs there, or exclude the node",
                    slow - all.data(), slow->host.data(), 100 * slow->peak_per_thread / fastest));
  }
  if (const Rank* rank = first_that([](const Rank& r) { return r.ranks_on_gpu > 1; })) {
    findings.warnings.push_back(
        fmt::format("{} ranks share a GPU on {}, which rules NCCL out; start one for each GPU",
                    rank->ranks_on_gpu, rank->host.data()));
  }
  if (machine.target() != ops::Target::cpu) return;
  if (machine.instruction_set() == ops::InstructionSet::portable) {
    findings.warnings.emplace_back(
        "only the portable kernels can run, which are many times slower; on nodes with AVX2, NEON, VSX or "
        "RVV, build with Highway");
  } else if (first_that([&](const Rank& r) { return r.widest != machine.instruction_set(); }) != nullptr) {
    findings.warnings.push_back(
        fmt::format("the nodes differ, so all use {}; ask the scheduler for nodes of one kind",
                    ops::name_of(machine.instruction_set())));
  }
}

}  // namespace

Findings placement(const comm::Communicator& ranks, const plan::Machine& machine) {
  const std::vector<Rank> all = ranks.all_gather(describe_this_rank(machine), "the others' places");
  Findings findings;
  findings.facts.push_back(fmt::format("{} on {}; {}", counted(ranks.size(), "rank"),
                                       counted(machine.nodes(), "node"), comm::library_version()));
  findings.facts.push_back(machine.describe());
  for (const Rank& rank : all) {
    findings.facts.push_back(fmt::format(
        "rank {} on {}: {} on processors {}{}{}", &rank - all.data(), rank.host.data(),
        counted(rank.threads, "thread"), rank.processors.data(),
        rank.peak_per_thread > 0 ? fmt::format(", {}FLOP/s a thread", format_count(rank.peak_per_thread))
                                 : "",
        rank.gpu < 0 ? "" : fmt::format(", GPU {}", rank.gpu)));
  }
  judge(all, machine, findings);
  return findings;
}

}  // namespace lockstep::check
