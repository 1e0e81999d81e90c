#include "batch/signals.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "comm/world.hpp"
#include "core/interruption.hpp"

namespace lockstep::batch {
namespace {

struct Signal {
  int number;
  std::string_view name;
};

constexpr std::array<Signal, 6> kStopSignals = {{{SIGUSR1, "SIGUSR1"},
                                                 {SIGUSR2, "SIGUSR2"},
                                                 {SIGTERM, "SIGTERM"},
                                                 {SIGINT, "SIGINT"},
                                                 {SIGHUP, "SIGHUP"},
                                                 {SIGXCPU, "SIGXCPU"}}};

std::atomic<int> received = 0;
std::atomic<bool> is_first_rank = true;
std::atomic<bool> catches_interrupts = false;
sigset_t ignored_at_start;

void note_ignored_signals(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  sigemptyset(&ignored_at_start);
  for (const Signal& signal : kStopSignals) {
    struct sigaction action = {};
    sigaction(signal.number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) sigaddset(&ignored_at_start, signal.number);
  }
}

// Runs before the libraries' constructors, since UCX's takes HUP for itself even under nohup.
[[gnu::used, gnu::section(".preinit_array")]] auto* const kBeforeLibraries = &note_ignored_signals;

[[noreturn]] void end_by(int signal) {
  begin_interruption();
  if (is_first_rank) {
    if (::isatty(STDERR_FILENO) != 0) std::fputc('\n', stderr);  // after ^C, or a progress bar
    comm::print_error(fmt::format("interrupted by {}; the output is incomplete", stop_signal_name(signal)));
  } else {
    std::this_thread::sleep_for(std::chrono::seconds(2));
  }
  // A shell leaves its loop at Ctrl-C only if the command has died of it.
  if (signal == SIGINT) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    std::signal(SIGINT, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
    std::raise(SIGINT);
  }
  std::_Exit(128 + signal);
}

}  // namespace

void hold_stop_signals() {
  sigset_t set;
  sigemptyset(&set);
  for (const Signal& signal : kStopSignals) {
    sigaddset(&set, signal.number);
    // For a program that this one becomes.
    if (sigismember(&ignored_at_start, signal.number) == 1) std::signal(signal.number, SIG_IGN);
  }
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void answer_stop_signals(OnSignal answer) {
  sigset_t set;
  sigemptyset(&set);
  for (const Signal& signal : kStopSignals) {
    // A job script ignores signals so that its launcher survives them, and a run must still pause.
    const bool always = answer == OnSignal::pause && signal.number != SIGHUP;
    if (always || sigismember(&ignored_at_start, signal.number) != 1) sigaddset(&set, signal.number);
  }
  std::thread([set, answer] {
    for (int signal = 0; sigwait(&set, &signal) == 0;) {
      if (answer == OnSignal::end && !(signal == SIGINT && catches_interrupts)) end_by(signal);
      received = signal;
    }
  }).detach();
}

void catch_interrupts() { catches_interrupts = true; }

bool take_interrupt() { return received.exchange(0) == SIGINT; }

void let_first_rank_end_first() { is_first_rank = false; }

int received_stop_signal() { return received; }

std::string_view stop_signal_name(int number) {
  return std::ranges::find(kStopSignals, number, &Signal::number)->name;
}

}  // namespace lockstep::batch
