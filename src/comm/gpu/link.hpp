#pragma once

#include <memory>
#include <string_view>

#include "comm/communicator.hpp"
#include "comm/protocol/arithmetic.hpp"
#include "comm/protocol/halving.hpp"
#include "ops/kernels.hpp"

namespace lockstep::comm {

// A collective on device memory.
struct Exchange {
  enum class Kind {
    all_gather,      // in place
    reduce_scatter,  // in place, as ExactReduceScatter
    all_to_all,      // each owner's inbox gets the other ranks' terms of its part, in their order
    send_receive,
  };

  Kind kind;
  Tensor values;
  Partition parts;
  Memory inbox;
  ops::Summand type;     // of a reduce-scatter
  SendReceive messages;  // all that a send_receive has

  // Of those ranks' parts.
  Memory bytes(Range ranks) const { return bytes_of(values.slice_cols(parts_of(parts, ranks))); }
  Memory part(int rank) const { return bytes({rank, rank + 1}); }
  // NCCL's own collectives need that.
  bool has_equal_parts(int ranks) const {
    for (int rank = 0; rank < ranks; ++rank) {
      if (parts(rank).size() * ranks != values.cols) return false;
    }
    return true;
  }
  // Where an all-to-all puts a term.
  Memory received(int owner, int from) const {
    return inbox.slice(piece_of(inbox.size, part(owner).size, from - (from > owner ? 1 : 0)));
  }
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
std::unique_ptr<Link> make_mpi_link(const Communicator& ranks, bool staged, const Arithmetic& arithmetic,
                                    ops::Target target);
bool has_nccl();
std::unique_ptr<Link> make_nccl_link(const Communicator& ranks);

}  // namespace lockstep::comm
