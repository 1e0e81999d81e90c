#include "zero/one_bit_adam.hpp"

#include "zero/integer_sum.hpp"

namespace lockstep::zero {
namespace {

using ops::SignPacket;

constexpr Index kPacketBytes = sizeof(SignPacket);
constexpr Index kErrorBytes = SignPacket::kElements * kFloatBytes;  // of a packet

// The trained tensors' packets of signs lie end to end, in one share a rank, which averages it for all.
class OneBitPlan final : public IntegerSumPlan {
 public:
  explicit OneBitPlan(const Sharding& sharding) : IntegerSumPlan(sharding) {
    for (const model::Parameter& parameter : sharding.layout().parameters()) {
      const Index size = parameter.trained ? parameter.size() : 0;
      firsts_.push_back(packets() + ops::packets_for(size));
      elements_ += size;
    }
  }

  Index packets() const { return firsts_.back(); }
  Range packets_of(ParameterId id) const { return {firsts_[id], firsts_[id + 1]}; }
  Range share(int rank) const { return share_of(packets(), sharding_.place().ranks(), rank); }

  ReducerMemory memory() const override {
    const int ranks = sharding_.place().ranks();
    const Index served = share(sharding_.place().rank).size();
    ReducerMemory memory = IntegerSumPlan::memory();
    // Signs and inbox have a copy on the host.
    memory.state = (packets() + served) * kErrorBytes + 2 * (packets() + ranks * served) * kPacketBytes;
    memory.sums += sharding_.float_bytes(Placement::replicated);
    memory.shared += packets() * kPacketBytes;
    memory.checkpoint += (ranks + 1) * elements_ * kFloatBytes;
    return memory;
  }
  std::vector<Message> send(GroupId group, const Round& round) const override {
    if (round.number == 0 && sharding_.precision() == Precision::fp32) return {};
    const Index each =
        bytes_per_element(sharding_.gradient_precision(group)) + (round.number == 0 ? 1 : 2) * kFloatBytes;
    return {{Message::local, sharding_.layout().whole(group).size() * each}};
  }
  // The proposals cost what a gather does.
  std::vector<Message> exchange() const override {
    std::vector<Message> messages = {{Message::local, 7 * sharding_.float_bytes(Placement::replicated)}};
    for (const Level level : {Level::replicas, Level::group, Level::node}) {
      const ShardMesh& mesh = sharding_.mesh();
      const Index bytes = packets() * kPacketBytes * mesh.shards(whole_at(level)).size() / mesh.owners();
      messages.push_back({Message::all_gather, 2 * bytes, level});
    }
    return messages;
  }
  std::vector<Message> apply() const override { return {}; }
  std::unique_ptr<Reducer> start(const comm::Axes& axes, comm::Transport& transport,
                                 State& state) const override;

 private:
  std::vector<Index> firsts_ = {0};  // of each tensor, and then the number of packets
  Index elements_ = 0;
};

class OneBitReducer final : public IntegerSum {
 public:
  OneBitReducer(const OneBitPlan& plan, const comm::Axes& axes, comm::Transport& transport, State& state)
      : IntegerSum(plan, axes, transport, state),
        packets_(plan),
        proposers_(ranks_.duplicate()),
        collectives_(transport.collectives(ranks_, sharding_.settings().buckets)),
        local_sums_(sharding_, Placement::replicated,
                    state.storage().allocate("zero::local_sums", Tier::device,
                                             sharding_.float_bytes(Placement::replicated))),
        share_(plan.share(ranks_.rank())),
        signs_(vector_of<SignPacket>(transport.allocate("zero::signs", plan.packets() * kPacketBytes))),
        worker_errors_("zero::worker_errors", plan.packets() * kErrorBytes),
        server_errors_("zero::server_errors", share_.size() * kErrorBytes),
        inbox_("zero::proposals", ranks_.size() * share_.size() * kPacketBytes),
        sent_(plan.packets()),
        received_(ranks_.size() * share_.size()),
        own_norms_("zero::local_squares", ranks_, sharding_, Tier::device, Placement::replicated) {}

  void begin_step(optim::Progress done, Index terms, double loss_scale) override {
    compresses_ = done.updates >= state_.optimizer().freeze_step;
    has_gradient_ = ranks_.rank() < terms;
    if (!compresses_) IntegerSum::begin_step(done, terms, loss_scale);
  }

