// NCCL moves bytes on a stream of its own. Events order it against the kernels, and the host waits for
// neither.
#include <fmt/core.h>
#include <nccl.h>

#include <array>
#include <exception>
#include <stdexcept>
#include <utility>

#include "comm/gpu/link.hpp"
#include "ops/stream.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 7, 0),
              "ncclSend came with NCCL 2.7; set LOCKSTEP_NCCL=OFF");

namespace lockstep::comm {
namespace {

void check(ncclResult_t result, std::string_view doing) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(fmt::format(
      "NCCL failed to {}: {}. NCCL_DEBUG=WARN says more, and LOCKSTEP_GPU_MESSAGES=staged does without it",
      doing, ncclGetErrorString(result)));
}

class NcclLink final : public Link {
 public:
  explicit NcclLink(const Communicator& ranks) : rank_(ranks.rank()), size_(ranks.size()) {
    ncclUniqueId id{};
    ranks.on_root("NCCL to start", [&] { check(ncclGetUniqueId(&id), "start"); });
    ranks.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0, "NCCL to start");
    check(ncclCommInitRank(&handle_, size_, id, rank_), "connect the ranks");
  }

  // Destroying it waits for what is in flight.
  ~NcclLink() override {
    if (std::uncaught_exceptions() > 0) NcclLink::abandon();
    if (handle_ != nullptr) ncclCommDestroy(handle_);
  }

  void start(Index number, const Exchange& exchange) override {
    auto* const stream = static_cast<cudaStream_t>(stream_.handle());
    kernels_done_.record(ops::Stream::of_kernels());
    stream_.wait(kernels_done_);
    // Outside a group, a send would wait for a receive that stands behind another send.
    check(ncclGroupStart(), "begin an exchange");
    for (int peer = 0; peer < size_; ++peer) {
      const Vector<const std::byte> out = exchange.to[peer];
      const Memory in = exchange.from[peer];
      if (exchange.gathers) {
        // Parts differ in size, which ncclAllGather does not allow. A broadcast too enters a node only once.
        if (!in.empty())
          check(ncclBroadcast(in.data, in.data, in.size, ncclInt8, peer, handle_, stream), "gather");
      } else if (peer != rank_) {
        if (!out.empty()) check(ncclSend(out.data, out.size, ncclInt8, peer, handle_, stream), "send");
        if (!in.empty()) check(ncclRecv(in.data, in.size, ncclInt8, peer, handle_, stream), "receive");
      }
    }
    check(ncclGroupEnd(), "launch an exchange");
    arrived_[number % kMostInFlight].record(stream_);
  }

  void progress() override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(handle_, &state), "report its state");
    check(state, "deliver a message");
  }

  void complete(Index number, std::string_view /*awaited*/) override {
    progress();
    ops::Stream::of_kernels().wait(arrived_[number % kMostInFlight]);
  }

  void abandon() override {
    if (handle_ != nullptr) ncclCommAbort(std::exchange(handle_, nullptr));
  }

 private:
  int rank_;
  int size_;
  ops::Stream stream_;
  ops::Event kernels_done_;
  std::array<ops::Event, kMostInFlight> arrived_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace

bool has_nccl() { return true; }
std::unique_ptr<Link> make_nccl_link(const Communicator& ranks) { return std::make_unique<NcclLink>(ranks); }

}  // namespace lockstep::comm
