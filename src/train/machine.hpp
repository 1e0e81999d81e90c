#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "comm/communicator.hpp"
#include "ops/device.hpp"
#include "ops/kernels.hpp"

namespace lockstep::train {

// The processors of a job, and the kernels that all its ranks have agreed on. One per process.
class Machine {
 public:
  // Collective. `instruction_set` is run.instruction_set, of which only what `precision` uses is kept.
  Machine(const comm::Communicator& ranks, std::string_view instruction_set, Precision precision);

  const comm::Communicator& node() const { return node_; }
  const ops::Kernels& kernels() const { return *kernels_; }
  ops::InstructionSet instruction_set() const { return instruction_set_; }
  Index nodes() const { return nodes_; }
  // FLOP/s of the whole job, from a moment's measurement; none for the portable kernels.
  std::optional<double> peak() const { return peak_; }

 private:
  comm::Communicator node_;
  ops::InstructionSet instruction_set_;
  ops::Device device_;
  std::unique_ptr<ops::Kernels> kernels_;
  Index nodes_;
  std::optional<double> peak_;
};

}  // namespace lockstep::train
