// The model's keys, and what they make.
#include "model/family.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <numeric>

#include "core/error.hpp"
#include "engine/engine.hpp"
#include "input/parameters.hpp"
#include "interchange/config.hpp"
#include "kernel_fixture.hpp"
#include "model/transformer.hpp"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kInput = R"([model]
layers = 1
hidden = 24
heads = 4
sequence = 9
vocabulary = 11
[data]
path = unused
[train]
steps = 1
global_batch = 2
micro_batch = 2
[optimizer]
lr = 1e-3
clip = 0
)";

using Keys = std::vector<std::string>;  // of [model]

Job job_with(Keys keys) {
  for (std::string& key : keys) key.insert(0, "--model.");
  return input::Parameters(kInput, "a.ini", keys).job();
}

model::Model model_with(const Keys& keys) { return model::make_model(job_with(keys).model); }

std::vector<std::string> tensors_of(const Keys& keys, std::string_view ending = "") {
  const model::ParameterList parameters = model_with(keys).parameters;
  std::vector<std::string> tensors;
  for (model::ParameterId id = 0; id < parameters.count(); ++id) {
    if (parameters[id].name.ends_with(ending))
      tensors.push_back(fmt::format("{} {}", parameters[id].name, fmt::join(parameters[id].shape, "x")));
  }
  return tensors;
}

TEST(Model, HasTheTensorsOfItsSettings) {
  EXPECT_THAT(tensors_of({"family=llama", "kv_heads=2", "head_size=4"}),
              ElementsAre("embedding.tokens 11x24", "layers.0.attention_norm.weight 24",
                          "layers.0.attention.qkv.weight 32x24", "layers.0.attention.out.weight 24x16",
                          "layers.0.mlp_norm.weight 24", "layers.0.mlp.gate.weight 64x24",
                          "layers.0.mlp.up.weight 64x24", "layers.0.mlp.down.weight 24x64",
                          "final_norm.weight 24", "output.weight 11x24"));
  EXPECT_THAT(tensors_of({"family=llama", "tied=true"}, "output.weight"), ElementsAre());
  EXPECT_THAT(tensors_of({"max_positions=20"}, "positions"), ElementsAre("embedding.positions 20x24"));

  const auto biases = [](const std::string& which) {
    return tensors_of({"family=llama", "biases=" + which}, "bias");
  };
  EXPECT_THAT(biases("qkv"), ElementsAre("layers.0.attention.qkv.bias 72"));
  EXPECT_THAT(biases("attention"),
              ElementsAre("layers.0.attention.qkv.bias 72", "layers.0.attention.out.bias 24"));
  EXPECT_THAT(biases("mlp"), ElementsAre("layers.0.mlp.gate.bias 64", "layers.0.mlp.up.bias 64",
                                         "layers.0.mlp.down.bias 24"));
  EXPECT_EQ(biases("all").size(), 5);
}

TEST(Model, CountsAPublishedShapeAsItsAuthorsDo) {
  const Keys qwen = {"family=llama",     "layers=24",         "hidden=896",   "heads=14",
                     "kv_heads=2",       "ffn_hidden=4864",   "biases=qkv",   "tied=true",
                     "rotary_theta=1e6", "vocabulary=151936", "sequence=1024"};
  const model::Model model = model_with(qwen);
  EXPECT_EQ(model.parameters.elements(), 494'032'768);

  double matrices = 0;
  for (model::ParameterId id = 0; id < model.parameters.count(); ++id)
    matrices += model.parameters[id].shape.size() == 2 ? model.parameters[id].size() : 0;
  EXPECT_EQ(model.flops_per_token, 6 * (matrices + 24 * 1024 * 896));

  const model::Settings settings = job_with(qwen).model;
  EXPECT_THAT(settings.family->describe_shape(settings), HasSubstr("14 heads (2 for keys and values)"));
  EXPECT_EQ(settings.family->describe_layers(settings),
            "RMS norm, rotary positions (theta 1000000), SwiGLU of width 4864, QKV biases, tied output");
  const model::Settings gemma = job_with({"family=gemma3_text"}).model;
  EXPECT_THAT(gemma.family->describe_layers(gemma), HasSubstr("a window of 4096 (theta 10000 there)"));
}

TEST(Model, AFamilyGivesDefaultsAndGoesByTransformersNameToo) {
  EXPECT_EQ(tensors_of({"family=qwen2"}), tensors_of({"family=llama", "biases=qkv"}));
  EXPECT_EQ(job_with({"family=gpt2"}).model.family->name, "gpt");
}

TEST(Model, AFamilysMistakesAreNamedBeforeAnyWork) {
  model::Settings settings = job_with({"family=llama"}).model;
  model::Family family = *settings.family;
  settings.family = &family;
  const auto is_named = [](const char* words) {
    return ::testing::ThrowsMessage<std::logic_error>(HasSubstr(words));
  };
  family.layer = [](const model::Builder& builder, const std::string& name, Index /*number*/) {
    model::Branches branches;
    for (int twice = 0; twice < 2; ++twice)
      branches.push_back(std::make_unique<model::Mlp>(builder, name + ".mlp"));
    return branches;
  };
  EXPECT_THAT([&] { model::make_model(settings); }, is_named("two tensors named layers.0.mlp_norm.weight"));
  // Its tensors have Llama's names, but transformers would compute other blocks.
  EXPECT_THAT([&] { interchange::write_config({.settings = settings}, Precision::fp32); },
              ::testing::ThrowsMessage<InputError>(HasSubstr("has no architecture")));
  family.layer = family.architecture.layer;
  settings.ffn_hidden = 0;
  EXPECT_THAT([&] { model::make_model(settings); }, is_named("an empty tensor layers.0.mlp.gate.weight"));
  EXPECT_THAT([&] { settings.own("model.width"); }, is_named("not among its keys"));
}

