#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "comm/communicator.hpp"
#include "ops/device.hpp"
#include "ops/kernels.hpp"
#include "plan/placement.hpp"

namespace lockstep::plan {

// The memory that kernels work in: a node's, or a GPU's.
struct MemoryBudget {
  // What a rank's libraries take of a GPU when they are first used: their code, and NCCL's buffers.
  static constexpr Index kGpuReserve = Index{1} << 30;

  const comm::Communicator& sharers;
  std::optional<Index> available;  // bytes, for all of them
  std::string place;

  // Collective over the sharers: the sum of their bytes. After it, a neighbour could be allocating.
  Index needed(Index mine) const;
  // Only the first of the sharers ever says no, so that they need not have read the same.
  bool has(Index bytes) const { return !sharers.is_root() || !available || bytes <= *available; }
  // Completes "needs ...".
  std::string describe_lack(Index bytes) const;
};

// The processors or GPUs of a job, and this rank's kernels. One per process.
class Machine {
 public:
  // Collective. `instruction_set` is run.instruction_set, of which only what `precision` uses is kept; it
  // counts only if `target` is the CPU. `reproducible` counts only if it is not.
  Machine(const comm::Communicator& ranks, ops::Target target, std::string_view instruction_set,
          Precision precision, bool reproducible = true);

  const comm::Communicator& node() const { return node_; }
  const ops::Kernels& kernels() const { return *kernels_; }
  ops::Target target() const { return kernels_->target(); }
  ops::InstructionSet instruction_set() const { return instruction_set_; }
  Index nodes() const { return nodes_; }
  // FLOP/s of the whole job, from a moment's measurement; none if a rank has the portable kernels.
  std::optional<double> peak() const { return peak_; }

  std::string device_name() const;
  // The instruction set, "cuda" or "rehearsal".
  std::string_view kernels_name() const;
  // Whether the kernels of that name give the same bits.
  bool has_bits_of(std::string_view kernels_name) const;
  // The device, the kernels and their versions, and how messages travel between GPUs.
  std::string describe() const;

  // As it is now.
  MemoryBudget memory_budget() const;

 private:
  comm::Communicator node_;
  ops::InstructionSet instruction_set_;
  ThreadCount threads_;
  ops::Device device_;
  std::optional<comm::Communicator> on_my_gpu_;
  std::string_view messages_;
  std::unique_ptr<ops::Kernels> kernels_;
  Index nodes_;
  std::optional<double> peak_;
};

}  // namespace lockstep::plan
