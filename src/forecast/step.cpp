#include "forecast/forecast.hpp"

#include <deque>
#include <ranges>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "forecast/dry_run.hpp"
#include "forecast/group.hpp"

namespace lockstep::forecast {
namespace {

using namespace plan::action;
using zero::Level;
using zero::Placement;
using zero::Tier;

constexpr double kFloatBytes = sizeof(float);

// It starts and awaits each message where zero::Weights and zero::IntegerSum do.
class StepSimulator {
 public:
  StepSimulator(const plan::Plan& plan, int rank, const Cluster& cluster, const Rates& rates)
      : plan_(plan),
        sharding_(plan.sharding),
        cluster_(cluster),
        rates_(rates),
        rank_(rank),
        bandwidth_(memory_bandwidth_per_rank(rates, cluster)),
        hosts_(plan.mesh.ranks(), cluster.ranks_per_node),
        parts_(group(plan.mesh.tensor_group(hosts_, rank).topology)),
        expert_ranks_(group(plan.mesh.expert_group(hosts_, rank).topology)),
        levels_{peers(Level::replicas), peers(Level::group), peers(Level::node)},
        dry_run_(plan, parts_, expert_ranks_, cluster, rates, timeline_),
        groups_(sharding_.layout().group_count()) {}

  // All rounds between the first and the last are alike.
  RankStep simulate() && {
    RankStep step;
    share_weights();
    step.closing = timeline_.take_cost();
    const Index rounds = plan_.batch_plan.rounds();
    step.rounds = simulate_round(0);
    if (rounds > 2) step.rounds.add(simulate_round(1), static_cast<double>(rounds - 2));
    if (rounds > 1) step.rounds.add(simulate_round(rounds - 1));
    for (const plan::Action& action : plan_.training.closing) std::visit(*this, action);
    end_step();
    update();
    step.closing.add(timeline_.take_cost());
    step.closing.add(orthogonalise());
    return step;
  }

  void operator()(const Prefetch& action) {
    GroupState& state = groups_[action.group];
    if (sharding_.offloads_weights()) {
      state.fetching = start_move(sharding_.weight_bytes(Placement::group_sharded, action.group));
      fetches_.push_back(action.group);
    } else if (sharding_.weights(action.group) == Placement::group_sharded) {
      finish_gather(action.group);
      start_gather(action.group, Placement::group_sharded, Placement::replicated);
    } else if (!state.gather.rest.empty() && state.gather.rest.front().level != Level::node) {
      start_next(Part::gather, state.gather);
    }
  }
  void operator()(const Acquire& action) {
    while (std::ranges::count(fetches_, action.group) > 0) gather_oldest_fetch();
    finish_gather(action.group);
  }
  void operator()(const Release& /*action*/) {
    while (!fetches_.empty() && !sharding_.gathers_late()) gather_oldest_fetch();
  }

  void operator()(const Compute& action) { dry_run_.run(action); }

  void operator()(const FetchSum& action) {
    if (round_.number > 0) move_sum(action.group);
  }
  void operator()(const BeginGradient& /*action*/) {}
  void operator()(const SendGradient& action) {
    GroupState& state = groups_[action.group];
    timeline_.wait(Part::offload, state.moving_sum);
    const Index shards = sharding_.owned(action.group).size() * sharding_.mesh().owners() /
                         sharding_.expert_ranks(action.group);
    state.sum = {plan_.reducer->send(action.group, round_), shards == elements_of(action.group)};
    while (!state.sum.rest.empty() && state.sum.running.number < 0) start_next(Part::reduce, state.sum);
  }
  // The replicas' sum holds up nothing before the step's end, unless its memory is needed.
  void operator()(const FinishGradient& action) {
    Messages& sum = groups_[action.group].sum;
    while (sum.running.number < 0 ? !sum.rest.empty() : sum.running.queue != Queue::replicas)
      start_next(Part::reduce, sum);
    if (!sharding_.offloads_weights()) return;
    finish(Part::reduce, sum);
    move_sum(action.group);
  }
  void operator()(const ReleaseSum& action) {
    timeline_.wait(Part::offload, groups_[action.group].moving_sum);
  }