  void send(GroupId group, Memory message, Memory sum) override {
    if (!compresses_) return IntegerSum::send(group, message, sum);
    const Group& entry = groups_[group];
    if (ranks_.rank() >= entry.round.active_ranks || formed_in(group, entry.round)) return;
    state_.kernels().ordered_sum({.terms = {entry.gradient.row()},
                                  .accumulate = entry.round.number > 0,
                                  .sum = local_sums_.of(group).floats(entry.gradient.range)});
  }
  void finish(GroupId group) override {
    if (!compresses_) IntegerSum::finish(group);
  }

  // The squared norms of the ranks' own gradients, added up. That is the squared norm of their sum as far as
  // they are unrelated, and it is finite only if all of them are.
  std::optional<std::span<const double>> end_step(std::span<ExactSum> totals) override {
    if (!compresses_) return IntegerSum::end_step(totals);
    const Layout& layout = sharding_.layout();
    for (GroupId group = 0; has_gradient_ && group < layout.trained_groups(); ++group) {
      layout.for_each_tensor(group, layout.whole(group), [&](const Segment& segment) {
        const Vector<float> sum = local_sums_.of(group).floats(segment.in_group);
        state_.kernels().ordered_sum({.terms = {row_of(sum)},
                                      .sum = sum,
                                      .block_squares = own_norms_.squares_of(segment),
                                      .block = segment.block});
      });
    }
    return own_norms_.all_reduce("the gradient's norm", totals, {}, has_gradient_);
  }

  std::span<const std::uint64_t> checksums() const override {
    return compresses_ ? own_norms_.checksums() : IntegerSum::checksums();
  }

  // Signs and their errors stay on the device, so a compressed update runs there.
  void exchange(const optim::Update& update) override {
    if (!compresses_) return;
    const Accesses accesses{.sums = has_gradient_ ? &local_sums_ : nullptr, .moments = Operand::read};
    state_.for_each_slice(Tier::device, Placement::replicated, state_.trained(), accesses,
                          [&](const Segment& segment, const optim::Slice& slice) {
                            ops::propose_signs(one_bit_coefficients(update, slice, ranks_.size()),
                                               slice.gradient_sum, slice.moment(0), slice.moment(1),
                                               errors(segment.parameter).worker.slice(segment.in_tensor),
                                               signs_of(segment));
                          });
    send_proposals();
    average_proposals();
  }

  void apply(const optim::Update& update, Memory workspace) override {
    if (!compresses_) return IntegerSum::apply(update, workspace);
    const Accesses accesses{nullptr, Operand::changed, Operand::changed, Operand::written};
    state_.for_each_slice(Tier::device, Placement::replicated, state_.trained(), accesses,
                          [&](const Segment& segment, const optim::Slice& slice) {
                            ops::follow_signs(one_bit_coefficients(update, slice, ranks_.size()),
                                              signs_of(segment), slice.weights, slice.moment(0),
                                              slice.moment(1));
                            if (!slice.rounded.empty())
                              state_.kernels().convert(row_of(slice.weights), slice.rounded);
                          });
  }

  void add_saved_state(store::ShardedState& tensors) const override {
    IntegerSum::add_saved_state(tensors);
    const auto add = [&](const std::string& path, const std::vector<Index>& shape, Range owned,
                         Vector<float> values) {
      tensors.push_back(saved_tensor(path, shape, owned, on_device(comm::bytes_of(row_of(values)))));
      tensors.back().is_error = true;
    };
    for (ParameterId id = 0; id < sharding_.layout().parameters().count(); ++id) {
      const model::Parameter& parameter = sharding_.layout().parameters()[id];
      if (!parameter.trained) continue;
      const auto [worker, served, server] = errors(id);
      std::vector<Index> by_rank = parameter.shape;
      by_rank.insert(by_rank.begin(), ranks_.size());
      add("optimizer/worker_error/" + parameter.name, by_rank,
          shift({0, worker.size}, ranks_.rank() * worker.size), worker);
      add("optimizer/server_error/" + parameter.name, parameter.shape, served, server);
    }
  }
  bool uses_rank_state() const override { return compresses_; }

 private:
  // What this rank's signs have left out of one tensor so far.
  struct Errors {
    Vector<float> worker;  // of its own proposals, for the whole tensor
    Range served;          // the elements that it averages for all
    Vector<float> server;  // of those averages
  };

  std::optional<Piece> formed_in(GroupId group, const Round& round) const override {
    if (!compresses_) return IntegerSum::formed_in(group, round);
    const bool is_sum = round.number == 0 && sharding_.precision() == Precision::fp32;
    return is_sum ? std::optional(local_sums_.of(group)) : std::nullopt;
  }

  Vector<SignPacket> signs_of(const Segment& segment) const {
    return signs_.slice(packets_.packets_of(segment.parameter))
        .slice({segment.in_tensor.begin / SignPacket::kElements, ops::packets_for(segment.in_tensor.end)});
  }

