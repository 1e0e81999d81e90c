#pragma once

#include <array>

#include "comm/axes.hpp"
#include "comm/transport.hpp"

namespace lockstep::comm {

// Activations go forward, to the next stage, and their gradients backward.
enum class Way { forward, backward };

// A rank's connections to its counterparts in the neighbouring stages of a pipeline. Each way between two
// stages is a group of two ranks, so that neither way waits for the other. Buffers are the transport's.
class Pipe {
 public:
  // Collective. `transport` must outlive it.
  Pipe(const Axes& axes, Transport& transport);

  // Only starts. Call await_sent before writing to `bytes` again.
  void send(Way way, Memory bytes);
  void await_sent(Way way);
  void receive(Way way, Memory bytes);

  // The first stage and the last, in those two.
  Collectives& ends() const { return *ends_; }

 private:
  struct Connection {
    Collectives* out = nullptr;
    Collectives* in = nullptr;
    Ticket sent;
  };
  Connection& going(Way way) { return ways_[static_cast<int>(way)]; }

  std::array<Connection, 2> ways_;
  Collectives* ends_ = nullptr;
};

}  // namespace lockstep::comm
