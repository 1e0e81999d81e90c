#include "comm/watchdog.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <csignal>
#include <exception>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>
#include <utility>

#include "comm/world.hpp"
#include "core/host.hpp"
#include "core/interruption.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::comm {
namespace {

constexpr int kPollTag = 0;
constexpr int kAnswerTag = 1;
constexpr double kSecondsToAnswer = 3;
constexpr unsigned kSecondsForLastWords = 10;
constexpr std::size_t kMostRanksNamed = 8;

void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

// Ranks in containers share a kernel and perhaps a host name, but not their process ids.
std::size_t process_id_space() {
  std::string kernel;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> kernel;
  std::error_code error;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return kernel.empty() || error ? 0 : std::hash<std::string>{}(kernel + space);
}

}  // namespace

Watchdog::Watchdog(Communicator ranks) : ranks_(std::move(ranks)) {
  Process me = {.host = {}, .id_space = process_id_space(), .id = ::getpid()};
  host_name().copy(me.host.data(), me.host.size() - 1);
  processes_ = ranks_.all_gather(me, "the start of the job");
  for (int distance = 1; distance < ranks_.size() && me.id_space != 0 && !neighbour_; ++distance) {
    const int rank = (ranks_.rank() + distance) % ranks_.size();
    if (processes_[rank].id_space == me.id_space) neighbour_ = rank;
  }
}

void Watchdog::set_timeout(double seconds, std::function<void()> before_abort) {
  timeout_ = seconds;
  before_abort_ = std::move(before_abort);
}

void Watchdog::check(std::string_view awaited, double waited) const {
  check_neighbour(awaited);
  if (timeout_ <= 0) return;
  Answer answer{};
  awaited.copy(answer.data(), answer.size() - 1);
  Pending sent;
  if (answer_a_poll(answer, sent)) await_the_end(answer, sent);
  // Higher ranks are more patient, or thousands that began to wait together would all poll each other.
  if (waited > timeout_ + 0.25 * std::log2(1 + ranks_.rank())) poll_all_ranks(answer, waited);
}

// The run is not marked as failed: as after any kill, the next attempt may well succeed.
void Watchdog::check_neighbour(std::string_view awaited) const {
  if (!neighbour_ || ::kill(processes_[*neighbour_].id, 0) == 0 || errno != ESRCH) return;
  if (is_interrupted()) return;  // by the signal that has ended the neighbour
  print_error(
      fmt::format("{} has died, with rank {} waiting for {}. If it was killed, look for a lack of memory "
                  "in the scheduler's or the system's log",
                  name({*neighbour_}), ranks_.rank(), awaited));
  abort_job(1);
}

// Returns the rank that polls, if one does.
std::optional<int> Watchdog::answer_a_poll(const Answer& answer, Pending& sent) const {
  int called = 0;
  MPI_Status call;
  MPI_Iprobe(MPI_ANY_SOURCE, kPollTag, ranks_.handle(), &called, &call);
  if (called == 0) return std::nullopt;
  MPI_Recv(nullptr, 0, MPI_BYTE, call.MPI_SOURCE, kPollTag, ranks_.handle(), MPI_STATUS_IGNORE);
  ranks_.send(std::as_bytes(std::span(answer)), call.MPI_SOURCE, kAnswerTag, sent);
  return call.MPI_SOURCE;
}

void Watchdog::poll_all_ranks(const Answer& answer, double waited) const {
  std::vector<Answer> answers(ranks_.size());
  answers[ranks_.rank()] = answer;
  Pending messages;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (rank == ranks_.rank()) continue;
    ranks_.receive(std::as_writable_bytes(std::span(answers[rank])), rank, kAnswerTag, messages);
    MPI_Isend(nullptr, 0, MPI_BYTE, rank, kPollTag, ranks_.handle(), messages.add());
  }
  for (const Stopwatch calling; calling.seconds() < kSecondsToAnswer; nap()) {
    // Of several that poll, the lowest reports.
    const std::optional<int> rival = answer_a_poll(answer, messages);
    if (rival && *rival < ranks_.rank()) await_the_end(answer, messages);
    messages.test();
  }
  end_job(describe(answers, waited));
}

void Watchdog::await_the_end(const Answer& answer, Pending& sent) const {
  for (const Stopwatch waiting; waiting.seconds() < 3 * (kSecondsToAnswer + kSecondsForLastWords); nap()) {
    answer_a_poll(answer, sent);
    sent.test();
  }
  end_job(fmt::format("the job hangs, with {} waiting for {}", name({ranks_.rank()}), answer.data()));
}

std::string Watchdog::describe(const std::vector<Answer>& answers, double waited) const {
  std::vector<int> silent;
  std::map<std::string_view, std::vector<int>> waiting;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const std::string_view awaited = answers[rank].data();
    (awaited.empty() ? silent : waiting[awaited]).push_back(rank);
  }
  std::string text = silent.empty() ? "all ranks answer, yet their messages do not arrive"
                                    : name(silent) + (silent.size() == 1 ? " hangs" : " hang");
  for (const auto& [awaited, ranks] : waiting) {
    text += fmt::format("\n  waiting for {}: {}", awaited, name(ranks));
  }
  return text + fmt::format("\n  Gave up after {}. If the job was only slow, raise run.hang_timeout.",
                            format_duration(waited));
}

// "rank 2 on node17, rank 3 on node17 and 40 more"
std::string Watchdog::name(const std::vector<int>& ranks) const {
  std::vector<std::string> names;
  for (const int rank : std::span(ranks).first(std::min(ranks.size(), kMostRanksNamed))) {
    names.push_back(fmt::format("rank {} on {}", rank, processes_[rank].host.data()));
  }
  const std::size_t more = ranks.size() - names.size();
  return fmt::format("{}{}", fmt::join(names, ", "), more > 0 ? fmt::format(" and {} more", more) : "");
}

void Watchdog::end_job(const std::string& message) const {
  print_error(message);
  // What hangs may be the file system or the network. Then the alarm ends this rank, and so the job.
  ::alarm(kSecondsForLastWords);
  try {
    if (before_abort_) before_abort_();
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  abort_job(1);
}

}  // namespace lockstep::comm
