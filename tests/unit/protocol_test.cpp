#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "core/random.hpp"
#include "thread_ranks.hpp"

namespace lockstep::comm {
namespace {

// Of many magnitudes, so that another order of summation gives other bits; and exact in the precision.
float term_of(Precision precision, Index term, Index element) {
  const std::uint64_t bits = RandomKey(term).at(element).bits();
  const float value =
      std::ldexp(static_cast<float>(bits % 2'000'003) - 1e6F, static_cast<int>(bits >> 60) - 28);
  return with_storage_type(precision, [&](auto real) -> float { return decltype(real)(value); });
}

float sum_of(Precision precision, Index terms, Index element) {
  float sum = term_of(precision, 0, element);
  for (Index term = 1; term < terms; ++term) sum += term_of(precision, term, element);
  return sum;
}

void fill(Tensor row, Index term, Index first = 0) {
  for (Index i = 0; i < row.cols; ++i)
    PlainArithmetic::store(term_of(row.precision, term, first + i), row, i);
}

template <class Expected>
Index count_wrong(ConstTensor row, const Expected& expected) {
  Index wrong = 0;
  for (Index i = 0; i < row.cols; ++i) {
    wrong += std::bit_cast<std::uint32_t>(PlainArithmetic::load(row, 0, i)) !=
             std::bit_cast<std::uint32_t>(expected(i));
  }
  return wrong;
}

struct Trial {
  Topology topology;
  Precision precision;
  Index length;
  std::vector<Index> bounds;  // uneven, and some parts are empty
  Buckets buckets;

  Partition parts() const {
    return [this](int rank) { return Range{bounds[rank], bounds[rank + 1]}; };
  }
};

// Calls work(trial, ThreadRank&) on one node, on lone ranks, on equal and unequal nodes, and on a host whose
// ranks do not follow each other.
template <class Work>
void in_every_layout(const Work& work) {
  const std::vector<std::vector<int>> layouts = {
      {0},          {0, 0},       {0, 0, 0},          {0, 0, 0, 0, 0, 0, 0, 0}, {0, 1, 2, 3, 4},
      {0, 0, 1, 1}, {0, 1, 1, 1}, {0, 0, 0, 1, 2, 2}, {0, 0, 1, 1, 0, 0, 2}};
  std::mt19937 random(8);
  for (const std::vector<int>& hosts : layouts) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      const std::array<Index, 4> lengths = {1, 67, 1001, hosts.size() < 4 ? 9001 : 300};
      Trial trial{Topology(hosts), precision, lengths[random() % 4], {0}};
      trial.buckets = {.reduce = 1 + trial.length / 7, .gather = 1 + trial.length / 5};
      for (std::size_t rank = 1; rank < hosts.size(); ++rank)
        trial.bounds.push_back(random() % 4 == 0 ? 0 : random() % trial.length);
      trial.bounds.push_back(trial.length);
      std::ranges::sort(trial.bounds);
      run_on_threads(trial.topology, trial.buckets, [&](ThreadRank& me) {
        SCOPED_TRACE(::testing::PrintToString(hosts) + ", precision and length " +
                     ::testing::PrintToString(std::pair(static_cast<int>(precision), trial.length)));
        work(trial, me);
      });
    }
  }
}

// Two full rounds and a short one, through the same buffers.
Vector<float> reduce_in_rounds(const Trial& trial, ThreadRank& me, Order order, Index terms) {
  const int rank = me.collectives.rank();
  const int ranks = trial.topology.ranks();
  const Tensor term = me.row(trial.precision, trial.length);
  const Vector<float> sum = vector_of<float>(me.allocate(4 * trial.parts()(rank).size()));
  const Memory inbox = me.allocate(inbox_bytes(trial.topology, rank, trial.parts(), trial.precision, order));
  for (Index first = 0; first < terms; first += ranks) {
    fill(term, first + rank);
    const int contributors = static_cast<int>(std::min<Index>(ranks, terms - first));
    const ReduceScatter operands{term, contributors, trial.parts(), sum, first > 0, order, inbox};
    me.collectives.wait(me.collectives.start(operands), "terms");
  }
  return sum;
}

TEST(Protocol, ReduceScatterAddsInTheOrderOfTheTerms) {
  in_every_layout([](const Trial& trial, ThreadRank& me) {
    const Index ranks = trial.topology.ranks();
    const Index first = trial.bounds[me.collectives.rank()];
    for (const Index terms : {Index{1}, 2 * ranks + ceil_div(ranks, 2)}) {
      const Vector<float> sum = reduce_in_rounds(trial, me, Order::by_rank, terms);
      EXPECT_EQ(count_wrong(row_of(sum), [&](Index i) { return sum_of(trial.precision, terms, first + i); }),
                0);
    }
  });
}

TEST(Protocol, ReduceScatterInAnyOrderIsRightToRounding) {
  in_every_layout([](const Trial& trial, ThreadRank& me) {
    const Index terms = trial.topology.ranks() + 1;
    const Vector<float> sum = reduce_in_rounds(trial, me, Order::any, terms);
    for (Index i = 0; i < sum.size; ++i)
      ASSERT_NEAR(sum[i], sum_of(trial.precision, terms, trial.bounds[me.collectives.rank()] + i), 1e-4);
  });
}

