#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "ops/kernels.hpp"

namespace lockstep::comm {

// The bytes of device memory that this rank sends to each other rank, and receives from it. Any may be empty.
struct Exchange {
  std::vector<Vector<const std::byte>> to;
  std::vector<Memory> from;
  // Then every rank sends all others the same, which is also its own entry of `from`.
  bool gathers = false;
};

// Carries a group's exchanges between devices, one after the other. All ranks start the same ones in the same
// order, numbered from 0, and complete them in that order.
class Link {
 public:
  static constexpr Index kMostInFlight = 32;

  virtual ~Link() = default;

  // It touches no byte before the kernels launched so far are done. `exchange` lasts until it is complete.
  virtual void start(Index number, const Exchange& exchange) = 0;
  virtual void progress() = 0;
  // The kernels launched from now on come after the exchange.
  virtual void complete(Index number, std::string_view awaited) = 0;
  // After an error: gives up what is in flight, and takes nothing more.
  virtual void abandon() = 0;
};

enum class LinkKind { nccl, mpi, staged };

std::string_view describe(LinkKind kind);

// Collective: the fastest that all ranks can use, or the one that LOCKSTEP_GPU_MESSAGES names.
LinkKind choose_link(const Communicator& ranks);

// These are collective too.
std::unique_ptr<Link> make_mpi_link(const Communicator& ranks, bool staged, ops::Target target);
bool has_nccl();
std::unique_ptr<Link> make_nccl_link(const Communicator& ranks);

}  // namespace lockstep::comm
