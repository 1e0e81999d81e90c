// MPI knows no streams, so here the host watches events, and an exchange moves only while it is asked to.
#include <algorithm>
#include <array>

#include "comm/gpu/link.hpp"
#include "comm/protocol/task.hpp"
#include "comm/waiting.hpp"
#include "ops/stream.hpp"

namespace lockstep::comm {
namespace {

class MpiLink final : public Link {
 public:
  MpiLink(const Communicator& ranks, bool staged, Index piece_bytes)
      : piece_(piece_bytes),
        ranks_(ranks.duplicate()),
        staged_(staged),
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
  template <class Byte>
  Vector<Byte> piece(Vector<Byte> bytes, Index number) const {
    return number * piece_ < bytes.size ? bytes.slice(piece_of(bytes.size, piece_, number)) : Vector<Byte>{};
  }

  // In each step a rank sends to one rank and receives from one, and all take the steps in the same order, so
  // two buffers are enough and nobody waits in a circle.
  Task carry(const Exchange& exchange, const ops::Event& kernels_done) {
    while (!kernels_done.done()) co_await kYield;
    for (int distance = 1; distance < ranks_.size(); ++distance) {
      const int to = (ranks_.rank() + distance) % ranks_.size();
      const int from = (ranks_.rank() - distance + ranks_.size()) % ranks_.size();
      const Index pieces = ceil_div(std::max(exchange.to[to].size, exchange.from[from].size), piece_);
      for (Index number = 0; number < pieces; ++number) {
        const Vector<const std::byte> out = piece(exchange.to[to], number);
        const Memory in = piece(exchange.from[from], number);
        const std::span<const std::byte> sent(staged_ ? outbox_.data() : out.data, out.size);
        const std::span<std::byte> received(staged_ ? inbox_.data() : in.data, in.size);
        if (staged_) copies_.copy_to_host(out, outbox_);
        // The piece before has then left the inbox, too.
        for (copied_.record(copies_); !copied_.done();) co_await kYield;
        if (!in.empty()) ranks_.receive(received, from, /*tag=*/0, pending_);
        if (!out.empty()) ranks_.send(sent, to, /*tag=*/0, pending_);
        while (!pending_.test()) co_await kYield;
        if (staged_) copies_.copy_to_device(received, in);
      }
    }
    for (copied_.record(copies_); !copied_.done();) co_await kYield;
  }

  Index piece_;  // bytes
  Communicator ranks_;
  bool staged_;
  ops::PinnedVector<std::byte> outbox_, inbox_;
  ops::Stream copies_;
  ops::Event copied_;
  Pending pending_;
  std::array<ops::Event, kMostInFlight> kernels_done_;
  std::array<Task, kMostInFlight> tasks_;
  Range in_flight_;
};

}  // namespace

std::unique_ptr<Link> make_mpi_link(const Communicator& ranks, bool staged, ops::Target target) {
  // A rehearsal's small messages should need several pieces as well.
  return std::make_unique<MpiLink>(ranks, staged, target == ops::Target::rehearsal ? 16 << 10 : 16 << 20);
}

}  // namespace lockstep::comm
