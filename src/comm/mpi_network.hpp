#pragma once

#include <mpi.h>

#include <array>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/protocol/network.hpp"

namespace lockstep::comm {

// A channel is a tag.
class MpiNetwork final : public Network {
 public:
  // `ranks` must carry no other messages.
  explicit MpiNetwork(Communicator ranks) : ranks_(std::move(ranks)) {}

  void send(Vector<const std::byte> bytes, int to, int channel) override;
  void receive(Memory bytes, int from, int channel) override;

  bool take(int channel) override { return receives_[channel].take(); }
  bool all_received(int channel) override { return receives_[channel].take_all(); }
  bool all_sent(int channel) override { return sends_[channel].take_all(); }

  void progress() override;

 private:
  // It keeps its capacity, so that a step allocates nothing.
  class Queue {
   public:
    MPI_Request* add() { return &requests_.emplace_back(); }
    bool take();
    bool take_all();

   private:
    std::vector<MPI_Request> requests_;
    std::size_t taken_ = 0;
  };

  Communicator ranks_;
  std::array<Queue, kChannels> sends_;
  std::array<Queue, kChannels> receives_;
  double idle_look_ = 1;  // seconds
};

}  // namespace lockstep::comm
