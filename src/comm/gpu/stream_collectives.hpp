#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/collectives.hpp"
#include "comm/gpu/link.hpp"
#include "comm/protocol/arithmetic.hpp"

namespace lockstep::comm {

// Collectives between GPUs. A link moves the bytes and forms exact sums, and the owners add floats with
// kernels, in the order of the ranks. To wait for a collective is to put the later kernels behind it; the
// host may go on at once.
class StreamCollectives final : public Collectives {
 public:
  // Collective. `arithmetic` must outlive it.
  StreamCollectives(const Communicator& ranks, const Arithmetic& arithmetic, ops::Target target);
  StreamCollectives(const StreamCollectives&) = delete;
  ~StreamCollectives() override { finish(); }

  int rank() const override { return rank_; }
  const Topology& topology() const override { return topology_; }

  Request start(const ReadTerms& operands) override;
  Request start(const ExactReduceScatter& operands) override;
  Request start(const ReduceScatter& operands) override;
  Request start(const AllGather& operands) override;
  Request start(const Allreduce& operands) override;
  Request start(const Broadcast& operands) override;
  Request start(const SendReceive& operands) override;

  void progress() override;
  void wait(Request request, std::string_view awaited) override;
  void finish() override;

 private:
  struct Slot {
    Exchange exchange;
    Vector<float> sum;  // of an all-to-all, to be taken once the terms are here
  };

  Request launch(const Slot& slot);

  int rank_;
  Topology topology_;  // no rank reads another's memory
  const Arithmetic& arithmetic_;
  std::array<Slot, Link::kMostInFlight> slots_;
  std::unique_ptr<Link> link_;  // none for a lone rank
  Range in_flight_;
  std::vector<const std::byte*> terms_;
};

}  // namespace lockstep::comm
