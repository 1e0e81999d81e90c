#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/protocol/engine.hpp"

// Threads as ranks, so that ThreadSanitizer can watch the protocol.
namespace lockstep::comm {

class PlainArithmetic final : public Arithmetic {
 public:
  static float load(ConstTensor tensor, Index row, Index col) {
    return with_storage_type(tensor.precision,
                             [&](auto real) -> float { return tensor.as<decltype(real)>()(row, col); });
  }
  static void store(float value, Tensor tensor, Index col) {
    with_storage_type(tensor.precision,
                      [&](auto real) { tensor.as<decltype(real)>()(0, col) = decltype(real)(value); });
  }

  void ordered_sum(const ops::OrderedSum& sum) const override {
    for (Index i = 0; i < sum.sum.size; ++i) {
      std::array<float, ops::kMostParts> x;
      for (Index part = 0; part < ops::kMostParts; ++part) {
        x[part] = sum.accumulate && part == 0 ? sum.sum[i] : -0.0F;
        for (Index row = 0; row < sum.terms[part].rows; ++row) x[part] += load(sum.terms[part], row, i);
      }
      sum.sum[i] = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
    }
  }
  void add_exactly(ops::Summand /*type*/, Vector<const std::byte> term, Memory sum) const override {
    const Vector<ops::Word> words = vector_of<ops::Word>(sum);
    for (Index i = 0; i < words.size; ++i) words[i] += reinterpret_cast<const ops::Word*>(term.data)[i];
  }
  void convert(ConstTensor from, Tensor to) const override {
    for (Index i = 0; i < from.cols; ++i) store(load(from, 0, i), to, i);
  }
  void copy(Vector<const std::byte> from, Memory to) const override {
    std::copy_n(from.data, from.size, to.data);
  }
  Index cached_elements() const override { return ops::kBlock; }
};

// Messages between threads. Like MPI at its laziest, it reads and writes a buffer only when the receiver asks
// for progress, so a buffer that is used again too early is slotd.
class Wires {
 public:
  explicit Wires(int ranks) : ends_(ranks), sent_(ranks) {}

  struct Traffic {
    Index bytes = 0, messages = 0;
  };
  const std::vector<Traffic>& sent() const { return sent_; }

  class End final : public Network {
   public:
    End(Wires& wires, int rank) : wires_(wires), rank_(rank) {}

    void send(Vector<const std::byte> bytes, int to, int channel) override {
      const std::scoped_lock lock(wires_.mutex_);
      wires_.ends_[rank_].sends[channel].push_back({{const_cast<std::byte*>(bytes.data), bytes.size}, to});
      wires_.sent_[rank_].bytes += bytes.size;
      ++wires_.sent_[rank_].messages;
    }
    void receive(Memory bytes, int from, int channel) override {
      const std::scoped_lock lock(wires_.mutex_);
      wires_.ends_[rank_].receives[channel].push_back({bytes, from});
    }
    bool all_received(int channel) override { return drain(wires_.ends_[rank_].receives, channel); }
    bool all_sent(int channel) override { return drain(wires_.ends_[rank_].sends, channel); }

    void progress() override {
      const std::scoped_lock lock(wires_.mutex_);
      for (auto& [channel, receives] : wires_.ends_[rank_].receives) {
        for (Message& receive : receives) {
          std::deque<Message>& sends = wires_.ends_[receive.peer].sends[channel];
          const auto send = std::ranges::find_if(
              sends, [&](const Message& message) { return !message.moved && message.peer == rank_; });
          if (receive.moved || send == sends.end()) continue;
          if (send->bytes.size != receive.bytes.size) throw std::logic_error("messages have crossed");
          std::memcpy(receive.bytes.data, send->bytes.data, send->bytes.size);
          send->moved = receive.moved = true;
        }
      }
    }

   private:
    template <class Queues>
    bool drain(Queues& queues, int channel) {
      // Locking for a channel that was never used would order the ranks of a node, and hide their races.
      if (wires_.is_silent) return true;
      const std::scoped_lock lock(wires_.mutex_);
      while (!queues[channel].empty() && queues[channel].front().moved) queues[channel].pop_front();
      return queues[channel].empty();
    }

    Wires& wires_;
    int rank_;
  };

  bool is_silent = false;

 private:
  struct Message {
    Memory bytes;
    int peer;
    bool moved = false;
  };
  struct Queues {
    std::map<int, std::deque<Message>> sends, receives;
  };

  std::mutex mutex_;
  std::vector<Queues> ends_;
  std::vector<Traffic> sent_;
};

// What one thread has of the job.
struct ThreadRank {
  Collectives& collectives;
  Memory unused;

  Memory allocate(Index bytes) {
    if (bytes > unused.size) throw std::length_error("the test's window is too small");
    const Memory part = unused.slice({0, bytes});
    unused = unused.slice({round_up(bytes, 16), unused.size});
    return part;
  }
  Tensor row(Precision precision, Index cols) {
    return dense_tensor(allocate(cols * bytes_per_element(precision)).data, precision, 1, cols);
  }
};

// Calls work(ThreadRank&) on a thread for each rank, and returns what each has sent. Nodes
// have windows of their own, so that nothing can be read across them.
template <class Work>
std::vector<Wires::Traffic> run_on_threads(const Topology& topology, Buckets buckets, const Work& work) {
  constexpr Index kBytesPerRank = Index{1} << 20;
  const PlainArithmetic arithmetic;
  Wires wires(topology.ranks());
  wires.is_silent = topology.nodes() == 1;
  std::vector<std::vector<SharedFlags::Slot>> windows(topology.nodes());
  std::vector<std::jthread> threads;
  for (int node = 0; node < topology.nodes(); ++node) {
    const Range members = topology.members(node);
    windows[node].resize(members.size() * kBytesPerRank / sizeof(SharedFlags::Slot));
    const Memory window{reinterpret_cast<std::byte*>(windows[node].data()), members.size() * kBytesPerRank};
    std::vector<Index> flag_offsets;
    flag_offsets.reserve(members.size());
    for (Index member = 0; member < members.size(); ++member) flag_offsets.push_back(member * kBytesPerRank);
    for (int rank = static_cast<int>(members.begin); rank < members.end; ++rank) {
      threads.emplace_back([&, members, window, flag_offsets, rank] {
        Engine engine({topology, rank, SharedFlags(window, flag_offsets, members, rank),
                       std::make_unique<Wires::End>(wires, rank), arithmetic, buckets});
        const Index first = flag_offsets[rank - members.begin];
        ThreadRank me{engine, window.slice({first + SharedFlags::kBytesPerRank, first + kBytesPerRank})};
        work(me);
      });
    }
  }
  threads.clear();
  return wires.sent();
}

}  // namespace lockstep::comm
