#pragma once

#include "zero/reducer.hpp"

// Each micro-batch's gradient is formed on its own and sent to the owners of its shards, and they add in the
// order of k: the sum is ((g0 + g1) + g2) + ... for any number of ranks, unless the settings give that up.
// Only an owner can add in one order, so sums are sharded in every ZeRO stage.
namespace lockstep::zero {

extern const ReducerKind kOrderedSum;

class OrderedSumPlan : public ReducerPlan {
 public:
  explicit OrderedSumPlan(const Sharding& sharding, bool needs_local_sums = false);

  ReducerMemory memory() const override;
  GradientWorkspace workspace(GroupId group) const override;
  std::vector<Message> send(GroupId group, const Round& round) const override;
  std::vector<Message> apply() const override;
  std::unique_ptr<Reducer> start(const comm::Axes& axes, comm::Transport& transport,
                                 State& state) const override;

 protected:
  Message local_addition(GroupId group, const Round& round) const;

  const Sharding& sharding_;

 private:
  friend class OrderedSum;

  comm::Order order_;
  // Without a fixed order, stages 0 and 1 add a rank's own gradients first, and send them once a step.
  bool adds_locally_;
  // A lone rank that has nothing to round forms a step's first gradient in the sums themselves.
  bool forms_in_sums_;
  // None if they are formed once a step, in the place of activations that the backward pass is done with.
  Placement sums_;
  Placement local_sums_;
  std::vector<Index> inbox_bytes_;  // by group
};

class OrderedSum : public Reducer {
 public:
  OrderedSum(const OrderedSumPlan& plan, const comm::Axes& axes, comm::Transport& transport, State& state);

  std::span<const Tensor> gradients() const override { return tensors_; }
  void begin(GroupId group, const Round& round, Memory gradient) override;
  void send(GroupId group, const Round& round, Memory message, Memory inbox, Memory sum) override;
  void finish(GroupId group) override;
  void fetch_sum(GroupId group, const Round& round, Memory fetched_sum) override;
  void release_sum(GroupId group) override { state_.storage().wait(groups_[group].moving); }
  void join(GroupId group, comm::Collectives& ends, Memory message, Memory scratch) override;
  std::optional<std::span<const double>> end_step() override {
    return norms_.all_reduce("the gradient's norm");
  }
  void apply(const optim::Update& update, Memory workspace) override;

 protected:
  // Whether this step's gradients are added to `local_sums_`, and not sent one by one.
  virtual bool adds_locally() const { return plan_.adds_locally_; }
  void add_locally(GroupId group, const Round& round) const;
  // The terms of an ops::OrderedSum that has one.
  static std::array<ConstTensor, 3> only(Tensor term) {
    return {term, term.slice_rows({}), term.slice_rows({})};
  }

  const comm::Communicator& ranks_;
  const Sharding& sharding_;
  State& state_;
  ShardedBuffer local_sums_;

 private:
  struct Group {
    Piece gradient;
    Piece sum;                   // where terms are added
    std::vector<Range> tensors;  // in this rank's shard, counted from its beginning
    comm::Request reducing;
    Storage::Request moving;  // between `sum` and its tier
  };

  // The sums in which this round's gradient is formed, if it is their first term and needs no rounding.
  const ShardedBuffer* formed_in(const Round& round) const;

  const OrderedSumPlan& plan_;
  ShardedBuffer sums_;
  ShardedBuffer gathered_sums_;  // where a rank updates more than its shard, one group at a time
  std::vector<Tensor> tensors_;
  std::vector<Group> groups_;
  BlockNorms norms_;
};

}  // namespace lockstep::zero
