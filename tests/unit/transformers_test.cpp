// A tiny model of each family against values from transformers, which
// `tools/reference transformers` wrote.
#include <functional>
#include <numeric>

#include "engine/engine.hpp"
#include "input/parameters.hpp"
#include "interchange/directory.hpp"
#include "kernel_fixture.hpp"
#include "model/family.hpp"
#include "support/model_files.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using interchange::SavedModel;

constexpr Index kSamples = 2;
constexpr Index kSequence = 19;

std::vector<float> floats_of(const SavedModel& saved, const model::Parameter& parameter) {
  std::vector<float> values(parameter.size());
  saved.read(parameter.name, {0, parameter.size()}, Precision::fp32,
             reinterpret_cast<std::byte*>(values.data()));
  return values;
}

// Device memory that lasts as long as this does.
class Pool {
 public:
  Memory bytes(Index count) { return allocations_.emplace_back("test", count).memory(); }
  template <class T>
  Vector<T> copy_of(const std::vector<T>& host) {
    const Vector<T> device = vector_of<T>(bytes(host.size() * sizeof(T)));
    ops::copy_to_device(host.data(), device);
    return device;
  }

 private:
  std::vector<ops::Allocation> allocations_;
};

// Sample v has the target v at every position, so the losses are the negated logits, less their log-sum-exp.
//   result: [vocabulary, sequence]
std::vector<float> loss_of_every_target(const SavedModel& saved, const std::vector<float>& tokens,
                                        const ops::Kernels& kernels) {
  model::Settings settings = saved.settings();
  settings.sequence = kSequence;
  const model::Model model = model::make_model(settings, {.micro_batch = settings.vocabulary});
  Pool pool;
  std::vector<Tensor> weights;
  for (model::ParameterId id = 0; id < model.parameters.count(); ++id) {
    const model::Parameter& parameter = model.parameters[id];
    weights.push_back(
        dense_tensor(reinterpret_cast<std::byte*>(pool.copy_of(floats_of(saved, parameter)).data),
                     Precision::fp32, parameter.rows(), parameter.size() / parameter.rows()));
  }
  std::vector<float> losses(settings.vocabulary * kSequence);
  const auto ids = [&](const std::function<Index(Index)>& id_of_token) {
    std::vector<std::int32_t> all(losses.size());
    for (Index t = 0; t < std::ssize(all); ++t) all[t] = static_cast<std::int32_t>(id_of_token(t));
    return pool.copy_of(all);
  };
  const model::MicroBatch batch{.fields = {ids([&](Index t) { return std::lround(tokens[t % kSequence]); }),
                                           ids([](Index t) { return t / kSequence; }),
                                           ids([](Index t) { return t % kSequence; }),
                                           ids([](Index /*t*/) { return 0; }),
                                           {},
                                           ids([](Index /*t*/) { return kSequence; })},
                                .metrics = {pool.copy_of(losses).data, 1, std::ssize(losses)}};
  Memory input;
  for (const auto& unit : model.units) {
    const model::Footprint footprint = unit->footprint();
    const Memory output = pool.bytes(footprint.output);
    unit->forward({.kernels = kernels,
                   .batch = batch,
                   .weights = weights,
                   .input = input,
                   .output = output,
                   .saved = pool.bytes(footprint.saved),
                   .scratch = pool.bytes(footprint.forward_scratch)});
    input = output;
  }
  ops::copy_to_host(batch.metric(0), losses.data());
  return losses;
}

using Transformers = EachBackEnd;
LOCKSTEP_FOR_EACH_BACK_END(Transformers);

TEST_P(Transformers, AgreesOnLogits) {
  for (const std::string& name : kRecordedModels) {
    const SavedModel saved = interchange::open_directory(recorded_model(name));
    const RawTensors outputs = read_tensors(recorded_model(name) / "outputs.safetensors");
    const std::vector<float> logits = outputs.at("logits").floats();
    const Index vocabulary = saved.settings().vocabulary;
    std::vector<double> expected(logits.size());
    for (Index t = 0; t < kSequence; ++t) {
      double sum = 0;
      for (Index v = 0; v < vocabulary; ++v) sum += std::exp(double{logits[t * vocabulary + v]});
      for (Index v = 0; v < vocabulary; ++v)
        expected[v * kSequence + t] = std::log(sum) - logits[t * vocabulary + v];
    }
    EXPECT_LT(relative_error(loss_of_every_target(saved, outputs.at("tokens").floats(), kernels()), expected),
              2e-6)
        << name;
  }
}

