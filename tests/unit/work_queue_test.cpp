#include "infer/work_queue.hpp"

#include <gmock/gmock.h>

#include <array>
#include <deque>

namespace lockstep::infer {
namespace {

// Teams that finish a row every so many ticks, and ask after each.
TEST(WorkQueue, KeepsTheOrderAndASlowTeamHoldsNobodyUp) {
  constexpr Range kRows{4, 3000};
  constexpr Index kSamples = 3;
  Index prompt = kRows.begin / kSamples;
  Index written = kRows.begin;
  WorkQueue queue(
      {kRows, kSamples, /*teams=*/3, /*batch=*/4}, [&] { return std::to_string(prompt++); },
      [&](std::string_view row) { EXPECT_EQ(row, std::to_string(written++)); });
  constexpr std::array kTicksPerRow = {1, 1, 10};
  std::array<std::deque<Index>, 3> held;
  Index ticks = 0;
  for (; !queue.is_done() && ticks < 10'000; ++ticks) {
    for (int team = 0; team < 3; ++team) {
      if (ticks % kTicksPerRow[team] != 0) continue;
      if (!held[team].empty()) {
        queue.finish(held[team].front(), std::to_string(held[team].front()));
        held[team].pop_front();
      }
      for (const Task& task : queue.take(std::ssize(held[team]), /*recent=*/1)) {
        for (Index row = task.rows.begin; row < task.rows.end; ++row) {
          EXPECT_EQ(task.record, std::to_string(row / kSamples));
          held[team].push_back(row);
        }
      }
    }
  }
  EXPECT_EQ(written, kRows.end);
  EXPECT_LT(ticks, 1.1 * kRows.size() / 2.1);
}

TEST(WorkQueue, DividesLessThanABatchEvenly) {
  WorkQueue queue({{0, 8}, /*samples=*/8, /*teams=*/4, /*batch=*/16}, [] { return ""; }, {});
  for (int team = 0; team < 4; ++team) {
    const std::vector<Task> tasks = queue.take(0, 0);
    ASSERT_EQ(tasks.size(), 1);
    EXPECT_EQ(tasks[0].rows.size(), 2);
  }
}

}  // namespace
}  // namespace lockstep::infer
