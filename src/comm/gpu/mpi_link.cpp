// MPI knows no streams, so here the host watches events, and an exchange moves only while it is asked to.
#include <algorithm>
#include <array>
#include <utility>

#include "comm/gpu/link.hpp"
#include "comm/protocol/task.hpp"
#include "comm/waiting.hpp"
#include "ops/stream.hpp"

namespace lockstep::comm {
namespace {

class MpiLink final : public Link {
 public:
  MpiLink(const Communicator& ranks, bool staged, const Arithmetic& arithmetic, Index piece_bytes)
      : piece_(piece_bytes),
        ranks_(ranks.duplicate()),
        staged_(staged),
        arithmetic_(arithmetic),
        outbox_(staged ? piece_ : 0),
        inbox_(outbox_.size()) {}

  void start(Index number, const Exchange& exchange) override {
    ops::Event& kernels_done = kernels_done_[number % kMostInFlight];
    kernels_done.record(ops::Stream::of_kernels());
    tasks_[number % kMostInFlight] = carry(exchange, kernels_done);
    in_flight_.end = number + 1;
    progress();
  }

  void progress() override {
    while (!in_flight_.empty() && tasks_[in_flight_.begin % kMostInFlight].advance()) ++in_flight_.begin;
  }

  void complete(Index number, std::string_view awaited) override {
    wait_until(awaited, [&] {
      progress();
      return number < in_flight_.begin;
    });
  }

  void abandon() override { in_flight_.begin = in_flight_.end; }

 private:
  // What this rank sends and receives at one time. Either may be empty.
  struct Swap {
    Memory out;
    Index to;
    Memory in;
    Index from;
  };

  // The next send and the next receive, or only the one whose peer is nearer.
  Swap take_nearest(SendReceive& rest) const {
    const int size = ranks_.size();
    const int ahead = rest.sends.empty() ? size : (rest.sends.front().peer - ranks_.rank() + size) % size;
    const int behind =
        rest.receives.empty() ? size : (ranks_.rank() - rest.receives.front().peer + size) % size;
    const auto take = [](std::span<const SendReceive::Part>& parts) {
      return std::exchange(parts, parts.subspan(1)).front();
    };
    const SendReceive::Part out = ahead <= behind ? take(rest.sends) : SendReceive::Part{};
    const SendReceive::Part in = behind <= ahead ? take(rest.receives) : SendReceive::Part{};
    return {bytes_of(out.values), out.peer, bytes_of(in.values), in.peer};
  }

  Task carry(const Exchange& exchange, const ops::Event& kernels_done) {
    while (!kernels_done.done()) co_await kYield;
    const int rank = ranks_.rank();
    const int size = ranks_.size();
    if (exchange.kind == Exchange::Kind::all_to_all) {
      for (int distance = 1; distance < size; ++distance) {
        const int to = (rank + distance) % size;
        const int from = (rank - distance + size) % size;
        Task task = carry(exchange, {exchange.part(to), to, exchange.received(rank, from), from});
        while (!task.advance()) co_await kYield;
      }
      co_return;
    }
    if (exchange.kind == Exchange::Kind::send_receive) {
      for (SendReceive rest = exchange.messages; !rest.sends.empty() || !rest.receives.empty();) {
        Task task = carry(exchange, take_nearest(rest));
        while (!task.advance()) co_await kYield;
      }
      co_return;
    }
    const Halving steps(size, rank);
    const bool gathers = exchange.kind == Exchange::Kind::all_gather;
    for (int number = 0; number < steps.count(); ++number) {
      const Halving::Step& step = steps[gathers ? steps.count() - 1 - number : number];
      for (Index turn = 0; turn < std::max<Index>(step.from.size(), 1); ++turn) {
        const Memory given = turn == 0 ? exchange.bytes(step.given) : Memory{};
        const Memory kept = step.from.empty() ? Memory{} : exchange.bytes(step.kept);
        const Index peer = step.from.begin + turn;
        Task task =
            carry(exchange, gathers ? Swap{kept, peer, given, step.to} : Swap{given, step.to, kept, peer});
        while (!task.advance()) co_await kYield;
      }
    }
  }

  // A piece at a time. All ranks take their swaps in the same order, so two buffers are enough and nobody
  // waits in a circle.
  Task carry(const Exchange& exchange, Swap swap) {
    const bool adds = exchange.kind == Exchange::Kind::reduce_scatter;
    const Index length = adds ? std::min(piece_, exchange.inbox.size) : piece_;
    const auto piece = [length](Memory bytes, Index number) {
      return number * length < bytes.size ? bytes.slice(piece_of(bytes.size, length, number)) : Memory{};
    };
    for (Index number = 0; number < ceil_div(std::max(swap.out.size, swap.in.size), length); ++number) {
      const Memory out = piece(swap.out, number);
      const Memory sum = piece(swap.in, number);
      const Memory in = adds ? exchange.inbox.slice({0, sum.size}) : sum;
      const std::span<const std::byte> sent(staged_ ? outbox_.data() : out.data, out.size);
      const std::span<std::byte> received(staged_ ? inbox_.data() : in.data, in.size);
      if (staged_) copies_.copy_to_host(out, outbox_);
      for (copied_.record(copies_); !copied_.done();) co_await kYield;
      if (!in.empty()) ranks_.receive(received, static_cast<int>(swap.from), /*tag=*/0, pending_);
      if (!out.empty()) ranks_.send(sent, static_cast<int>(swap.to), /*tag=*/0, pending_);
      while (!pending_.test()) co_await kYield;
      if (staged_) copies_.copy_to_device(received, in);
      for (copied_.record(copies_); !copied_.done();) co_await kYield;
      if (!adds || in.empty()) continue;
      arithmetic_.add_exactly(exchange.type, in, sum);
      for (added_.record(ops::Stream::of_kernels()); !added_.done();) co_await kYield;
    }
  }

  Index piece_;  // bytes
  Communicator ranks_;
  bool staged_;
  const Arithmetic& arithmetic_;
  ops::PinnedVector<std::byte> outbox_, inbox_;
  ops::Stream copies_;
  ops::Event copied_, added_;
  Pending pending_;
  std::array<ops::Event, kMostInFlight> kernels_done_;
  std::array<Task, kMostInFlight> tasks_;
  Range in_flight_;
};

}  // namespace

std::unique_ptr<Link> make_mpi_link(const Communicator& ranks, bool staged, const Arithmetic& arithmetic,
                                    ops::Target target) {
  // A rehearsal's small messages should need several pieces as well.
  return std::make_unique<MpiLink>(ranks, staged, arithmetic,
                                   target == ops::Target::rehearsal ? 16 << 10 : 16 << 20);
}

}  // namespace lockstep::comm
