#pragma once

#include <array>
#include <utility>

#include "comm/collectives.hpp"
#include "comm/protocol/rank_state.hpp"

namespace lockstep::comm {

// Runs the collectives of one rank, as far as they can go, whenever it is called. It has no thread, and
// knows nothing of MPI.
class Engine final : public Collectives {
 public:
  explicit Engine(RankState me) : me_(std::move(me)) {}
  Engine(const Engine&) = delete;  // its tasks refer to it
  ~Engine() override { finish(); }

  int rank() const override { return me_.rank; }
  const Topology& topology() const override { return me_.topology; }

  Request start(const ReadTerms& operands) override;
  Request start(const ExactReduceScatter& operands) override;
  Request start(const ReduceScatter& operands) override;
  Request start(const AllGather& operands) override;
  Request start(const Allreduce& operands) override;
  Request start(const Broadcast& operands) override;
  Request start(const SendReceive& operands) override;

  void progress() override;
  void move_bytes() override;
  void wait(Request request, std::string_view awaited) override;
  void wait_to_read(Request request, std::string_view awaited) override;
  void finish() override;

 private:
  template <class Operands>
  Request launch(const Operands& operands);
  Task& task(Index number) { return tasks_[number % kMostInFlight]; }
  bool has_ended(Index number) { return number < in_flight_.begin || task(number).has_ended(); }

  RankState me_;
  std::array<Task, kMostInFlight> tasks_;
  Range in_flight_;  // all before it have ended
  bool busy_ = false;
};

}  // namespace lockstep::comm
