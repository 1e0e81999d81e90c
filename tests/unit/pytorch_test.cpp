// Ten steps against PyTorch's, which `tools/reference pytorch` recorded.
#include "engine/engine.hpp"
#include "input/parameters.hpp"
#include "kernel_fixture.hpp"
#include "support/hdf5_file.hpp"

namespace lockstep::testing {
namespace {

engine::ReadSample samples_of(const Hdf5File& reference, Index sequence, bool masked) {
  const auto mask = [&](const char* name) {
    return masked ? reference.integers(name) : std::vector<std::int32_t>{};
  };
  return [=, tokens = reference.integers("tokens"), targets = mask("targets"), positions = mask("positions"),
          first_visible = mask("first_visible")](Index number, const data::Sample& sample) {
    sample.fill(std::span(tokens).subspan(number * (sequence + 1), sequence + 1));
    if (!masked) return;
    std::copy_n(&targets[number * sequence], sequence, sample.targets.begin());
    std::copy_n(&positions[number * sequence], sequence, sample.positions.begin());
    std::copy_n(&first_visible[number * sequence], sequence, sample.first_visible.begin());
  };
}

engine::ReadSample images_of(const Hdf5File& reference) {
  return [pixels = reference.floats("pixels"), labels = reference.integers("labels")](
             Index number, const data::Sample& sample) {
    std::copy_n(&pixels[number * sample.pixels.size()], sample.pixels.size(), sample.pixels.begin());
    sample.targets[0] = labels[number];
  };
}

void expect_agreement(const ops::Kernels& kernels, const std::string& file, bool masked,
                      double gradient_error, double loss_error = 5e-7) {
  const Hdf5File reference(LOCKSTEP_SOURCE_DIR "/tests/data/" + file);
  const Job job = input::Parameters(reference.text("input"), "reference", {}).job();
  const engine::ReadSample read = job.model.family->data == model::DataKind::images
                                      ? images_of(reference)
                                      : samples_of(reference, job.model.sequence, masked);

  const comm::Communicator self = comm::Communicator::self();
  const plan::Plan plan(job, 1, 0);
  engine::PhaseClock clock;
  engine::Engine engine(self, job, plan, kernels, clock);
  const std::vector<zero::OwnedPart> parts = engine.state().owned_parts();
  const auto name = [&](const zero::OwnedPart& part) { return plan.model.parameters[part.parameter].name; };
  ASSERT_EQ(parts.size(), reference.names_in("initial").size());
  for (const zero::OwnedPart& part : parts) {
    const std::vector<float> initial = reference.floats("initial/" + name(part));
    ASSERT_EQ(std::ssize(initial), part.weights.size());
    part.weights.write(0, initial);
  }
  EXPECT_NEAR(engine.evaluate(read, {0, job.train.global_batch}).mean() / reference.floats("loss")[0], 1,
              loss_error);
  if (job.model.family->data == model::DataKind::images) {
    EXPECT_EQ(engine.evaluate(read, {0, job.train.steps * job.train.global_batch}).sums[1],
              reference.integers("hits")[0]);
  }

  ASSERT_EQ(job.train.steps, 10);
  for (Index step = 0; step < job.train.steps; ++step) {
    const Range samples{step * job.train.global_batch, (step + 1) * job.train.global_batch};
    const engine::Gradient gradient = engine.compute_gradient(read, samples);
    EXPECT_NEAR(gradient.loss / reference.floats("loss")[step], 1, loss_error) << step;
    EXPECT_NEAR(gradient.norm / reference.floats("grad_norm")[step], 1, 2e-6) << step;
    engine.update(gradient, {step, samples.begin});
    EXPECT_FLOAT_EQ(optim::learning_rate(job.optimizer, {step, samples.begin}), reference.floats("lr")[step])
        << step;
    if (step > 0) continue;
    // After one update, the first moment is the clipped gradient times 1 - beta1.
    const double factor =
        (1 - job.optimizer.beta1) * std::min(1.0, job.optimizer.clip / (gradient.norm + 1e-6));
    for (const zero::OwnedPart& part : parts) {
      std::vector<float> actual = on_host(part.moments[0]);
      for (float& value : actual) value /= factor;
      EXPECT_LT(relative_error(actual, reference.floats("gradient/" + name(part))), gradient_error)
          << name(part);
    }
  }
  for (const zero::OwnedPart& part : parts) {
    EXPECT_LT(relative_error(on_host(part.weights), reference.floats("final/" + name(part))), 2e-5)
        << name(part);
  }
}

void expect_same_updates(const ops::Kernels& kernels, const Hdf5File& reference, const std::string& optimizer,
                         double loss_error, double error) {
  const Job job = input::Parameters(reference.text(optimizer), "reference", {}).job();
  const engine::ReadSample read = samples_of(reference, job.model.sequence, /*masked=*/false);
  const std::string results = "optimizers/" + optimizer;

  const comm::Communicator self = comm::Communicator::self();
  const plan::Plan plan(job, 1, 0);
  engine::PhaseClock clock;
  engine::Engine engine(self, job, plan, kernels, clock);
  const std::vector<zero::OwnedPart> parts = engine.state().owned_parts();
  const auto name = [&](const zero::OwnedPart& part) { return plan.model.parameters[part.parameter].name; };
  for (const zero::OwnedPart& part : parts) part.weights.write(0, reference.floats("initial/" + name(part)));

  ASSERT_EQ(job.train.steps, 10);
  for (Index step = 0; step < job.train.steps; ++step) {
    const Range samples{step * job.train.global_batch, (step + 1) * job.train.global_batch};
    const engine::Gradient gradient = engine.compute_gradient(read, samples);
    EXPECT_NEAR(gradient.loss / reference.floats(results + "/loss")[step], 1, loss_error) << step;
    engine.update(gradient, {step, samples.begin});
  }
  // How far the weights have moved is judged, since SGD changes them little.
  std::vector<double> actual, expected;
  for (const zero::OwnedPart& part : parts) {
    const std::vector<float> initial = reference.floats("initial/" + name(part));
    const std::vector<float> ours = on_host(part.weights);
    const std::vector<float> theirs = reference.floats(results + "/final/" + name(part));
    for (Index i = 0; i < std::ssize(initial); ++i) {
      // The keys' bias has a true gradient of zero, so a rule that normalises follows rounding errors there.
      if (name(part).ends_with("qkv.bias") && i / job.model.hidden == 1) continue;
      actual.push_back(ours[i] - initial[i]);
      expected.push_back(theirs[i] - initial[i]);
    }
  }
  EXPECT_LT(relative_error(actual, expected), error);
}

using PyTorch = EachBackEnd;
LOCKSTEP_FOR_EACH_BACK_END(PyTorch);

TEST_P(PyTorch, AgreesOnLossesGradientsAndWeights) {
  expect_agreement(kernels(), "gpt-reference.h5", /*masked=*/false, 3e-6);
}

// This reference has rounding errors of its own: transformers keeps norms and angles in fp32.
TEST_P(PyTorch, AgreesOnALlamaWithPackedDocuments) {
  expect_agreement(kernels(), "llama-reference.h5", /*masked=*/true, 6e-6);
}

// A loss is the mean of four here, and of hundreds above.
TEST_P(PyTorch, AgreesOnAConvnet) {
  expect_agreement(kernels(), "convnet-reference.h5", /*masked=*/false, 3e-6, /*loss_error=*/2e-6);
}

TEST_P(PyTorch, AgreesOnEachOptimizer) {
  const Hdf5File reference(LOCKSTEP_SOURCE_DIR "/tests/data/optimizer-reference.h5");
  ASSERT_EQ(reference.names_in("optimizers").size(), 12);
  for (const std::string& optimizer : reference.names_in("optimizers")) {
    SCOPED_TRACE(optimizer);
    // That one is PyTorch's Muon as it is. The other two are its code with an iteration in doubles.
    const bool rounds = optimizer == "muon-bf16";
    expect_same_updates(kernels(), reference, optimizer, rounds ? 2e-5 : 5e-7, rounds ? 2e-2 : 5e-5);
  }
}

}  // namespace
}  // namespace lockstep::testing
