#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "core/error.hpp"
#include "input/parameters.hpp"
#include "kernel_suite.hpp"
#include "plan/plan.hpp"

namespace lockstep::testing {
namespace {

// As torch.optim.Muon has it, with match_rms_adamw.
Doubles muon_direction(Doubles x, Index steps) {
  const auto plus = [](double a, const Doubles& first, double b, const Doubles& second) {
    return tabulate(first.rows, first.cols,
                    [&](Index i, Index j) { return a * first(i, j) + b * second(i, j); });
  };
  x = plus(1 / std::sqrt(std::inner_product(x.values.begin(), x.values.end(), x.values.begin(), 0.0)), x, 0,
           x);
  for (Index step = 0; step < steps; ++step) {
    const Doubles gram = multiply(x, transpose(x));
    x = plus(3.4445, x, 1, multiply(plus(-4.775, gram, 2.0315, multiply(gram, gram)), x));
  }
  return plus(0.2 * std::sqrt(std::max(x.rows, x.cols)), x, 0, x);
}

Doubles newton_schulz(const ops::Kernels& kernels, const Doubles& x, Index steps, Precision precision) {
  const ops::Allocation memory("test", 4 << 20);
  model::Arena arena({1, 1, precision, kernels.target()}, memory.memory());
  const optim::NewtonSchulz iteration({steps}, x.rows, x.cols, arena);
  const OnDevice matrix(x);
  kernels.convert(matrix, iteration.matrix());
  iteration.run(kernels);
  kernels.convert(iteration.matrix(), matrix);
  return matrix.read();
}

TEST_P(Kernel, NewtonSchulzFollowsItsDefinition) {
  if (precision == Precision::fp16) GTEST_SKIP() << "an fp16 run iterates in fp32";
  for (const auto& [rows, cols, steps] : {std::array<Index, 3>{19, 45, 5}, {45, 19, 10}, {1, 9, 2}}) {
    const Doubles x = random(rows, cols, 1e-5);
    EXPECT_LT(
        relative_error(newton_schulz(kernels(), x, steps, precision).values, muon_direction(x, steps).values),
        precision == Precision::bf16 ? 0.1 : 1e-4);
  }
  EXPECT_THAT(newton_schulz(kernels(), {5, 7}, 5, precision).values, ::testing::Each(0));
}

// A few large singular values, so that the part of the Gram matrix beyond its diagonal counts.
TEST(Muon, MirrorsTheProductsOfLargeMatrices) {
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  std::mt19937 generator(3);
  const Doubles x = multiply(random_matrix(generator, 385, 3), random_matrix(generator, 3, 390));
  const Doubles expected = muon_direction(x, 1);
  EXPECT_LT(relative_error(newton_schulz(*kernels, x, 1, Precision::fp32).values, expected.values), 1e-5);
  EXPECT_LT(relative_error(transpose(newton_schulz(*kernels, transpose(x), 1, Precision::fp32)).values,
                           expected.values),
            1e-5);
}

Job muon_job(const std::string& input, std::vector<std::string> overrides = {}) {
  const std::string path = LOCKSTEP_SOURCE_DIR "/inputs/" + input;
  overrides.emplace_back("--optimizer.type=muon");
  return input::Parameters(input::read_parameter_file(path), path, overrides).job();
}

// 12 layers, each with 4 matrices of 768 x 768 and 2 of 768 x 3072.
TEST(Muon, SharesItsWorkEvenlyAndNeedsNoMoreMemoryOnMoreRanks) {
  const Index alone = plan::Plan(muon_job("gpt2-124m.ini"), 1, 0).muon.workspace_bytes();
  for (const auto& [data, tensor, turns] :
       {std::array{1, 1, 72}, {3, 1, 24}, {2, 2, 18}, {36, 1, 2}, {250, 4, 1}}) {
    const plan::Plan plan(muon_job("gpt2-124m.ini", {"--parallel.tensor=" + std::to_string(tensor)}),
                          data * tensor, 0);
    Index count = 0;
    for (const zero::MuonPlan::Batch& batch : plan.muon.batches()) {
      for (const zero::MuonPlan::Turn& turn : batch.turns) {
        std::set<std::pair<int, int>> owners;
        for (Index map = 0; map < std::ssize(turn.maps); ++map)
          owners.emplace(turn.owner(map).data, turn.owner(map).tensor);
        EXPECT_EQ(owners.size(), turn.maps.size());
        if (turns > 2) {
          EXPECT_EQ(turn.maps.front().rows * turn.maps.front().cols,
                    turn.maps.back().rows * turn.maps.back().cols);
        }
        ++count;
      }
    }
    EXPECT_EQ(count, turns) << data;
    EXPECT_LT(plan.muon.workspace_bytes(), alone * (tensor > 1 ? 1.25 : 1.01)) << data;
  }
}

TEST(Muon, KeepsOneMomentOfItsMatrices) {
  const plan::Plan plan(muon_job("gpt2-124m.ini"), 1, 0);
  EXPECT_EQ(plan.memory().moments, 8 * plan.model.parameters.elements() - Index{4} * 12 * 12 * 768 * 768);
}

TEST(Muon, TakesAdaptersAndFusedMatricesApart) {
  const plan::Plan plan(muon_job("llama-small.ini", {"--lora.rank=4", "--lora.targets=q_proj,v_proj"}), 1, 0);
  std::vector<std::pair<Index, Index>> shapes;
  for (const zero::MuonPlan::Turn& turn : plan.muon.batches().front().turns)
    shapes.emplace_back(turn.maps.front().rows, turn.maps.front().cols);
  EXPECT_EQ(shapes, (decltype(shapes){{4, 256}, {4, 256}, {256, 4}, {128, 4}}));
}

TEST(Muon, AndPatternsAreRefusedWhereTheyFindNothing) {
  for (const auto& [flag, problem] : {std::pair{"--model.freeze=layers", "this run trains none"},
                                      {"--optimizer.lr_factors=embeding=2", "matches no tensor"},
                                      {"--optimizer.weight_decays=layers.4=0", "matches no tensor"}}) {
    const Job job = muon_job("small.ini", {flag});
    EXPECT_THAT([&] { plan::Plan(job, 1, 0); },
                ::testing::ThrowsMessage<SettingError>(::testing::HasSubstr(problem)));
  }
  const Job frozen = muon_job("small.ini", {"--model.freeze=layers.0", "--optimizer.lr_factors=layers.0=2"});
  EXPECT_THAT([&] { plan::Plan(frozen, 1, 0); },
              ::testing::ThrowsMessage<SettingError>(::testing::HasSubstr("only frozen tensors")));
}

}  // namespace
}  // namespace lockstep::testing
