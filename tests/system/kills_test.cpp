#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <thread>

#include "batch/scheduler.hpp"
#include "core/random.hpp"
#include "core/stopwatch.hpp"
#include "support/endless_run.hpp"
#include "support/random_layout.hpp"

namespace lockstep::testing {
namespace {

bool holds_part_of_a_save(const std::filesystem::path& checkpoints) {
  std::error_code missing;
  return std::ranges::any_of(std::filesystem::directory_iterator(checkpoints, missing),
                             [](const auto& file) { return file.path().extension() == ".partial"; });
}

// Every step is saved, so that most moments are in a save.
TEST(Kills, AtRandomMomentsLeaveTheBitsOfAnUnbrokenRun) {
  const Index kills = batch::number_in_environment("LOCKSTEP_TEST_KILLS").value_or(12);
  const EndlessRun run;
  const Words model = {"--model.heads=8"};
  double start_up = 0.2;
  Index early = 0;
  Index in_saves = 0;
  for (Index kill = 0; kill < kills; ++kill) {
    const auto draw = [&](std::string_view what, int choices) {
      return static_cast<int>(RandomKey(4).at(kill).at(what).bits() % choices);
    };
    const RandomLayout layout(RandomKey(4).at(kill), /*most_ranks=*/kill % 4 == 0 ? 8 : 4, /*most_stages=*/3);
    const int ranks = layout.launch.ranks;
    const Index before = run.steps();
    const Stopwatch age;
    Process job = run.launch(ranks, model + layout.overrides + Words{"--run.save_every=1", "--run.keep=1"});
    std::vector<pid_t> victims(ranks);
    for (int rank = 0; rank < ranks; ++rank) victims[rank] = run.process_of(rank);
    if (draw("one rank or all", 2) == 0) victims = {victims[draw("victim", ranks)]};

    const bool while_starting = draw("when", 3) == 0;
    if (!while_starting) {
      run.await_step_after(std::max<Index>(before, 2));  // by step 3, one save is whole
      start_up = age.seconds();
    }
    const double span = while_starting ? start_up : 0.05;
    std::this_thread::sleep_for(std::chrono::duration<double>(span * draw("delay", 1000) / 1000));
    for (const pid_t victim : victims) ::kill(victim, SIGKILL);

    const Outcome outcome = job.wait();
    // A kill must never look like damage, which would be survived but reported.
    ASSERT_THAT(outcome.err, ::testing::Not(::testing::HasSubstr("lockstep: warning"))) << "kill " << kill;
    ASSERT_NE(outcome.status, 2) << "kill " << kill << ": " << outcome.err;
    early += while_starting ? 1 : 0;
    in_saves += !while_starting && holds_part_of_a_save(run.scratch() / "run/checkpoints") ? 1 : 0;
  }

  const std::string steps = fmt::format("--train.steps={}", run.steps() + 3);
  const Outcome last = run.train("run", model + Words{steps, "--run.keep=3"}, {.ranks = 2});
  ASSERT_EQ(run.status("run"), "finished") << last.err;
  ASSERT_EQ(run.train("unbroken", model + Words{steps}).status, 0);
  EXPECT_EQ(run.difference("run", "unbroken"), "");
  EXPECT_GE(run.checkpoints("run").size(), 2) << "the last job had nothing to resume from";
  fmt::print("{} kills over {} steps: {} aimed at the start, and {} of the rest left half a checkpoint\n",
             kills, run.steps(), early, in_saves);
}

}  // namespace
}  // namespace lockstep::testing