TEST(Model, RefusesKeysThatDoNotGoTogether) {
  const std::vector<std::pair<Keys, std::string>> mistakes = {
      {{"kv_heads=3"}, "model.kv_heads = 3 does not divide model.heads = 4; use one of 1, 2, 4"},
      {{"heads=5"}, "or set model.head_size"},
      {{"head_size=100000"}, "use at most 32768"},
      {{"max_positions=8"}, "a.ini:5: model.sequence = 9 is longer than model.max_positions = 8"},
      {{"rotary_theta=5e5"}, "model.rotary_theta = 5e5 has no effect on learned positions"},
      {{"family=llama", "heads=8"}, "model.head_size = 3 (the default) is odd"},
      {{"family=llama", "rotary_share=0.1"}, "model.rotary_share = 0.1 leaves 0"},
      {{"family=llama", "head_size=514"}, "from 2 to 512"},
      {{"family=llama", "rotary_low_frequency=4"}, "is not above model.rotary_low_frequency = 4"},
      {{"family=llama", "window_layers=1,0"},
       "is only for models with a window; remove it, or change model.window"},
      {{"family=gemma2", "window_layers=0"}, "set model.window = 0 instead"},
      {{"family=llama", "yarn_beta_fast=3"}, "is only for yarn; remove it, or change model.rotary_scaling"},
      {{"family=llama", "rotary_scaling=yarn"}, "needs model.rotary_original_positions"},
      {{"family=llama", "head_size=4", "rotary_scaling=longrope", "rotary_original_positions=4",
        "longrope_short=1,2", "longrope_long=1"},
       "has 1 numbers; give one for each of the 2 pairs"},
      {{"family=bert"}, "use convnet, gemma2, gemma3_text, gpt, gpt_neox, gpt_oss, granite, granitemoe,"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { job_with(mistake.first); },
                ::testing::ThrowsMessage<InputError>(HasSubstr(mistake.second)));
  }
  EXPECT_EQ(job_with({"heads=5", "head_size=4"}).model.query_width(), 20);
}

// Two samples of two documents each, whose first targets do not count.
void read_documents(Index number, const data::Sample& sample) {
  for (Index t = 0; t < std::ssize(sample.inputs); ++t) {
    sample.first_visible[t] = t < 4 + number ? 0 : 4 + number;
    sample.positions[t] = t - sample.first_visible[t];
    sample.inputs[t] = RandomKey(number).at(t).bits() % 11;
    sample.targets[t] = sample.positions[t] == 0 ? data::kNoTarget : RandomKey(number).at(t + 1).bits() % 11;
  }
}

// A step along a tensor's gradient must change the loss by the gradient's norm times the step's length.
void expect_gradients_to_be_slopes(const Keys& keys) {
  SCOPED_TRACE(fmt::to_string(fmt::join(keys, " ")));
  const Job job = job_with(keys);
  const auto kernels = ops::make_kernels(ops::widest_instruction_set());
  const comm::Communicator self = comm::Communicator::self();
  const plan::Plan plan(job, 1, 0);
  engine::PhaseClock clock;
  engine::Engine engine(self, job, plan, *kernels, clock);
  engine.state().initialise(RandomKey(4));
  const std::vector<zero::OwnedPart> parts = engine.state().owned_parts();

  std::vector<std::vector<float>> weights(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) weights[i] = on_host(parts[i].weights);
  engine.compute_gradient(read_documents, {0, 2});  // leaves the buffers dirty
  engine.update(engine.compute_gradient(read_documents, {0, 2}), {0, 0});
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i].weights.write(0, weights[i]);

  for (std::size_t i = 0; i < parts.size(); ++i) {
    // After one update, the first moment is the gradient times 1 - beta1.
    const std::vector<float> moment = on_host(parts[i].moments[0]);
    const double length = std::sqrt(std::inner_product(moment.begin(), moment.end(), moment.begin(), 0.0));
    const auto loss_at = [&](double step) {
      std::vector<float> moved = weights[i];
      for (std::size_t j = 0; j < moved.size(); ++j) moved[j] += step * moment[j] / length;
      parts[i].weights.write(0, moved);
      return engine.evaluate(read_documents, {0, 2}).mean();
    };
    const double slope = (loss_at(0.01) - loss_at(-0.01)) / 0.02;
    EXPECT_NEAR(slope * (1 - job.optimizer.beta1) / length, 1, 2e-3)
        << plan.model.parameters[parts[i].parameter].name;
    loss_at(0);
  }
}

TEST(Model, MixturesOfTheFamiliesHaveTheGradientsOfTheirLoss) {
  expect_gradients_to_be_slopes({"init_std=0.2", "max_positions=30", "tied=false", "activation=squared-relu",
                                 "head_size=3", "kv_heads=1", "biases=none"});
  expect_gradients_to_be_slopes(
      {"init_std=0.2", "positions=rotary", "rotary_share=0.5", "head_size=8", "activation=gelu", "norm=rms"});
  expect_gradients_to_be_slopes(
      {"init_std=0.2", "family=llama", "norm=layer", "tied=true", "biases=attention", "kv_heads=2"});
}

}  // namespace
}  // namespace lockstep::testing
