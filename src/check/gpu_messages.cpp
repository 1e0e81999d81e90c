#include <fmt/core.h>

#include <vector>

#include "check/checks.hpp"
#include "comm/transport.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "ops/gpu.hpp"
#include "ops/stream.hpp"

namespace lockstep::check {

Findings gpu_messages(const comm::Communicator& ranks, const plan::Machine& machine) {
  // No number of ranks divides it evenly.
  const Index count = (ops::target == ops::Target::gpu ? 1 << 24 : 1 << 15) + 3;
  const comm::Topology apart(ranks.size(), 1);
  comm::Transport transport(ranks, apart, {}, machine.kernels());
  const Vector<float> values =
      vector_of<float>(transport.allocate("check::values", count * Index{sizeof(float)}));
  const Memory scratch =
      transport.allocate("check::scratch", comm::scratch_bytes(apart, ranks.rank(), count, Precision::fp32));
  comm::Collectives& collectives = transport.collectives(ranks);

  // Element i is (i mod 251) + rank, so every sum is exact.
  std::vector<float> host(count);
  double seconds = 0;
  const auto gives = [&](const auto& operands, Index factor, Index term) {
    for (Index i = 0; i < count; ++i) host[i] = static_cast<float>(i % 251 + ranks.rank());
    ops::copy_to_device(host.data(), values);
    ranks.barrier("the start of a test");
    const Stopwatch watch;
    collectives.wait(collectives.start(operands), "test messages");
    ops::wait_for_kernels();
    seconds = watch.seconds();
    ops::copy_to_host(values, host.data());
    bool right = true;
    for (Index i = 0; i < count; ++i) right &= host[i] == static_cast<float>(factor * (i % 251) + term);
    return ranks.max(right ? 0 : 1, "the others' verdicts") == 0;
  };
  const int last = ranks.size() - 1;
  bool right = gives(comm::Broadcast{row_of(values), last}, 1, last);
  // The first one also makes the connections.
  for (int repeat = 0; repeat < 2; ++repeat)
    right &= gives(comm::Allreduce{row_of(values), scratch}, ranks.size(), Index{last} * ranks.size() / 2);

  Findings findings{.facts = {fmt::format("a sum of {} over {} took {:.2f} ms", format_bytes(4 * count),
                                          counted(ranks.size(), "rank"), 1e3 * seconds)}};
  if (!right)
    findings.faults.emplace_back("messages between GPUs arrive damaged; try LOCKSTEP_GPU_MESSAGES=staged");
  return findings;
}

}  // namespace lockstep::check