  // A message between stages moves when its receiver asks for it.
  void operator()(const Send& /*action*/) {}
  void operator()(const AwaitSent& /*action*/) {}
  void operator()(const Receive& action) {
    const Group pair =
        with_stage(plan_.stage.number + (action.direction == comm::Direction::forward ? -1 : 1));
    timeline_.finish(Part::pipeline, Queue::pipeline, pair.send(plan_.training.memory.bytes(action.bytes)));
  }
  void operator()(const JoinTied& action) {
    const double elements = sharding_.owned(action.group).size();
    const Group ends = with_stage(plan_.stage.is_first() ? plan_.stage.count - 1 : 0);
    finish(Part::reduce, groups_[action.group].sum);
    // Two words each way.
    move(Part::pipeline, 12 * elements * kFloatBytes);
    timeline_.finish(Part::pipeline, Queue::pipeline, ends.send(2 * elements * kFloatBytes));
  }

 private:
  // Each is started once the one before has been waited for.
  struct Messages {
    std::vector<zero::Message> rest;
    bool has_equal_parts = true;
    Request running;
  };
  struct GroupState {
    Messages gather, sum;
    Request fetching, moving_sum;
    bool is_stale = false;  // offloaded weights, of which the replicas have updated a part each
  };

  Group group(const comm::Topology& hosts) const {
    return {cluster_, rates_, hosts, plan_.topology.shares_memory()};
  }
  // Its data-parallel ranks. The last node may have fewer.
  int full_node() const { return static_cast<int>(sharding_.mesh().nodes().members(0).size()); }
  Group peers(Level level) const {
    const zero::ShardMesh& mesh = sharding_.mesh();
    if (level == Level::node) return group({mesh.size(level), mesh.size(level)});
    const int stride =
        plan_.mesh.tensor * full_node() * (level == Level::replicas ? mesh.size(Level::group) : 1);
    return {cluster_,
            rates_,
            {mesh.size(level), std::max(cluster_.ranks_per_node / stride, 1)},
            /*shares_memory=*/false};
  }
  Group with_stage(int other) const { return group(plan_.mesh.stage_pair(hosts_, rank_, other).topology); }
  Index elements_of(model::GroupId group) const { return sharding_.layout().whole(group).size(); }
  double weight_bytes() const { return bytes_per_element(sharding_.precision()); }
  void move(Part part, double bytes) { timeline_.spend(part, bytes / bandwidth_); }

  Cost simulate_round(Index number) {
    round_ = plan_.batch_plan.round(number);
    for (const auto* actions : {&plan_.training.forward, &plan_.training.backward}) {
      for (const plan::Action& action : *actions) std::visit(*this, action);
    }
    return timeline_.take_cost();
  }

  Transfer transfer_of(const zero::Message& message, bool has_equal_parts) const {
    const auto [kind, own_bytes, level] = message;
    // Only as many of a node's ranks send as the smallest node has, so this is their mean.
    const zero::ShardMesh& mesh = sharding_.mesh();
    const double senders = std::min(1.0, 1.0 * mesh.owners() / mesh.nodes().nodes() / full_node());
    const double bytes =
        kind == zero::Message::local || level == Level::node ? own_bytes : senders * own_bytes;
    const Group& ranks = levels_[static_cast<int>(level)];
    if (kind == zero::Message::local) return {.work = bytes / bandwidth_};
    if (kind == zero::Message::all_gather) return ranks.all_gather(bytes);
    if (level == Level::node) return ranks.read_terms(bytes);
    return ranks.exact_reduce_scatter(bytes, pieces_[static_cast<int>(level)], has_equal_parts);
  }
  void start_next(Part part, Messages& messages) {
    timeline_.wait(part, std::exchange(messages.running, {}));
    if (messages.rest.empty()) return;
    const zero::Message next = messages.rest.front();
    messages.rest.erase(messages.rest.begin());
    messages.running =
        timeline_.start(part, static_cast<Queue>(next.level), transfer_of(next, messages.has_equal_parts));
  }
  void finish(Part part, Messages& messages) {
    while (!messages.rest.empty() || messages.running.number >= 0) start_next(part, messages);
  }
  void finish(Part part, std::vector<zero::Message> list) {
    Messages messages{std::move(list)};
    finish(part, messages);
  }

