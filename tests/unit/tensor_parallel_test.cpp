// Which part of a model each rank of a tensor group has.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "model/transformer.hpp"

namespace lockstep::model {
namespace {

Settings random_shape(std::mt19937& random) {
  const auto up_to = [&](Index most) { return 1 + static_cast<Index>(random() % most); };
  const Index kv_heads = up_to(6);
  static const Family kFamily = transformer("tiny", "Tiny");
  return {.family = &kFamily,
          .layers = 1,
          .hidden = up_to(9),
          .heads = kv_heads * up_to(3),
          .kv_heads = kv_heads,
          .head_size = up_to(5),
          .ffn_hidden = up_to(300),
          .sequence = 4,
          .max_positions = 4,
          .vocabulary = up_to(3000),
          .activation = random() % 2 == 0 ? Activation::swiglu : Activation::gelu_tanh,
          .tied = random() % 2 == 0};
}

// In pieces that end anywhere, as shards do.
void count_held(const Parameter& parameter, std::vector<int>& holders) {
  constexpr Index kPiece = 7;
  Index next = 0;
  for (Index piece = 0; piece < ceil_div(parameter.size(), kPiece); ++piece) {
    parameter.held.for_each_run(piece_of(parameter.size(), kPiece, piece), [&](Range run, Index first) {
      EXPECT_EQ(run.begin, next);
      next = run.end;
      for (Index element = first; element < first + run.size(); ++element) ++holders.at(element);
    });
  }
  EXPECT_EQ(next, parameter.size());
}

TEST(TensorParallel, OneRankOwnsEachElement) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 40; ++trial) {
    const Settings settings = random_shape(random);
    const int parts = 1 + static_cast<int>(random() % make_model(settings).tensor_limit.most);
    std::vector<std::vector<int>> holders;
    for (int part = 0; part < parts; ++part) {
      const ParameterList parameters =
          make_model(settings, {.tensor_ranks = {part, comm::Topology(parts, 1)}}).parameters;
      holders.resize(parameters.count());
      for (ParameterId id = 0; id < parameters.count(); ++id) {
        EXPECT_GT(parameters[id].size(), 0) << parameters[id].name;
        holders[id].resize(parameters[id].whole_size());
        if (!parameters[id].is_copy) count_held(parameters[id], holders[id]);
      }
    }
    for (const std::vector<int>& counts : holders)
      EXPECT_EQ(std::ranges::count(counts, 1), std::ssize(counts)) << "trial " << trial;
  }
}

TEST(TensorParallel, RanksDivideAllThatABlockKeeps) {
  static const Family kFamily = transformer("tiny", "Tiny");
  const Settings settings{.family = &kFamily,
                          .layers = 1,
                          .hidden = 1024,
                          .heads = 16,
                          .kv_heads = 16,
                          .head_size = 64,
                          .ffn_hidden = 4096,
                          .sequence = 2048,
                          .max_positions = 2048,
                          .vocabulary = 100,
                          .norm_placement = NormPlacement::both};
  const auto kept = [&](int parts) {
    const Footprint block =
        make_model(settings, {.tensor_ranks = {0, comm::Topology(parts, 1)}}).units[1]->footprint();
    return static_cast<double>(block.output + block.saved);
  };
  EXPECT_NEAR(kept(4) / kept(1), 0.25, 0.005);
}

TEST(TensorParallel, DecodingCutsThroughAGroupOfHeads) {
  const Settings settings{.heads = 9, .kv_heads = 3, .head_size = 64};
  const auto heads = [&](int part, bool only_decodes) {
    const Heads some = TensorParallel({part, comm::Topology(2, 1)}, only_decodes).heads(settings);
    return std::vector{some.queries.begin, some.queries.end, some.kv.begin, some.kv.end};
  };
  EXPECT_EQ(heads(0, false), (std::vector<Index>{0, 6, 0, 2}));
  EXPECT_EQ(heads(1, false), (std::vector<Index>{6, 9, 2, 3}));
  EXPECT_EQ(heads(0, true), (std::vector<Index>{0, 5, 0, 2}));
  EXPECT_EQ(heads(1, true), (std::vector<Index>{5, 9, 1, 3}));
}

}  // namespace
}  // namespace lockstep::model