void expect_gradients_and_losses(const ops::Kernels& kernels, const std::string& name,
                                 const char* gradients_file, Index steps,
                                 std::vector<std::string> keys = {}) {
  SCOPED_TRACE(name);
  const SavedModel saved = interchange::open_directory(recorded_model(name));
  const Scratch as_model;
  fs::copy(saved.path / "config.json", as_model.path());
  fs::copy(saved.path / gradients_file, as_model / "model.safetensors");
  const SavedModel gradients = interchange::open_directory(as_model.path());
  const RawTensors outputs = read_tensors(saved.path / "outputs.safetensors");
  const std::vector<float> recorded = outputs.at("tokens").floats();
  const std::vector<std::int32_t> tokens(recorded.begin(), recorded.end());

  // The first moment after one update is a tenth of the gradient.
  keys.insert(keys.end(),
              {"--model.from=saved", "--model.sequence=19", "--data.path=unused", "--train.steps=4",
               "--train.global_batch=2", "--optimizer.lr=1e-2", "--optimizer.schedule=constant",
               "--optimizer.warmup_steps=0", "--optimizer.beta1=0.9", "--optimizer.beta2=0.999",
               "--optimizer.epsilon=1e-3", "--optimizer.weight_decay=0", "--optimizer.clip=0"});
  const Job job = input::Parameters("", "test", keys, [&](const Job& /*job*/) { return saved.shape; }).job();
  const comm::Communicator self = comm::Communicator::self();
  const plan::Plan plan(job, 1, 0);
  engine::PhaseClock clock;
  engine::Engine engine(self, job, plan, kernels, clock);
  const std::vector<zero::OwnedPart> parts = engine.state().owned_parts();
  for (const zero::OwnedPart& part : parts)
    part.weights.write(0, floats_of(saved, plan.model.parameters[part.parameter]));

  const engine::ReadSample read = [&](Index number, const data::Sample& sample) {
    sample.fill(std::span(tokens).subspan(number * (kSequence + 1), kSequence + 1));
  };
  const engine::Gradient gradient = engine.compute_gradient(read, {0, kSamples});
  const std::vector<float> losses = outputs.at("losses").floats();
  EXPECT_NEAR(gradient.loss / losses.at(0), 1, 5e-7);
  engine.update(gradient, {});
  ASSERT_EQ(parts.size(), gradients.weights.size());
  for (const zero::OwnedPart& part : parts) {
    const model::Parameter& parameter = plan.model.parameters[part.parameter];
    std::vector<float> actual(parameter.size());
    part.moments[0].read(0, actual);
    for (float& value : actual) value *= 10;
    // An expert's may come from one token, and be small beside its layer's grids.
    EXPECT_LT(relative_error(actual, floats_of(gradients, parameter)), parameter.expert ? 5e-5 : 1e-5)
        << parameter.name;
  }
  for (Index step = 1; step < steps; ++step) {
    const engine::Gradient next = engine.compute_gradient(read, {0, kSamples});
    EXPECT_NEAR(next.loss / losses[step], 1, 1e-5) << "step " << step;
    engine.update(next, {step, step * kSamples});
  }
}

TEST_P(Transformers, AgreesOnEveryGradientAndOnTheLossesOfSeveralSteps) {
  for (const std::string& name : kRecordedModels)
    expect_gradients_and_losses(kernels(), name, "gradients.safetensors", 4);
}

TEST_P(Transformers, AgreesOnTheGradientsOfTheRoutersLosses) {
  expect_gradients_and_losses(kernels(), "mixtral", "balanced-gradients.safetensors", 1,
                              {"--train.micro_batch=2", "--train.balance_loss=0.5",
                               "--train.balance_over=model", "--train.router_z_loss=0.25"});
}

}  // namespace
}  // namespace lockstep::testing
