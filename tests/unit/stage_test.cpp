#include "plan/stage.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/random.hpp"

namespace lockstep::plan {
namespace {

double cost_of(std::span<const double> costs) { return std::accumulate(costs.begin(), costs.end(), 0.0); }

// Over every way to cut.
double cheapest_dearest(std::span<const double> costs, int stages) {
  if (stages == 1) return cost_of(costs);
  double best = std::numeric_limits<double>::infinity();
  for (std::size_t first = 1; first + stages - 1 <= costs.size(); ++first) {
    best = std::min(
        best, std::max(cost_of(costs.first(first)), cheapest_dearest(costs.subspan(first), stages - 1)));
  }
  return best;
}

TEST(Stages, AreAsEvenAsAnyCut) {
  for (Index trial = 0; trial < 300; ++trial) {
    const RandomKey key = RandomKey(3).at(trial);
    std::vector<double> costs(1 + key.at("units").bits() % 9);
    for (Index unit = 0; unit < std::ssize(costs); ++unit)
      costs[unit] = static_cast<double>(key.at(unit).bits() % 7);
    const int stages = static_cast<int>(1 + key.at("stages").bits() % costs.size());
    Index end = 0;
    double dearest = 0;
    for (const Range units : balance(costs, stages)) {
      ASSERT_EQ(units.begin, end);
      ASSERT_FALSE(units.empty());
      end = units.end;
      dearest = std::max(dearest, cost_of(std::span(costs).subspan(units.begin, units.size())));
    }
    EXPECT_EQ(end, std::ssize(costs));
    EXPECT_EQ(dearest, cheapest_dearest(costs, stages)) << "trial " << trial;
  }
}

// A head that costs three layers, and a dear one that leaves the other stages with slack.
TEST(Stages, ShareTheSlack) {
  const auto sizes = [](double head, int stages) {
    std::vector<double> costs(14, 1);
    costs.front() = 0;
    costs.back() = head;
    std::vector<Index> units;
    for (const Range range : balance(costs, stages)) units.push_back(range.size());
    return units;
  };
  EXPECT_EQ(sizes(3, 3), (std::vector<Index>{6, 5, 3}));
  EXPECT_EQ(sizes(10, 4), (std::vector<Index>{5, 4, 4, 1}));
}

TEST(Mesh, KeepsTensorRanksOnANodeAndStagesApart) {
  const comm::Mesh mesh{.tensor = 2, .data = 4, .pipeline = 3};
  const comm::Topology all(24, 4);
  const int rank = mesh.rank_at(1, 2, 2);
  EXPECT_EQ(mesh.tensor_group(all, rank).rank, 1);
  EXPECT_EQ(mesh.tensor_group(all, rank).topology.nodes(), 1);
  EXPECT_EQ(mesh.data_group(all, rank).rank, 2);
  EXPECT_EQ(mesh.data_group(all, rank).topology.nodes(), 2);
  EXPECT_EQ(mesh.stage_pair(all, rank, 0).rank, 1);
  EXPECT_EQ(mesh.stage_pair(all, rank, 0).topology.nodes(), 2);
}

}  // namespace
}  // namespace lockstep::plan
