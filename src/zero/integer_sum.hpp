#pragma once

#include "zero/grids.hpp"
#include "zero/reducer.hpp"

// Each micro-batch's gradient is formed on its own, rounded to integers, and added at one level after
// another:
//
//   node       in each round    a rank adds its rail of the node's terms, where they lie
//   group      in each round    the nodes of a shard group add those, each into the sums that it holds
//   replicas   once a step      the shard groups add their sums, and each owner turns its shard into floats
//
// A rank has all of its shard group's terms of its own experts, so those skip the first two.
namespace lockstep::zero {

extern const ReducerKind kIntegerSum;

class IntegerSumPlan : public ReducerPlan {
 public:
  explicit IntegerSumPlan(const Sharding& sharding);

  ReducerMemory memory() const override;
  GradientWorkspace workspace(GroupId group) const override;
  std::vector<Message> send(GroupId group, const Round& round) const override;
  std::vector<Message> apply() const override;
  std::unique_ptr<Reducer> start(const comm::Axes& axes, comm::Transport& transport,
                                 State& state) const override;

 protected:
  const Sharding& sharding_;

 private:
  friend class IntegerSum;

  // A lone rank in fp32 forms a step's first gradient in the sums themselves, and rounds it with the second.
  bool forms_in_sums_;
  // Otherwise they are formed once a step, in the place of activations that the backward pass is done with.
  bool keeps_sums_;
};

class IntegerSum : public Reducer {
 public:
  IntegerSum(const IntegerSumPlan& plan, const comm::Axes& axes, comm::Transport& transport, State& state);

  void begin_step(optim::Progress done, Index terms, double loss_scale) override;
  std::span<const Tensor> gradients() const override { return tensors_; }
  void begin(GroupId group, const Round& round, Memory gradient) override;
  void send(GroupId group, Memory message, Memory sum) override;
  void finish(GroupId group) override;
  void fetch_sum(GroupId group, const Round& round, Memory fetched_sum) override;
  void release_sum(GroupId group) override { state_.storage().wait(groups_[group].moving); }
  void join(GroupId group, comm::Collectives& ends, Memory message) override;
  std::optional<std::span<const double>> end_step(std::span<ExactSum> totals) override;
  std::span<const std::uint64_t> checksums() const override { return norms_.checksums(); }
  const ShardedBuffer& sums() const override { return sums_; }
  void apply(const optim::Update& update, Memory workspace) override;
  void add_saved_state(store::ShardedState& tensors) const override { grids_.add_saved_state(tensors); }

 protected:
  struct Group {
    Round round;
    Piece gradient;
    // One copy of each for every word of an element.
    Piece message;  // the node's terms, on their way through the shard group
    Piece sum;      // where terms are added
    Extent stored;  // all of `sum`, in its tier
    comm::Request reading;
    std::array<comm::Request, 2> adding;  // by word
    bool is_between_replicas = false;
    Storage::Request moving;  // between `sum` and `stored`
  };

  // Where this round's gradient is formed, if not in the workspace.
  virtual std::optional<Piece> formed_in(GroupId group, const Round& round) const;

  const comm::Communicator& ranks_;
  const Sharding& sharding_;
  State& state_;
  std::vector<Group> groups_;

 private:
  bool is_joined(GroupId group) const { return sharding_.layout().parameters().is_joined(group); }
  void add_other_end(comm::Collectives& ends, ops::Summand type, Memory both) const;
  bool has(Level level, GroupId group) const { return sharding_.shards(group).spans(level); }
  Piece words_in(Memory memory, Placement placement, GroupId group) const;
  // Adds that `part` of the round's terms.
  void add_terms(GroupId group, std::span<const std::byte* const> terms, Range part);
  void add_own_terms(GroupId group);
  void round_terms(GroupId group, Range range, const ops::RoundedSum& terms, const Piece& earlier,
                   const Piece& to);
  void start_sum(GroupId group, Level level, const Piece& words);
  void wait_for_sum(GroupId group, Level level);
  void complete(GroupId group);

  const IntegerSumPlan& plan_;
  const ShardGroups& peers_;
  ShardedBuffer sums_;           // their first words, which become the floats
  ShardedBuffer gathered_sums_;  // where a rank updates more than its shard, one group at a time
  std::vector<Tensor> tensors_;  // [expert-parallel ranks, parameters]
  std::vector<const std::byte*> own_terms_;
  Grids grids_;
  BlockNorms norms_;
};

}  // namespace lockstep::zero