TEST(Protocol, ReduceScatterTakesTheNormsOfEachTensorsBlocks) {
  constexpr Index kPart = 2 * ops::kBlock + 100;
  const std::array<Range, 2> tensors = {{{0, 30}, {64, kPart}}};
  const Partition parts = [](int rank) { return piece_of(4 * kPart, kPart, rank); };
  for (const int per_node : {1, 2, 4}) {
    const Topology topology(4, per_node);
    run_on_threads(topology, {.reduce = 3000}, [&](ThreadRank& me) {
      const int rank = me.collectives.rank();
      std::array<float, 4> squares{};
      const ReduceScatter operands{
          .term = me.row(Precision::fp32, 4 * kPart),
          .contributors = 4,
          .parts = parts,
          .sum = vector_of<float>(me.allocate(4 * kPart)),
          .inbox = me.allocate(inbox_bytes(topology, rank, parts, Precision::fp32, Order::by_rank)),
          .tensors = tensors,
          .block_squares = {squares.data(), 4}};
      std::fill_n(const_cast<float*>(operands.term.as<float>().data), 4 * kPart, 0.5F);
      me.collectives.wait(me.collectives.start(operands), "terms");
      EXPECT_EQ(squares, (std::array<float, 4>{4 * 30, 4 * ops::kBlock, 4 * ops::kBlock, 4 * 36}));
    });
  }
}

TEST(Protocol, AllreduceRoundsOnceAndGivesAllTheSameBits) {
  in_every_layout([](const Trial& trial, ThreadRank& me) {
    const int rank = me.collectives.rank();
    const Allreduce operands{me.row(trial.precision, trial.length),
                             me.allocate(scratch_bytes(trial.topology, rank, trial.length, trial.precision))};
    const auto rounded_sum = [&](Index i) {
      const float sum = sum_of(trial.precision, trial.topology.ranks(), i);
      return with_storage_type(trial.precision, [&](auto real) -> float { return decltype(real)(sum); });
    };
    for (int repeat = 0; repeat < 2; ++repeat) {
      fill(operands.values, rank);
      me.collectives.wait(me.collectives.start(operands), "sums");
      EXPECT_EQ(count_wrong(operands.values, rounded_sum), 0);
    }
  });
}

TEST(Protocol, AllGatherAndBroadcastReachEveryRank) {
  in_every_layout([](const Trial& trial, ThreadRank& me) {
    const int rank = me.collectives.rank();
    const Range part = trial.parts()(rank);
    const Tensor whole = me.row(trial.precision, trial.length);
    const auto count_not_from = [&](Index term) {
      return count_wrong(whole, [&](Index i) { return term_of(trial.precision, term, i); });
    };
    Index term = 100;
    for (const Tensor mine : {me.row(trial.precision, part.size()), whole.slice_cols(part)}) {
      fill(mine, ++term, part.begin);
      const Request gather = me.collectives.start(AllGather{mine, whole, trial.parts()});
      me.collectives.wait_to_read(gather, "parts");
      EXPECT_EQ(count_not_from(term), 0);
      me.collectives.wait(gather, "the others");
    }
    for (int root = 0; root < trial.topology.ranks(); root += 1 + root / 2) {
      fill(whole, rank);
      me.collectives.wait(me.collectives.start(Broadcast{whole, root}), "values");
      EXPECT_EQ(count_not_from(root), 0);
    }
  });
}

TEST(Protocol, MoreCollectivesThanNoticesCanBeStartedAndAwaitedInAnyOrder) {
  for (const int per_node : {1, 2, 4}) {
    const Topology topology(4, per_node);
    run_on_threads(topology, {}, [&](ThreadRank& me) {
      constexpr Index kLength = 200;
      const int rank = me.collectives.rank();
      std::vector<std::pair<Request, Tensor>> started;
      for (Index number = 0; number < 2 * kMostInFlight + 9; ++number) {
        const Allreduce operands{me.row(Precision::fp32, kLength),
                                 me.allocate(scratch_bytes(topology, rank, kLength, Precision::fp32))};
        fill(operands.values, rank, number);
        started.emplace_back(me.collectives.start(operands), operands.values);
      }
      std::ranges::shuffle(started, std::mt19937(rank));
      for (const auto& [request, values] : started) {
        me.collectives.wait(request, "sums");
        const Index first = request.number;
        EXPECT_EQ(count_wrong(values, [&](Index i) { return sum_of(Precision::fp32, 4, first + i); }), 0);
      }
    });
  }
}

TEST(Protocol, ANodesTrafficDoesNotGrowWithItsRanks) {
  constexpr Index kLength = 3 * 4 * 64;
  const auto traffic = [](int per_node) {
    const Topology topology(3 * per_node, per_node);
    return run_on_threads(topology, {}, [&](ThreadRank& me) {
      const Index scratch = scratch_bytes(topology, me.collectives.rank(), kLength, Precision::fp32);
      me.collectives.wait(
          me.collectives.start(Allreduce{me.row(Precision::fp32, kLength), me.allocate(scratch)}), "sums");
    });
  };
  // The running sum or two thirds of the total, and then the node's own third to both of the others.
  constexpr Index kThird = 4 * kLength / 3;
  const std::vector<Index> expected = {5 * kThird, 5 * kThird, 4 * kThird};
  EXPECT_EQ(traffic(2), expected);
  EXPECT_EQ(traffic(4), expected);
}

}  // namespace
}  // namespace lockstep::comm
