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
  float sum = 0;
  for (Index first = 0; first < terms; first += 8) {
    const auto x = [&](Index i) { return first + i < terms ? term_of(precision, first + i, element) : 0; };
    sum = (((sum + x(0)) + x(1)) + (x(2) + x(3))) + ((x(4) + x(5)) + (x(6) + x(7)));
  }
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

TEST(Protocol, ReduceScatterAddsInTheOrderOfTheRanks) {
  in_every_layout([](const Trial& trial, ThreadRank& me) {
    const int rank = me.collectives.rank();
    const Tensor term = me.row(trial.precision, trial.length);
    const Vector<float> sum = vector_of<float>(me.allocate(4 * trial.parts()(rank).size()));
    const Memory inbox = me.allocate(inbox_bytes(trial.topology, rank, trial.parts(), trial.precision));
    fill(term, rank);
    me.collectives.wait(me.collectives.start(ReduceScatter{term, trial.parts(), sum, inbox}), "terms");
    const auto expected = [&](Index i) {
      return sum_of(trial.precision, trial.topology.ranks(), trial.bounds[rank] + i);
    };
    EXPECT_EQ(count_wrong(row_of(sum), expected), 0);
  });
}

TEST(Protocol, ANodesRanksReadTheTermsOfThoseThatHaveOne) {
  run_on_threads(Topology(4, 4), {}, [](ThreadRank& me) {
    const Tensor term = me.row(Precision::fp32, 1);
    for (const int contributors : {4, 0, 3}) {
      fill(term, me.collectives.rank(), contributors);
      std::vector<float> seen, expected;
      const auto read = [&](std::span<const std::byte* const> terms) {
        for (const std::byte* data : terms) seen.push_back(*reinterpret_cast<const float*>(data));
      };
      me.collectives.wait(me.collectives.start(ReadTerms{term, contributors, read}), "terms");
      expected.reserve(contributors);
      for (int rank = 0; rank < contributors; ++rank)
        expected.push_back(term_of(Precision::fp32, rank, contributors));
      EXPECT_EQ(seen, expected);
    }
  });
}

// Several at once, through an inbox that is far shorter than they are.
TEST(Protocol, ExactReduceScatterGivesEachOwnerItsSums) {
  for (int ranks = 2; ranks <= 11; ++ranks) {
    run_on_threads(Topology(ranks, 1), {.reduce = 20}, [&](ThreadRank& me) {
      constexpr Index kLength = 300;
      const auto word = [](Index rank, Index number, Index i) {
        return static_cast<ops::Word>(RandomKey(rank).at(number).at(i).bits());
      };
      const Partition parts = [&](int rank) { return share_of(kLength, ranks, rank, /*grain=*/40); };
      const Memory inbox = me.allocate(256);
      std::vector<std::pair<Request, Matrix<ops::Word>>> started;
      for (Index number = 0; number < 5; ++number) {
        const Tensor values = me.row(Precision::fp32, kLength);
        for (Index i = 0; i < kLength; ++i)
          values.as<ops::Word>()(0, i) = word(me.collectives.rank(), number, i);
        started.emplace_back(
            me.collectives.start(ExactReduceScatter{values, ops::Summand::word, parts, inbox}),
            values.as<ops::Word>());
      }
      for (const auto& [request, sums] : started) {
        me.collectives.wait(request, "sums");
        const Range mine = parts(me.collectives.rank());
        for (Index i = mine.begin; i < mine.end; ++i) {
          ops::Word expected = 0;
          for (int rank = 0; rank < ranks; ++rank) expected += word(rank, request.number, i);
          ASSERT_EQ(sums(0, i), expected) << ranks << " ranks";
        }
      }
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

TEST(Protocol, ASumAndAGatherSendEachElementOnceInLogarithmicallyFewMessages) {
  constexpr int kRanks = 32;
  constexpr Index kPart = 10;
  const Partition parts = [](int rank) { return piece_of(kRanks * kPart, kPart, rank); };
  const auto sent = run_on_threads(Topology(kRanks, 1), {}, [&](ThreadRank& me) {
    const Tensor values = me.row(Precision::fp32, kRanks * kPart);
    me.collectives.wait(
        me.collectives.start(ExactReduceScatter{values, ops::Summand::word, parts, me.allocate(4096)}),
        "sums");
    me.collectives.wait(
        me.collectives.start(AllGather{values.slice_cols(parts(me.collectives.rank())), values, parts}),
        "parts");
  });
  for (const auto& [bytes, messages] : sent) {
    EXPECT_EQ(bytes, 2 * (kRanks - 1) * kPart * 4);
    EXPECT_EQ(messages, 2 * 5);
  }
}

}  // namespace
}  // namespace lockstep::comm
