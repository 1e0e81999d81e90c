#include "comm/pipe.hpp"

namespace lockstep::comm {
namespace {

// In a pair, the earlier stage is rank 0.
Broadcast stage_message(Direction direction, Memory bytes) {
  return {dense_tensor(bytes.data, Precision::fp32, 1, bytes.size / Index{sizeof(float)}),
          direction == Direction::forward ? 0 : 1};
}

}  // namespace

Pipe::Pipe(const Axes& axes, Transport& transport) {
  const Communicator& stages = axes.pipeline();
  if (stages.size() == 1) return;
  for (const int parity : {0, 1}) {
    const Communicator pair = stages.split((stages.rank() + parity) / 2);
    if (pair.size() == 1) continue;
    Collectives* const forward = &transport.collectives(pair);
    Collectives* const backward = &transport.collectives(pair);
    (pair.is_root() ? connection(Direction::forward).out : connection(Direction::forward).in) = forward;
    (pair.is_root() ? connection(Direction::backward).in : connection(Direction::backward).out) = backward;
  }
  const bool at_an_end = stages.rank() == 0 || stages.rank() == stages.size() - 1;
  const Communicator ends = stages.split(at_an_end ? 0 : 1);
  if (at_an_end) ends_ = &transport.collectives(ends);
}

void Pipe::send(Direction direction, Memory bytes) {
  connection(direction).sent = connection(direction).out->start(stage_message(direction, bytes));
}

void Pipe::await_sent(Direction direction) {
  connection(direction).out->wait(connection(direction).sent, direction == Direction::forward
                                                                  ? "the next stage to take its activations"
                                                                  : "the stage before to take its gradients");
}

void Pipe::receive(Direction direction, Memory bytes) {
  Collectives& pair = *connection(direction).in;
  pair.wait(pair.start(stage_message(direction, bytes)), direction == Direction::forward
                                                             ? "activations from the stage before"
                                                             : "gradients from the next stage");
}

}  // namespace lockstep::comm
