#include "train/stragglers.hpp"

#include <algorithm>

namespace lockstep::train {
namespace {

// A straggler takes this much longer than the median, in so many windows in a row, of at least that length.
constexpr double kSlowPace = 1.2;
constexpr Index kSlowWindows = 4;
constexpr double kLeastWindowSeconds = 1;

}  // namespace

void StragglerWatch::add_step(const engine::PhaseSeconds& phases, Index micro_batches) {
  const comm::Mesh& mesh = plan_.mesh;
  // A GPU's host times only the launches.
  if (plan_.target != ops::Target::cpu || mesh.data == 1) return;
  // An expert group works for as long as its first rank has micro-batches.
  const int first_replica = mesh.replica_of(ranks_.rank()) - mesh.expert_rank_of(ranks_.rank());
  window_.micro_batches += ceil_div(micro_batches - first_replica, mesh.data);
  window_.seconds +=
      phases[static_cast<int>(engine::Phase::forward)] + phases[static_cast<int>(engine::Phase::backward)];
  if (++steps_ < window_steps_) return;
  const std::vector<Window> windows = ranks_.all_gather(window_, "the others' timers");
  if (std::ranges::max(windows, {}, &Window::seconds).seconds < kLeastWindowSeconds) {
    window_steps_ += ceil_div(window_steps_, 2);
    return;
  }
  compare(windows);
  window_ = {};
  steps_ = 0;
}

void StragglerWatch::compare(const std::vector<Window>& windows) {
  const comm::Mesh& mesh = plan_.mesh;
  std::vector<int> stragglers;
  double worst = 0;
  for (int piece = 0; piece < mesh.tensor * mesh.pipeline; ++piece) {
    std::vector<int> peers;
    for (int replica = 0; replica < mesh.data; ++replica) {
      const int rank = mesh.rank_at(piece % mesh.tensor, replica, piece / mesh.tensor);
      if (windows[rank].micro_batches > 0) peers.push_back(rank);
    }
    std::ranges::sort(peers, {}, [&](int rank) { return windows[rank].pace(); });
    const double median = windows[peers[(peers.size() - 1) / 2]].pace();
    for (const int rank : peers) {
      Index& slow = slow_windows_[rank];
      if (slow == kSlowWindows) continue;  // it has been named
      slow = windows[rank].pace() > kSlowPace * median ? slow + 1 : 0;
      if (slow < kSlowWindows) continue;
      stragglers.push_back(rank);
      worst = std::max(worst, windows[rank].pace() / median);
    }
  }
  if (stragglers.empty()) return;
  std::ranges::sort(stragglers);
  log_.warning(
      "the job waits for {}, where a micro-batch steadily takes {:.1f} times as long as elsewhere; look for "
      "other processes there, or leave that node out",
      nodes_.describe(stragglers), worst);
}

}  // namespace lockstep::train
