#include "forecast/timeline.hpp"

#include <algorithm>
#include <limits>

namespace lockstep::forecast {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

}  // namespace

Transfer& Transfer::operator+=(const Transfer& next) {
  work += next.work;
  latency += next.latency;
  kernels += next.kernels;
  for (std::size_t channel = 0; channel < loads.size(); ++channel) {
    loads[channel].bytes += next.loads[channel].bytes;
    loads[channel].seconds += next.loads[channel].seconds;
  }
  return *this;
}

void Timeline::allow_kernels(double kernels) {
  for (Fifo& queue : queues_) queue.kernels_left = kernels;
}

double Timeline::advance(double seconds) {
  const auto moves = [](const Fifo& queue) { return !queue.transfers.empty() && queue.kernels_left > 0; };
  std::array<double, kChannelNames.size()> demand{};
  for (const Fifo& queue : queues_) {
    if (moves(queue)) demand[queue.transfers.front().channel] += queue.transfers.front().demand;
  }
  const auto slowdown = [&](const Underway& first) { return std::max(demand[first.channel], 1.0); };
  const auto until_end = [&](const Underway& first) { return first.seconds_left * slowdown(first); };
  const auto until_stall = [&](const Fifo& queue) {
    return queue.kernels_left * queue.transfers.front().seconds_a_kernel * slowdown(queue.transfers.front());
  };
  for (const Fifo& queue : queues_) {
    if (moves(queue)) seconds = std::min({seconds, until_end(queue.transfers.front()), until_stall(queue)});
  }
  for (Fifo& queue : queues_) {
    if (!moves(queue)) continue;
    Underway& first = queue.transfers.front();
    const double done = seconds / slowdown(first);
    queue.kernels_left =
        seconds < until_stall(queue) ? queue.kernels_left - done / first.seconds_a_kernel : 0;
    if (seconds < until_end(first)) {
      first.seconds_left -= done;
    } else {
      queue.transfers.pop_front();
      ++queue.arrived;
    }
  }
  return seconds;
}

void Timeline::prolong(Part part, double seconds) {
  cost_[part] += seconds;
  while (seconds > 0) seconds -= advance(seconds);
}

void Timeline::compute(Part part, double seconds) {
  allow_kernels(1);
  prolong(part, seconds);
}

void Timeline::spend(Part part, double seconds) {
  allow_kernels(kUnlimited);
  prolong(part, seconds);
}

Request Timeline::start(Part part, Queue queue, const Transfer& transfer) {
  for (std::size_t channel = 0; channel < transfer.loads.size(); ++channel)
    cost_.bytes[channel] += transfer.loads[channel].bytes;
  for (const Transfer::Load& load : transfer.loads)
    cost_.all_to_all_bytes += queue == Queue::expert ? load.bytes : 0;
  const auto* const busiest = std::ranges::max_element(transfer.loads, {}, &Transfer::Load::seconds);
  Fifo& fifo = queues_[static_cast<int>(queue)];
  const double seconds =
      transfer.latency / (fifo.transfers.empty() ? 1 : transfer.streams) + busiest->seconds;
  Request request;
  if (seconds > 0) {
    request = {queue, fifo.arrived + std::ssize(fifo.transfers)};
    fifo.transfers.push_back({seconds, transfer.kernels > 0 ? seconds / transfer.kernels : kUnlimited,
                              static_cast<std::size_t>(busiest - transfer.loads.data()),
                              busiest->seconds / seconds});
  }
  spend(part, transfer.work);
  return request;
}

void Timeline::wait(Part part, Request request) {
  allow_kernels(kUnlimited);
  while (queues_[static_cast<int>(request.queue)].arrived <= request.number)
    cost_[part] += advance(kUnlimited);
}

}  // namespace lockstep::forecast