  void start_gather(model::GroupId group, Placement from, Placement to) {
    Messages& gather = groups_[group].gather;
    for (const Level level : {Level::replicas, Level::group, Level::node}) {
      const bool is_there = level == Level::node && sharding_.weights(group) == Placement::node_shared;
      if (zero::part_at(level) >= from && zero::whole_at(level) <= to &&
          sharding_.shards(group).spans(level) && !is_there)
        gather.rest.push_back(
            {zero::Message::all_gather, sharding_.weight_bytes(zero::whole_at(level), group), level});
    }
    start_next(Part::gather, gather);
  }
  void finish_gather(model::GroupId group) { finish(Part::gather, groups_[group].gather); }

  void gather_oldest_fetch() {
    const model::GroupId group = fetches_.front();
    fetches_.pop_front();
    timeline_.wait(Part::offload, groups_[group].fetching);
    if (std::exchange(groups_[group].is_stale, false)) {
      start_gather(group, Placement::sharded, Placement::group_sharded);
      finish_gather(group);
      timeline_.wait(Part::offload, start_move(sharding_.weight_bytes(Placement::group_sharded, group)));
    }
    start_gather(group, Placement::group_sharded, Placement::replicated);
  }

  // The node's ranks share its disk, and each GPU has a way of its own to the host.
  Transfer offloading(double disk_bytes, double pcie_bytes) const {
    Transfer transfer;
    transfer[Channel::disk] = {disk_bytes,
                               disk_bytes * cluster_.ranks_per_node / rates_.disk_bandwidth.value};
    if (!cluster_.on_cpus()) transfer[Channel::pcie] = {pcie_bytes, pcie_bytes / rates_.pcie_bandwidth.value};
    return transfer;
  }
  // Between the device and the tier of weights and sums.
  Request start_move(double bytes) {
    return timeline_.start(Part::offload, Queue::offload,
                           offloading(sharding_.weights_tier() == Tier::disk ? bytes : 0, bytes));
  }
  void move_sum(model::GroupId group) {
    groups_[group].moving_sum = start_move(sharding_.sum_bytes(Placement::group_sharded, group));
  }

  // What the update before this step has started.
  void share_weights() {
    if (sharding_.moments() == Placement::replicated) return;
    for (model::GroupId group = 0; group < sharding_.layout().trained_groups(); ++group) {
      if (sharding_.offloads_weights()) {
        groups_[group].is_stale = sharding_.mesh().size(Level::replicas) > 1;
      } else if (elements_of(group) > 0) {
        start_gather(group, Placement::sharded, std::min(sharding_.weights(group), Placement::replicated));
      }
    }
  }

  // The ranks add up a bound for each block, and meet over the samples, the norms and whether to stop.
  void end_step() {
    for (GroupState& state : groups_ | std::views::reverse) finish(Part::reduce, state.sum);
    for (const Level level : {Level::group, Level::replicas}) {
      const Index blocks = sharding_.blocks(zero::whole_at(level));
      finish(Part::reduce, {{zero::Message::reduce_scatter, blocks * Index{sizeof(double)}, level}});
    }
    timeline_.spend(Part::reduce, 3 * group(hosts_).meeting());
  }

