#include "plan/placement.hpp"

#include <gmock/gmock.h>

#include <thread>

#include "ops/kernels.hpp"

namespace lockstep::plan {
namespace {

using Lists = std::vector<std::string>;

// Core c has the hardware threads c and c + cores, as Linux numbers them.
std::vector<Core> made_up_node(int cores, int domains, bool interleaved = false) {
  std::vector<Core> node;
  node.reserve(cores);
  for (int core = 0; core < cores; ++core)
    node.push_back(
        {Processors().set(core).set(core + cores), interleaved ? core % domains : core * domains / cores});
  return node;
}

std::vector<Processors> sets_of(const Lists& lists) {
  std::vector<Processors> sets;
  for (const std::string& list : lists) sets.push_back(parse_processors(list));
  return sets;
}

TEST(Placement, DividesTheCoresOnlyWhereTheBindingIsWrong) {
  struct Case {
    const char* name;
    Lists given;
    Lists expected;  // none: as given
    std::string unbound = "";
    std::string allowed = "0-15";
    bool interleaved = false;
  };
  const Lists sockets = {"0-3,8-11", "4-7,12-15"};
  for (const Case& one : std::vector<Case>{
           {"a good binding", sockets, {}},
           {"in another order", {sockets[1], sockets[0]}, {}},
           {"few cores by choice", {"0,8", "1,9"}, {}},
           {"unequal by choice", {"0,4", "1-3,5-7"}, {}},
           {"one rank", {"0-15"}, {}},
           {"unbound", {"0-15", "0-15"}, sockets},
           {"unbound, unevenly", {"0-7", "0-7", "0-7"}, {"0-1", "2-3", "5-6"}},
           {"odd cores in one socket", {"0-7", "0-7"}, {"0,2,4,6", "1,3,5,7"}, "", "0-15", true},
           {"more ranks than cores", {"0,8", "0,8"}, {}},
           {"on two threads of a core", {"0-3", "8-11"}, {"0-1,8-9", "2-3,10-11"}},
           {"Open MPI, a core each", {"0,8", "1,9"}, sockets, "0-15"},
           {"Open MPI, one rank", {"0,8"}, {"0-15"}, "0-15"},
           {"Open MPI, in a part of the node", {"0", "1"}, {"0-1", "2-3"}, "0-15", "0-3"},
           {"Open MPI, then taskset", {"0-1", "2-3"}, {}, "0-15"},
           {"Open MPI, sockets in turn", {"0-3", "4-7", "0-3", "4-7"}, {"0-1", "4-5", "2-3", "6-7"}, "0-7"},
           {"scattered", {"0-1,4-5", "2-3,6-7"}, {"0-3", "4-7"}},
           {"scattered, and confined", {"0-1,4-5", "2-3,6-7"}, {}, "", "0-1,4-5"}}) {
    std::vector<Binding> ranks;
    for (const Processors& given : sets_of(one.given))
      ranks.push_back({given, parse_processors(one.allowed), parse_processors(one.unbound)});
    Lists shares;
    for (const Processors& share : divide_cores(made_up_node(8, 2, one.interleaved), ranks))
      shares.push_back(format_processors(share));
    EXPECT_EQ(shares, one.expected.empty() ? one.given : one.expected) << one.name;
  }
}

TEST(Placement, ThreadsNeverOutnumberProcessors) {
  struct Case {
    Lists ranks;
    std::optional<int> asked;
    std::optional<double> quota;
    int threads;
  };
  for (const Case& one : std::vector<Case>{{{"0-3,8-11"}, {}, {}, 4},
                                           {{"0-3,8-11"}, 2, {}, 2},
                                           {{"0-3,8-11"}, 8, {}, 8},
                                           {{"0-3,8-11"}, 9, {}, 4},
                                           {{"0-5", "0-5", "0-5"}, 6, {}, 2},
                                           {{"0", "0"}, {}, {}, 1},
                                           {{"0-3", "4-7"}, {}, 4.5, 2},
                                           {{"0-3", "4-7"}, 4, 6, 3}}) {
    EXPECT_EQ(count_threads(made_up_node(8, 2), sets_of(one.ranks), 0, one.asked, one.quota).threads,
              one.threads)
        << one.ranks.front() << " asked " << one.asked.value_or(0);
  }
}

TEST(Placement, ARankTakesTheGpuNearItsCores) {
  struct Case {
    Lists ranks;
    Lists gpus;
    std::vector<int> expected;
  };
  const Lists polaris = {"24-31", "16-23", "8-15", "0-7"};
  const Lists two_a_socket = {"0-15", "0-15", "16-31", "16-31"};
  for (const Case& one : std::vector<Case>{
           {{"0-7", "8-15", "16-23", "24-31"}, polaris, {3, 2, 1, 0}},
           {{"0-3", "4-7", "8-11", "12-15", "16", "17", "24", "25"}, polaris, {3, 3, 2, 2, 1, 1, 0, 0}},
           {{"0", "1", "8", "24"}, polaris, {3, 1, 2, 0}},
           {{"0-7", "16-23", "8-15", "24-31"}, two_a_socket, {0, 2, 1, 3}},
           {{"0", "1", "2", "3"}, two_a_socket, {0, 1, 2, 3}},
           {{"0", "1", "2"}, {"", ""}, {0, 1, 0}}}) {
    EXPECT_EQ(assign_gpus(sets_of(one.ranks), sets_of(one.gpus)), one.expected);
  }
}

TEST(Peak, IsNotLoweredByOtherWork) {
  const auto measure = [] {
    return ops::measure_peak(ops::widest_instruction_set(), 0.04, ops::Timing::fastest);
  };
  const std::optional<double> quiet = measure();
  if (!quiet) GTEST_SKIP() << "the portable kernels have no peak";
  std::vector<std::jthread> rivals(8 * affinity_of().count());
  for (std::jthread& rival : rivals) {
    rival = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) continue;
    });
  }
  EXPECT_GT(measure().value(), 0.4 * *quiet);
}

}  // namespace
}  // namespace lockstep::plan
