#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "core/view.hpp"

namespace lockstep::comm {

class Communicator;
class Transport;

// Takes rows to the ranks that own their bins, and back. Rank r owns share_of(bins, ranks, r). A rank's
// `sorted` rows are in the order of their bins, and an owner's `inbox` has each rank's part in turn. The two
// have one stride, and come from Transport::allocate. All calls are collective.
class AllToAll {
 public:
  virtual ~AllToAll() = default;

  // From this rank's rows in each bin to everybody's, [ranks, bins], on the host. They hold until the next
  // call.
  virtual Matrix<const std::int32_t> announce(std::span<const std::int32_t> rows) = 0;
  // A rank's own part has arrived when these return, and the others after `wait`.
  virtual void dispatch(Tensor sorted, Tensor inbox) = 0;
  virtual void combine(Tensor inbox, Tensor sorted) = 0;
  virtual void wait() = 0;
};

// Collective. `ranks` and `transport` must outlive the result.
std::unique_ptr<AllToAll> make_all_to_all(const Communicator& ranks, Transport& transport, Index bins);

}  // namespace lockstep::comm
