#include "train/audit.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "ops/gpu.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kAwaitedAudit = "the others' audit";

// With its checksums an audit takes up to two rounds, and an interval may hold a job's first audit too.
constexpr Index kRoundsPerAudit = 500;

// A lone round has to fill and drain a pipeline by itself.
Index steps_between_audits(const Job& job, const plan::Plan& plan) {
  if (!Auditor::is_on(job, plan.target)) return 0;
  if (job.run.audit_every) return *job.run.audit_every;
  const Index stages = plan.mesh.pipeline;
  const Index every = ceil_div(kRoundsPerAudit * stages, plan.batch_plan.rounds() + stages - 1);
  return every <= job.train.steps ? every : 0;
}

// Kinds of GPU differ in their bits.
bool have_equal_devices(const comm::Communicator& ranks) {
  const std::optional<ops::Gpu> gpu = ops::gpu();
  const std::string mine = gpu ? gpu->name : "";
  return !ranks.any(ranks.broadcast(mine, 0, kAwaitedAudit) != mine, kAwaitedAudit);
}

}  // namespace

Auditor::Auditor(const comm::Communicator& ranks, const batch::Nodes& nodes, const Job& job,
                 const plan::Plan& plan, engine::Engine& engine, Index first_step)
    : ranks_(ranks),
      nodes_(nodes),
      job_(job),
      plan_(plan),
      engine_(engine),
      first_step_(first_step),
      every_(steps_between_audits(job, plan)),
      replica_(plan.mesh.replica_of(ranks.rank())),
      worker_(replica_ / plan.mesh.expert),
      has_equal_devices_(have_equal_devices(ranks)) {
  if (every_ > 0) checksums_.emplace(plan);
}

bool Auditor::is_on(const Job& job, ops::Target target) {
  return job.run.audit_every != 0 && (target == ops::Target::cpu || job.zero.reproducible);
}

engine::PassChecksums& Auditor::begin(const Step& step) {
  const comm::Mesh& mesh = plan_.mesh;
  const Index active = std::min<Index>(ceil_div(step.samples.size(), job_.train.micro_batch), mesh.data);
  workers_ = ceil_div(active, mesh.expert);
  ring_ = {has_equal_devices_ ? active / mesh.expert : 0};
  shifts_ = ring_.shifts(ceil_div(nodes_.most_ranks_on_one(), Index{mesh.tensor} * mesh.expert));
  rounds_.clear();
  repeat(step, shifts_.front());
  return checksums_.value();
}

std::optional<Fault> Auditor::conclude(const Step& step) {
  collect(/*shift=*/0);
  const Index passes = checksums_.value().count();
  Verdict verdict = judge_rounds(rounds_, ring_, passes);
  if (verdict.all_agree()) return std::nullopt;
  for (std::size_t next = 1; next < shifts_.size() && !verdict.undecided.empty(); ++next) {
    repeat(step, shifts_[next]);
    verdict = judge_rounds(rounds_, ring_, passes);
  }
  return describe(verdict);
}

void Auditor::repeat(const Step& step, Index shift) {
  const Index replica = replica_ + (ring_.batch_of(worker_, shift) - worker_) * plan_.mesh.expert;
  engine_.repeat_round(step.read, step.samples, step.loss_scale, static_cast<int>(replica),
                       checksums_.value());
  collect(shift);
}

// A worker's checksums are the sums of its ranks'.
void Auditor::collect(Index shift) {
  const std::span<const std::uint64_t> mine = checksums_.value().read();
  rounds_.push_back({shift, std::vector<std::uint64_t>(workers_ * mine.size())});
  std::vector<std::uint64_t>& all = rounds_.back().checksums;
  const RandomKey place = RandomKey().at(plan_.tensor.rank).at(plan_.mesh.expert_rank_of(ranks_.rank()));
  for (std::size_t pass = 0; worker_ < workers_ && pass < mine.size(); ++pass)
    all[ring_.batch_of(worker_, shift) * mine.size() + pass] =
        place.at(static_cast<Index>(mine[pass])).bits();
  ranks_.add_up(all, kAwaitedAudit);
}

// Tensor- and expert-parallel ranks mix their numbers within a pass, so they are named together.
Fault Auditor::describe(const Verdict& verdict) const {
  const Index faulty = std::ssize(verdict.first_wrong_pass);
  // If all are wrong, the cause is hardly a node.
  const bool is_decided = faulty > 0 && (faulty < workers_ || workers_ == 1);
  const std::map<Index, Index>& passes = faulty > 0 ? verdict.first_wrong_pass : verdict.undecided;
  const auto mine = passes.find(worker_);
  const Index unit = mine == passes.end() ? -1 : checksums_.value().unit_of(mine->second);
  const std::vector<int> is_named = ranks_.all_gather<int>(
      plan_.stage.units.begin <= unit && unit < plan_.stage.units.end ? 1 : 0, kAwaitedAudit);
  std::vector<int> named;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (is_named[rank] != 0) named.push_back(rank);
  }
  const std::string where = describe_pass(passes.begin()->second);
  if (!is_decided) {
    return {fmt::format("{} disagree, first in {}, and the audit cannot tell which is right",
                        nodes_.describe(named), where)};
  }
  return {fmt::format("{} computed a wrong result, first in {}", nodes_.describe(named), where),
          nodes_.of(named)};
}

std::string Auditor::describe_pass(Index pass) const {
  const engine::PassChecksums& passes = checksums_.value();
  const Index unit = passes.unit_of(pass);
  if (unit + 1 == std::ssize(plan_.model.units)) return "the output layer";
  const model::ParameterList& parameters = plan_.model.parameters;
  const Range members = parameters.members(plan_.model.units[unit]->groups().front());
  return fmt::format("the {} pass of the layer that has {}",
                     passes.is_backward(pass) ? "backward" : "forward", parameters[members.begin].name);
}

}  // namespace lockstep::train
