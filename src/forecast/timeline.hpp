#pragma once

#include <array>
#include <deque>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/index.hpp"

namespace lockstep::forecast {

// What a step's time goes to. Messages and disks count only for as long as they hold the rank up.
enum class Part { forward, backward, tensor, expert, pipeline, gather, reduce, update, offload };

constexpr std::array<std::string_view, 9> kPartNames = {"forward", "backward", "tensor", "expert", "pipeline",
                                                        "gather",  "reduce",   "update", "offload"};

// What bytes travel on, while the rank may compute.
enum class Channel { network, link, pcie, disk };

constexpr std::array<std::string_view, 4> kChannelNames = {"network", "link", "pcie", "disk"};

// Of one rank.
struct Cost {
  std::array<double, kPartNames.size()> seconds{};
  std::array<double, kChannelNames.size()> bytes{};
  double all_to_all_bytes = 0;  // the part of those that is the experts' tokens

  double& operator[](Part part) { return seconds[static_cast<int>(part)]; }
  double operator[](Part part) const { return seconds[static_cast<int>(part)]; }
  double total() const { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

  void add(const Cost& other, double times = 1) {
    for (std::size_t i = 0; i < seconds.size(); ++i) seconds[i] += times * other.seconds[i];
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] += times * other.bytes[i];
    all_to_all_bytes += times * other.all_to_all_bytes;
  }
};

// One rank's share of a collective, or of a move to or from where state is offloaded.
struct Transfer {
  struct Load {
    double bytes = 0;
    double seconds = 0;
  };

  double work = 0;     // seconds that no computation can hide: sums, copies, and waiting in lockstep
  double latency = 0;  // in all, beside the time on its busiest channel
  double kernels = 0;  // how many must end before it can, if the rank goes on computing
  double streams = 1;  // so many of its queue wait out their latencies together
  std::array<Load, kChannelNames.size()> loads{};

  Load& operator[](Channel channel) { return loads[static_cast<int>(channel)]; }
  // The two, one after the other.
  Transfer& operator+=(const Transfer& next);
};

// The transfers in one queue follow each other. The first three are the values of zero::Level.
enum class Queue { replicas, group, node, tensor, expert, pipeline, offload, count };

// Stands for a transfer that has been started. The default one has arrived.
struct Request {
  Queue queue{};
  Index number = -1;
};

// A rank's clock. Transfers go on while it runs, and those of different queues share the channels.
class Timeline {
 public:
  // One kernel, and more time before it ends.
  void compute(Part part, double seconds);
  void prolong(Part part, double seconds);
  // Work between which messages are looked after often.
  void spend(Part part, double seconds);

  Request start(Part part, Queue queue, const Transfer& transfer);
  void wait(Part part, Request request);
  void finish(Part part, Queue queue, const Transfer& transfer) { wait(part, start(part, queue, transfer)); }

  // Since the last call.
  Cost take_cost() { return std::exchange(cost_, {}); }

 private:
  struct Underway {
    double seconds_left;  // if it had the channels to itself
    double seconds_a_kernel;
    std::size_t channel;  // its busiest
    double demand;        // the share of its time in which it uses that
  };
  struct Fifo {
    std::deque<Underway> transfers;
    Index arrived = 0;
    double kernels_left = 0;  // of the one that is running
  };

  void allow_kernels(double kernels);
  // Until a transfer ends or stalls, but at most `seconds`. Returns how long that is.
  double advance(double seconds);

  std::array<Fifo, static_cast<int>(Queue::count)> queues_;
  Cost cost_;
};

}  // namespace lockstep::forecast
