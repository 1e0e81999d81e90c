#include "infer/teams.hpp"

#include <fmt/core.h>

#include <chrono>
#include <csignal>
#include <limits>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "comm/mailbox.hpp"
#include "comm/waiting.hpp"
#include "core/stopwatch.hpp"
#include "infer/reply_line.hpp"

namespace lockstep {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Range, begin, end)
}

namespace lockstep::infer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Task, rows, record)

namespace {

// After each pass a team's ranks vote, and the largest wins: 0, or NSIG * rank + a signal, or the leader's
// end.
constexpr Index kEnd = std::numeric_limits<Index>::max();

Index vote(const comm::Communicator& team, Index mine) { return team.max(mine, "the team's next pass"); }

Index noted_signal(int rank) {
  const int signal = batch::received_stop_signal();
  return signal == 0 ? 0 : Index{NSIG} * rank + signal;
}

// From a leader to rank 0.
struct Report {
  std::vector<std::pair<Index, std::string>> rows;
  Index unfinished = 0;
  Index signal = 0;  // the team's vote
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, rows, unfinished, signal)

struct Answer {
  std::vector<Task> tasks;
  bool is_last = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answer, tasks, is_last)

std::string pack(const nlohmann::json& message) {
  std::string bytes;
  nlohmann::json::to_msgpack(message, bytes);
  return bytes;
}

template <class Message>
std::optional<Message> poll(comm::Mailbox& mailbox) {
  const std::optional<std::string> bytes = mailbox.poll();
  return bytes ? std::optional(nlohmann::json::from_msgpack(*bytes).get<Message>()) : std::nullopt;
}

// A leader's work on its tasks.
class Leader {
 public:
  Leader(const comm::Communicator& team, int rank, Decoder& decoder, const Prompting& prompting, Tally& tally)
      : team_(team),
        rank_(rank),
        decoder_(decoder),
        prompting_(prompting),
        tally_(tally),
        batcher_(decoder, prompting.tokenizer, tally.rates) {}

  void take(const std::vector<Task>& tasks) {
    for (const Task& task : tasks) {
      Prompt prompt = parse_prompt(prompting_, task.record);
      for (Index row = task.rows.begin; row < task.rows.end; ++row) {
        prompt.request.sample = row % prompting_.samples.value_or(1);
        if (!prompt.error.empty()) {
          report_.rows.emplace_back(row, error_line(prompting_, prompt));
        } else {
          columns_[row] = prompt.columns;
          batcher_.add(row, prompt.request);
        }
      }
    }
  }

  // Makes a pass, or else rests for a moment. Returns the seconds.
  double work() {
    const Stopwatch watch;
    if (batcher_.unfinished() > 0 && report_.signal == 0) {
      for (const auto& [row, request, reply] : batcher_.step()) {
        if (reply.ending == Ending::context) ++tally_.cut_short;
        report_.rows.emplace_back(row,
                                  reply_line(prompting_, request, reply, columns_.extract(row).mapped()));
      }
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      if (comm::hang_check != nullptr) comm::hang_check("more prompts, or the end", /*seconds_waited=*/0);
    }
    decoder_.dismiss();
    report_.signal = vote(team_, noted_signal(rank_));
    return watch.seconds();
  }

  // Of what has happened since the last.
  Report report() { return {std::exchange(report_.rows, {}), batcher_.unfinished(), report_.signal}; }

 private:
  const comm::Communicator& team_;
  int rank_;
  Decoder& decoder_;
  const Prompting& prompting_;
  Tally& tally_;
  Batcher batcher_;
  std::map<Index, std::string> columns_;  // of the unfinished rows
  Report report_;
};

void lead(const comm::Communicator& leaders, Leader& leader) {
  comm::Mailbox mailbox(leaders, 0);
  for (mailbox.send(pack(leader.report()));; leader.work()) {
    const std::optional<Answer> answer = poll<Answer>(mailbox);
    if (!answer) continue;
    if (answer->is_last) return;
    leader.take(answer->tasks);
    mailbox.send(pack(leader.report()));
  }
}

std::optional<batch::Stop> lead_and_coordinate(const comm::Communicator& leaders, Leader& leader,
                                               const Coordinator& coordinator) {
  WorkQueue& queue = coordinator.queue;
  std::optional<batch::Stop> stop;
  const auto answer = [&](Report report) -> Answer {
    for (auto& [row, line] : report.rows) queue.finish(row, std::move(line));
    if (report.signal != 0 && !stop) {
      stop = {.by_user = false,
              .reason = fmt::format("rank {} received {}", report.signal / NSIG,
                                    batch::stop_signal_name(static_cast<int>(report.signal % NSIG)))};
    }
    if (stop || queue.is_done()) return {.is_last = true};
    return {queue.take(report.unfinished, std::ssize(report.rows))};
  };
  std::list<comm::Mailbox> others;
  for (int other = 1; other < leaders.size(); ++other) others.emplace_back(leaders, other);
  std::list<comm::Mailbox> dismissed;
  // Returns whether the other had reported.
  const auto serve = [&](std::list<comm::Mailbox>::iterator other) {
    std::optional<Report> report = poll<Report>(*other);
    if (!report) return false;
    const Answer to_other = answer(*std::move(report));
    other->send(pack(to_other));
    if (to_other.is_last) dismissed.splice(dismissed.end(), others, other);
    return true;
  };
  const auto serve_all = [&](bool waits) {
    for (auto next = others.begin(); next != others.end();) {
      const auto other = next++;
      if (waits) comm::wait_until("the other teams' rows", [&] { return serve(other); });
      if (!waits) serve(other);
    }
  };

  // All have work before this rank's first pass.
  serve_all(/*waits=*/true);
  for (Answer own; !(own = answer(leader.report())).is_last;) {
    leader.take(own.tasks);
    const double seconds = leader.work();
    serve_all(/*waits=*/false);
    if (!stop) stop = coordinator.should_stop(seconds);
  }
  serve_all(/*waits=*/true);
  return queue.is_done() ? std::nullopt : stop;
}

Tally sum_of(const std::vector<Tally>& teams) {
  Tally sum;
  for (const Tally& team : teams) {
    sum.cut_short += team.cut_short;
    sum.rates.reused += team.rates.reused;
    for (Rate Rates::*const kind : {&Rates::prompt, &Rates::decode}) {
      const Rate& more = team.rates.*kind;
      Rate& all = sum.rates.*kind;
      if (more.tokens == 0) continue;
      const double per_second = all.per_second() + more.per_second();
      all.tokens += more.tokens;
      all.seconds = static_cast<double>(all.tokens) / per_second;
    }
  }
  return sum;
}

}  // namespace

Outcome answer_in_teams(const comm::Communicator& ranks, const comm::Communicator& team, Decoder& decoder,
                        const Prompting& prompting, const std::optional<Coordinator>& coordinator) {
  const comm::Communicator leaders = ranks.split(team.is_root() ? 0 : 1);
  Outcome outcome;
  if (team.is_root()) {
    Leader leader(team, ranks.rank(), decoder, prompting, outcome.tally);
    if (coordinator) {
      outcome.stop = lead_and_coordinate(leaders, leader, *coordinator);
    } else {
      lead(leaders, leader);
    }
    decoder.dismiss();
    vote(team, kEnd);
  } else {
    for (decoder.follow(); vote(team, noted_signal(ranks.rank())) != kEnd;) decoder.follow();
  }
  outcome.tally = sum_of(ranks.all_gather(outcome.tally, "the other teams to end"));
  return outcome;
}

}  // namespace lockstep::infer