  Errors errors(ParameterId id) const {
    const auto floats = [](const ops::Allocation& all, Index packet, Index count) {
      return vector_of<float>(all.memory()).slice(shift({0, count}, packet * SignPacket::kElements));
    };
    const Index size = sharding_.layout().parameters()[id].size();
    const Index first = packets_.packets_of(id).begin;
    const Range mine = clamp(packets_.packets_of(id), share_);
    const Range served =
        clamp({(mine.begin - first) * SignPacket::kElements, (mine.end - first) * SignPacket::kElements},
              {0, size});
    return {floats(worker_errors_, first, size), served,
            floats(server_errors_, mine.begin - share_.begin, served.size())};
  }

  // Through the host, which costs little at this size, and works with any MPI.
  void send_proposals() {
    const comm::Communicator& peers = proposers_;
    ops::copy_to_host(signs_, sent_.data());
    for (int distance = 0; distance < peers.size(); ++distance) {
      const int peer = (peers.rank() + distance) % peers.size();
      const Range theirs = packets_.share(peer);
      const std::span row = std::span(received_).subspan(peer * share_.size(), share_.size());
      peers.receive(std::as_writable_bytes(row), peer, /*tag=*/0, pending_);
      peers.send(std::as_bytes(std::span(sent_).subspan(theirs.begin, theirs.size())), peer, /*tag=*/0,
                 pending_);
    }
    pending_.wait("the others' signs");
    ops::copy_to_device(received_.data(), vector_of<SignPacket>(inbox_.memory()));
  }

  void average_proposals() {
    const Matrix<const SignPacket> proposals{vector_of<SignPacket>(inbox_.memory()).data, ranks_.size(),
                                             share_.size(), share_.size()};
    for (ParameterId id = 0; id < sharding_.layout().parameters().count(); ++id) {
      const Range mine = clamp(packets_.packets_of(id), share_);
      if (mine.empty()) continue;
      ops::average_signs(proposals.slice_cols(shift(mine, -share_.begin)), errors(id).server,
                         signs_.slice(mine));
    }

    // A gather only copies, so packets can pass for fp32 numbers.
    constexpr Index kWords = kPacketBytes / kFloatBytes;
    const comm::Partition parts = [this](int rank) {
      return Range{packets_.share(rank).begin * kWords, packets_.share(rank).end * kWords};
    };
    const Tensor words =
        dense_tensor(reinterpret_cast<std::byte*>(signs_.data), Precision::fp32, 1, signs_.size * kWords);
    collectives_.wait(
        collectives_.start(comm::AllGather{words.slice_cols(parts(ranks_.rank())), words, parts}),
        "the averaged signs");
  }

  const OneBitPlan& packets_;
  comm::Communicator proposers_;  // the same ranks, for messages of their own
  comm::Collectives& collectives_;
  ShardedBuffer local_sums_;
  Range share_;
  bool compresses_ = false;
  bool has_gradient_ = false;  // not if it has sat out every round
  Vector<SignPacket> signs_;   // its proposals, and then their average
  ops::Allocation worker_errors_, server_errors_;
  ops::Allocation inbox_;  // [ranks, share]
  std::vector<SignPacket> sent_, received_;
  comm::Pending pending_;
  BlockNorms own_norms_;
};

std::unique_ptr<Reducer> OneBitPlan::start(const comm::Axes& axes, comm::Transport& transport,
                                           State& state) const {
  return std::make_unique<OneBitReducer>(*this, axes, transport, state);
}

}  // namespace

const ReducerKind kOneBitAdam{.plan = [](const Sharding& sharding) -> std::unique_ptr<ReducerPlan> {
                                return std::make_unique<OneBitPlan>(sharding);
                              },
                              .allows_sharding = false,
                              .sends_gradients = false,
                              .typical_steps = "after optimizer.freeze_step",
                              .rank_state = "1-bit Adam's error buffers"};

ops::OneBitAdam one_bit_coefficients(const optim::Update& update, const optim::Slice& slice, int ranks) {
  const optim::Settings& settings = update.settings();
  const ops::UpdateRates rates = update.rates(slice);
  return {.gradient_scale = update.gradient_scale(ranks),
          .lr = rates.lr,
          .beta1 = static_cast<float>(settings.beta1),
          .one_minus_beta1 = static_cast<float>(1 - settings.beta1),
          .second_correction =
              static_cast<float>(optim::bias_correction(settings.beta2, settings.freeze_step.value_or(1))),
          .epsilon = static_cast<float>(settings.epsilon),
          .weight_decay = rates.weight_decay};
}

}  // namespace lockstep::zero
