#pragma once

#include <array>

#include "comm/axes.hpp"
#include "comm/transport.hpp"

namespace lockstep::comm {

// Activations go forward, to the next stage, and their gradients backward.
enum class Direction { forward, backward };

// A rank's connections to its counterparts in the neighbouring stages of a pipeline. Each direction between
// two stages is a group of two ranks, so that neither direction waits for the other. Buffers are the
// transport's.
class Pipe {
 public:
  // Collective. `transport` must outlive it.
  Pipe(const Axes& axes, Transport& transport);

  // Only starts. Call await_sent before writing to `bytes` again.
  void send(Direction direction, Memory bytes);
  void await_sent(Direction direction);
  void receive(Direction direction, Memory bytes);

  // The first stage and the last, in those two.
  Collectives& ends() const { return *ends_; }

 private:
  struct Connection {
    Collectives* out = nullptr;
    Collectives* in = nullptr;
    Request sent;
  };
  Connection& connection(Direction direction) { return directions_[static_cast<int>(direction)]; }

  std::array<Connection, 2> directions_;
  Collectives* ends_ = nullptr;
};

}  // namespace lockstep::comm
