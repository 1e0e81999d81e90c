#include "batch/signals.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

namespace lockstep::batch {
namespace {

struct Signal {
  int number;
  std::string_view name;
};

constexpr std::array<Signal, 4> kStopSignals = {
    {{SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}}};

std::atomic<int> received = 0;

void change_mask(int how) {
  sigset_t set;
  sigemptyset(&set);
  for (const Signal& signal : kStopSignals) sigaddset(&set, signal.number);
  pthread_sigmask(how, &set, nullptr);
}

}  // namespace

void hold_stop_signals() { change_mask(SIG_BLOCK); }

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int number) { received = number; };
  action.sa_flags = SA_RESTART;  // a write to a checkpoint must not fail with EINTR
  sigemptyset(&action.sa_mask);
  for (const Signal& signal : kStopSignals) sigaction(signal.number, &action, nullptr);
  change_mask(SIG_UNBLOCK);
}

int received_stop_signal() { return received; }

std::string_view stop_signal_name(int number) {
  return std::ranges::find(kStopSignals, number, &Signal::number)->name;
}

}  // namespace lockstep::batch
