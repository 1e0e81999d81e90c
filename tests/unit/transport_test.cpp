#include "comm/transport.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace lockstep::comm {
namespace {

Communicator all_processes() {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  return Communicator(copy);
}

// Rank 0 has so large a number that a sum in 16 bits would lose the others' ones.
template <class Real>
void expect_sums_and_copies(Transport& transport, Collectives& group, Precision precision, float large) {
  constexpr Index kLength = 70'001;
  const int ranks = group.topology().ranks();
  const Tensor values =
      dense_tensor(transport.allocate("test", kLength * Index{sizeof(Real)}).data, precision, 1, kLength);
  const Memory scratch =
      transport.allocate("test", scratch_bytes(group.topology(), group.rank(), kLength, precision));
  const std::span<Real> numbers(values.as<Real>().data, kLength);
  std::ranges::fill(numbers, Real(group.rank() == 0 ? large : 1.0F));
  group.wait(group.start(Allreduce{values, scratch}), "sums");
  const float sum = Real(large + static_cast<float>(ranks - 1));
  EXPECT_TRUE(std::ranges::all_of(numbers, [sum](float value) { return value == sum; }));

  Real& last = numbers.back();
  last = Real(static_cast<float>(group.rank()));
  group.wait(group.start(Broadcast{values, ranks - 1}), "values");
  EXPECT_EQ(static_cast<float>(last), ranks - 1);
}

TEST(Transport, ServesEveryGroupAndPrecision) {
  const Communicator ranks = all_processes();
  const Communicator part = ranks.split(ranks.rank() % 2);
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  for (const int per_node : {1, 3, ranks.size()}) {
    Transport transport(ranks, Topology(ranks.size(), per_node), {.own = Index{8} << 20}, *kernels);
    for (const Communicator* members : {&ranks, &part}) {
      Collectives& group = transport.collectives(*members);
      expect_sums_and_copies<float>(transport, group, Precision::fp32, 256);
      expect_sums_and_copies<Bfloat16>(transport, group, Precision::bf16, 256);
      expect_sums_and_copies<Float16>(transport, group, Precision::fp16, 2048);
    }
  }
}

TEST(Transport, ServesEachPartOfTheModelItsOwnCommonMemory) {
  const Communicator ranks = all_processes();
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  const int part = ranks.rank() % 2;
  Transport transport(ranks, Topology(ranks.size(), ranks.size()),
                      {.own = 100, .common = 5000 + part, .part = part}, *kernels);
  std::ranges::fill_n(transport.allocate("test", 100).data, 100, std::byte{9});
  transport.common()[ranks.rank()] = std::byte{1};
  ranks.barrier("the marks");
  for (int rank = 0; rank < transport.common().size; ++rank)
    ASSERT_EQ(transport.common()[rank], std::byte(rank < ranks.size() && rank % 2 == part)) << rank;
}

TEST(Transport, ServesAWindowThatOutlivesItsCommunicator) {
  auto node = std::make_unique<Communicator>(all_processes());
  const Window window(*node, 100);
  if (node->is_root()) window.memory().data[99] = std::byte{7};
  node->barrier("the byte");
  node.reset();
  EXPECT_EQ(window.memory().data[99], std::byte{7});
}

TEST(Transport, AlsoOnFiveProcesses) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const testing::Outcome outcome =
      testing::Process({program, "--gtest_filter=Transport.Serves*"}, {.ranks = 5}).wait();
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

}  // namespace
}  // namespace lockstep::comm
