#include "comm/protocol/engine.hpp"

#include <exception>

#include "comm/waiting.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::comm {

template <class Operands>
Request Engine::launch(const Operands& operands) {
  const Index number = in_flight_.end;
  if (in_flight_.size() == kMostInFlight) wait({in_flight_.begin}, "earlier messages");
  me_.readable[number % kMostInFlight] = false;
  task(number) = run(me_, number, operands);
  ++in_flight_.end;
  progress();
  return {number};
}

Request Engine::start(const ReadTerms& operands) { return launch(operands); }
Request Engine::start(const ExactReduceScatter& operands) { return launch(operands); }
Request Engine::start(const ReduceScatter& operands) { return launch(operands); }
Request Engine::start(const AllGather& operands) { return launch(operands); }
Request Engine::start(const Allreduce& operands) { return launch(operands); }
Request Engine::start(const Broadcast& operands) { return launch(operands); }
Request Engine::start(const SendReceive& operands) { return launch(operands); }

void Engine::move_bytes() {
  if (!in_flight_.empty() && me_.topology.nodes() > 1) me_.network->progress();
}

void Engine::progress() {
  // A task's kernels call the progress hook too, which leads back here.
  if (in_flight_.empty() || busy_) return;
  busy_ = true;
  move_bytes();
  for (Index number = in_flight_.begin; number < in_flight_.end; ++number) {
    if (me_.topology.nodes() > 1 && !has_ended(number - kMostOnNetwork)) break;
    if (task(number).advance() && number == in_flight_.begin) ++in_flight_.begin;
  }
  busy_ = false;
}

void Engine::wait(Request request, std::string_view awaited) {
  wait_until(awaited, [&] {
    progress();
    return has_ended(request.number);
  });
}

void Engine::wait_to_read(Request request, std::string_view awaited) {
  wait_until(awaited, [&] {
    progress();
    return has_ended(request.number) || me_.readable[request.number % kMostInFlight];
  });
}

void Engine::finish() {
  constexpr double kSecondsAfterAnError = 1;
  const bool failing = std::uncaught_exceptions() > 0;
  const Stopwatch waited;
  wait_until("the last messages", [&] {
    progress();
    return in_flight_.empty() || (failing && waited.seconds() > kSecondsAfterAnError);
  });
  in_flight_.begin = in_flight_.end;
}

}  // namespace lockstep::comm
