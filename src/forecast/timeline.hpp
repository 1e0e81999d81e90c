#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <string_view>
#include <utility>

namespace lockstep::forecast {

// What a step's time goes to. Messages and disks count only for as long as they hold the rank up.
enum class Part { forward, backward, tensor, pipeline, gather, reduce, update, offload };

constexpr std::array<std::string_view, 8> kPartNames = {"forward", "backward", "tensor", "pipeline",
                                                        "gather",  "reduce",   "update", "offload"};

// What bytes travel on, while the rank may compute.
enum class Channel { network, link, pcie, disk };

constexpr std::array<std::string_view, 4> kChannelNames = {"network", "link", "pcie", "disk"};

// Of one rank.
struct Cost {
  std::array<double, kPartNames.size()> seconds{};
  std::array<double, kChannelNames.size()> bytes{};

  double& operator[](Part part) { return seconds[static_cast<int>(part)]; }
  double operator[](Part part) const { return seconds[static_cast<int>(part)]; }
  double total() const { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

  void add(const Cost& other, double times = 1) {
    for (std::size_t i = 0; i < seconds.size(); ++i) seconds[i] += times * other.seconds[i];
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] += times * other.bytes[i];
  }
};

// One rank's share of a collective, or of a move to or from where state is offloaded.
struct Transfer {
  struct Load {
    double bytes = 0;
    double seconds = 0;
  };

  double work = 0;  // seconds that no computation can hide: sums, copies, and waiting in lockstep
  std::array<Load, kChannelNames.size()> loads{};

  Load& operator[](Channel channel) { return loads[static_cast<int>(channel)]; }
  double seconds_on_channels() const { return std::ranges::max(loads, {}, &Load::seconds).seconds; }
};

// A rank's clock. Each channel carries one transfer at a time, in the order in which they were started.
class Timeline {
 public:
  void spend(Part part, double seconds) {
    now_ += seconds;
    cost_[part] += seconds;
  }
  void spend(const Cost& cost) {
    now_ += cost.total();
    cost_.add(cost);
  }

  // Returns when it will have arrived. It needs what arrives at `after`.
  double start(Part part, const Transfer& transfer, double after = 0) {
    double arrival = after;
    for (std::size_t channel = 0; channel < free_from_.size(); ++channel) {
      const Transfer::Load& load = transfer.loads[channel];
      cost_.bytes[channel] += load.bytes;
      if (load.seconds == 0) continue;
      free_from_[channel] = std::max({free_from_[channel], now_, after}) + load.seconds;
      arrival = std::max(arrival, free_from_[channel]);
    }
    spend(part, transfer.work);
    return arrival;
  }
  void wait(Part part, double arrival) { spend(part, std::max(0.0, arrival - now_)); }
  void finish(Part part, const Transfer& transfer) { wait(part, start(part, transfer)); }

  // Since the last call.
  Cost take_cost() { return std::exchange(cost_, {}); }

 private:
  double now_ = 0;
  std::array<double, kChannelNames.size()> free_from_{};
  Cost cost_;
};

}  // namespace lockstep::forecast