  // Of one turn, in which all wait for the owner of the largest matrix.
  Cost orthogonalise(const zero::MuonPlan::Turn& turn) const {
    const zero::MuonPlan::Map& largest = turn.maps.front();
    const double each = bytes_per_element(plan_.muon.precision());
    const double bytes = each * largest.rows * largest.cols;
    const double parts = each * largest.in_group().size() * ceil_div(std::ssize(turn.maps), turn.data_ranks);
    const Group replicas = group(plan_.mesh.data_group(hosts_, rank_).topology);
    Timeline timeline;
    for (int way = 0; way < 2; ++way) {
      timeline.finish(Part::update, Queue::replicas, replicas.send_receive(parts));
      if (turn.tensor_ranks > 1) timeline.finish(Part::update, Queue::tensor, parts_.send_receive(bytes));
      timeline.spend(Part::update, 4 * bytes / bandwidth_);
    }
    const auto spend = [&](double seconds) { timeline.compute(Part::update, seconds); };
    plan_.muon.iteration(largest, unread(plan_.muon.workspace_bytes()))
        .run(*make_kernel_clock(cluster_, rates_, spend));
    return timeline.take_cost();
  }

  // Turns that are alike follow each other.
  Cost orthogonalise() const {
    const auto sizes = [](const zero::MuonPlan::Turn& turn) {
      return std::tuple(turn.maps.front().rows, turn.maps.front().cols, turn.maps.size(), turn.tensor_ranks);
    };
    Cost total, each;
    for (const auto& [groups, is_expert_parallel, turns] : plan_.muon.batches()) {
      for (std::size_t turn = 0; turn < turns.size(); ++turn) {
        if (turn == 0 || sizes(turns[turn]) != sizes(turns[turn - 1])) each = orthogonalise(turns[turn]);
        total.add(each);
      }
    }
    return total;
  }

  void update() {
    const double elements = sharding_.elements(sharding_.moments());
    const double moments = sharding_.moment_bytes() / kFloatBytes / std::max(elements, 1.0);
    const double momentum = sharding_.momentum_bytes();
    finish(Part::reduce, plan_.reducer->exchange());
    finish(Part::update, plan_.reducer->apply());
    // It reads the sum, and reads and writes the weight and the moments.
    double floats = 3 + 2 * moments;
    if (sharding_.measures_updates()) floats += 2 + moments;
    const double rounded = sharding_.masters() == Placement::none ? 0 : weight_bytes();
    const bool on_host = sharding_.update_tier() == Tier::host;
    const double bandwidth = on_host ? rates_.host_bandwidth.value / cluster_.ranks_per_node : bandwidth_;

    // What is offloaded streams past the update. Sums and weights cross if they do not live where it runs.
    // Muon's momentum goes through the device.
    const bool crosses = on_host != sharding_.offloads_weights();
    Transfer streaming =
        offloading(sharding_.disk_bytes_in_update(),
                   (crosses ? elements * (kFloatBytes + weight_bytes()) : 0) + (on_host ? 2 * momentum : 0));
    streaming.work = elements * (floats * kFloatBytes + rounded) / bandwidth + 6 * momentum / bandwidth_;
    timeline_.wait(Part::offload, timeline_.start(Part::update, Queue::offload, streaming));
  }

  const plan::Plan& plan_;
  const zero::Sharding& sharding_;
  const Cluster& cluster_;
  const Rates& rates_;
  int rank_;
  double bandwidth_;
  comm::Topology hosts_;
  Group parts_, expert_ranks_;
  std::array<Group, zero::kLevels> levels_;
  // The most bytes of a sum that arrive at once, at the two levels between nodes.
  std::array<Index, 2> pieces_{sharding_.inbox_bytes(Level::replicas) / comm::kMostOnNetwork,
                               sharding_.inbox_bytes(Level::group) / comm::kMostOnNetwork};

  Timeline timeline_;
  DryRun dry_run_;
  zero::Round round_{};
  std::vector<GroupState> groups_;
  std::deque<model::GroupId> fetches_;
};

}  // namespace

RankStep simulate_step(const plan::Plan& plan, int rank, const Cluster& cluster, const Rates& rates) {
  return StepSimulator(plan, rank, cluster, rates).simulate();
}

}  // namespace lockstep::forecast
