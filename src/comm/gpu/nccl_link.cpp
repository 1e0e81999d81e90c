// NCCL works on a stream of its own. Events order it against the kernels, and the host waits for
// neither.
#include <fmt/core.h>
#include <nccl.h>

#include <array>
#include <cstdlib>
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
    // Communicators run side by side, which is safe if the GPU keeps the order of their launches. And they
    // should take their memory now, not in the first step. The user's own settings prevail.
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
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
    if (exchange.kind == Exchange::Kind::all_gather) all_gather(exchange, stream);
    if (exchange.kind == Exchange::Kind::reduce_scatter) reduce_scatter(exchange, stream);
    if (exchange.kind == Exchange::Kind::all_to_all) all_to_all(exchange, stream);
    if (exchange.kind == Exchange::Kind::send_receive) send_receive(exchange.messages, stream);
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
  void all_gather(const Exchange& exchange, cudaStream_t stream) {
    const Memory mine = exchange.part(rank_);
    if (exchange.has_equal_parts(size_))
      return check(ncclAllGather(mine.data, exchange.values.data, mine.size, ncclInt8, handle_, stream),
                   "gather");
    check(ncclGroupStart(), "begin an exchange");
    for (int root = 0; root < size_; ++root) {
      if (const Memory part = exchange.part(root); !part.empty())
        check(ncclBroadcast(part.data, part.data, part.size, ncclInt8, root, handle_, stream), "gather");
    }
    check(ncclGroupEnd(), "launch an exchange");
  }

  void reduce_scatter(const Exchange& exchange, cudaStream_t stream) {
    const bool are_words = exchange.type == ops::Summand::word;
    const ncclDataType_t type = are_words ? ncclUint32 : ncclFloat64;
    const Index count = exchange.values.cols / (are_words ? 1 : 2);
    std::byte* const values = exchange.values.data;
    check(exchange.has_equal_parts(size_)
              ? ncclReduceScatter(values, exchange.part(rank_).data, count / size_, type, ncclSum, handle_,
                                  stream)
              : ncclAllReduce(values, values, count, type, ncclSum, handle_, stream),
          "add");
  }

  // Outside a group, a send would wait for a receive that stands behind another send.
  void all_to_all(const Exchange& exchange, cudaStream_t stream) {
    check(ncclGroupStart(), "begin an exchange");
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (const Memory out = exchange.part(peer); !out.empty())
        check(ncclSend(out.data, out.size, ncclInt8, peer, handle_, stream), "send");
      if (const Memory in = exchange.received(rank_, peer); !in.empty())
        check(ncclRecv(in.data, in.size, ncclInt8, peer, handle_, stream), "receive");
    }
    check(ncclGroupEnd(), "launch an exchange");
  }

  void send_receive(const SendReceive& messages, cudaStream_t stream) {
    check(ncclGroupStart(), "begin an exchange");
    for (const auto& [peer, values, first] : messages.sends)
      check(ncclSend(values.data, bytes_of(values).size, ncclInt8, peer, handle_, stream), "send");
    for (const auto& [peer, values, first] : messages.receives)
      check(ncclRecv(values.data, bytes_of(values).size, ncclInt8, peer, handle_, stream), "receive");
    check(ncclGroupEnd(), "launch an exchange");
  }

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
