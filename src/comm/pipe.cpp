#include "comm/pipe.hpp"

namespace lockstep::comm {
namespace {

// In a pair, the earlier stage is rank 0.
Broadcast handover(Way way, Memory bytes) {
  return {dense_tensor(bytes.data, Precision::fp32, 1, bytes.size / Index{sizeof(float)}),
          way == Way::forward ? 0 : 1};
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
    (pair.is_root() ? going(Way::forward).out : going(Way::forward).in) = forward;
    (pair.is_root() ? going(Way::backward).in : going(Way::backward).out) = backward;
  }
  const bool at_an_end = stages.rank() == 0 || stages.rank() == stages.size() - 1;
  const Communicator ends = stages.split(at_an_end ? 0 : 1);
  if (at_an_end) ends_ = &transport.collectives(ends);
}

void Pipe::send(Way way, Memory bytes) { going(way).sent = going(way).out->start(handover(way, bytes)); }

void Pipe::await_sent(Way way) {
  going(way).out->wait(going(way).sent, way == Way::forward ? "the next stage to take its activations"
                                                            : "the stage before to take its gradients");
}

void Pipe::receive(Way way, Memory bytes) {
  Collectives& pair = *going(way).in;
  pair.wait(pair.start(handover(way, bytes)),
            way == Way::forward ? "activations from the stage before" : "gradients from the next stage");
}

}  // namespace lockstep::comm
