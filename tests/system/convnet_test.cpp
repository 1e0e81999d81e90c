#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/image_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Five micro-batches, which no rank count here divides. The 23 test images do not fill their last one.
constexpr const char* kConvnetInput = R"([model]
family = convnet
image = 1x14x13
classes = 4
channels = 5, 9
kernel = 3, 4
padding = 1
pool = 2, 1
linear = 70, 11
dropout = 0.1
convolution_dropout = 0.1
[data]
path = images
flip = true
crop = 1
[train]
steps = 6
global_batch = 15
micro_batch = 3
eval_every = 3
[optimizer]
lr = 3e-3
)";

class Convnet : public ::testing::Test {
 protected:
  Convnet() {
    run.scratch().write("tiny.ini", kConvnetInput);
    write_idx_folder(run.scratch(), "images", {1, 14, 13}, 4, 40, 23);
  }

  std::string train(const std::string& dir, const Words& words = {}, const Launch& launch = {}) const {
    const Outcome outcome = run.train(dir, words, launch);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  Outcome command(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = run.scratch().path()});
  }
  void expect_same(const std::string& dir, const std::string& other) const {
    EXPECT_EQ(run.difference(dir, other), "") << other;
    EXPECT_EQ(run.column(dir, "valid_accuracy"), run.column(other, "valid_accuracy")) << other;
  }

  const TinyRun run;
};

TEST_F(Convnet, GivesTheSameBitsOnAnyLayoutAndAcrossRestarts) {
  train("one", {"--zero.stage=0"});
  train("threads", {"--zero.stage=1", "--train.recompute=full"}, {.threads = 3});
  train("two", {"--zero.stage=0"}, {.ranks = 2});
  train("three", {"--zero.stage=3", "--train.recompute=full"}, {.ranks = 3});
  train("restarted", {"--run.stop_after=2", "--zero.stage=3"}, {.ranks = 2, .threads = 2});
  train("restarted", {"--run.stop_after=3", "--zero.offload=nvme", "--zero.offload_path=."});
  train("restarted", {"--run.shared_memory=false"}, {.ranks = 4});
  for (const char* other : {"threads", "two", "three", "restarted"}) expect_same("one", other);

  train("stages", {"--parallel.pipeline=3"}, {.ranks = 3});
  train("more-stages", {"--parallel.pipeline=3", "--zero.stage=3", "--train.recompute=full"}, {.ranks = 6});
  expect_same("stages", "more-stages");
  EXPECT_LT(run.distance("one", "stages"), 1e-5);
}

TEST_F(Convnet, TrainsIn16BitsAndOnTheRouteOfAGpu) {
  train("fp32");
  train("rehearsed", {"--gpu=rehearse", "--zero.stage=3"}, {.ranks = 2});
  EXPECT_LT(run.distance("fp32", "rehearsed"), 1e-4);
  for (const std::string precision : {"bf16", "fp16"}) {
    const Words words = {"--train.precision=" + precision, "--train.initial_loss_scale=256"};
    train(precision, words);
    train(precision + "-spread", words + Words{"--zero.stage=3", "--train.recompute=full"},
          {.ranks = 2, .threads = 2});
    expect_same(precision, precision + "-spread");
    EXPECT_NEAR(std::stod(run.column(precision, "loss").back()), std::stod(run.column("fp32", "loss").back()),
                0.03);
  }
}

TEST_F(Convnet, LearnsAndEvalAgreesWithTheRun) {
  EXPECT_THAT(train("run", {"--train.steps=60", "--train.eval_every=50", "--data.crop=0"}),
              AllOf(HasSubstr("samples/s"), HasSubstr(", accuracy ")));
  const Words accuracies = run.column("run", "valid_accuracy");
  EXPECT_EQ(std::ranges::count(accuracies, ""), 58);
  EXPECT_GT(std::stod(accuracies.back()), 0.9);

  const Words eval = {"eval", "run", "--data", "images"};
  const std::string printed = command(eval + Words{"--json"}).out;
  EXPECT_EQ(command(eval + Words{"--json", "--shard"}, 3).out, printed);
  const auto result = nlohmann::json::parse(printed);
  EXPECT_EQ(result["images"], 23);
  EXPECT_EQ(result["accuracy"], std::stod(accuracies.back()));
  EXPECT_NEAR(result["loss"], std::stod(run.column("run", "valid_loss").back()), 1e-6);
  EXPECT_EQ(result["classes"][3]["images"], 5);

  // The same images, with those of class 0 said to be of class 1.
  std::string labels = MadeUpImages(23, {1, 1, 1}, 4, 0).labels;
  std::ranges::replace(labels, 0, 1);
  run.scratch().write("images/t10k-labels-idx1-ubyte", idx_file({23}, labels));
  EXPECT_THAT(command(eval).out,
              HasSubstr("    0        0        0         -\n    1       12        6    0.5000\n"));
}

TEST_F(Convnet, RunsTheCifarExampleAndGoesOnFromIt) {
  write_cifar_folder(run.scratch(), "cifar-10-batches-bin", 8);
  const Words example = {"train", LOCKSTEP_SOURCE_DIR "/inputs/cifar10.ini"};
  EXPECT_THAT(command(example, 2).out,
              AllOf(HasSubstr("40 images for training"), HasSubstr("finished at step 5")));
  EXPECT_THAT(command({"eval", "runs/cifar10", "--data", "."}).out, HasSubstr("  automobile\n"));
  EXPECT_THAT(command({"inspect", "cifar-10-batches-bin"}).out, HasSubstr("8 images of 3x32x32"));

  EXPECT_EQ(
      command(example + Words{"--model.from=runs/cifar10", "--run.dir=still", "--optimizer.lr=0"}).status, 0);
  EXPECT_EQ(run.column("still", "valid_loss").back(), run.column("runs/cifar10", "valid_loss").back());
}

TEST_F(Convnet, PlanCountsTheImagesWhereItFindsThem) {
  const auto held = [&](const std::string& folder) -> Index {
    const Outcome outcome = command({"plan", "tiny.ini", "--json", "--flops=1T", "--data.path=" + folder});
    return nlohmann::json::parse(outcome.out)["image_bytes_per_node"];
  };
  EXPECT_EQ(held("images"), (40 + 23) * (1 + 14 * 13));
  EXPECT_EQ(held("elsewhere"), 0);
}

TEST_F(Convnet, TheSummaryHasThePlansPeakWithItsImages) {
  train("run", {"--run.stop_after=1"});
  const auto summary = nlohmann::json::parse(read_file(run.scratch() / "run/summary.json"));
  const Outcome outcome = command(
      {"plan", "tiny.ini", "--json", "--flops=1T", "--threads=" + summary["layout"]["threads"].dump()});
  EXPECT_EQ(summary["planned_peak_bytes"], nlohmann::json::parse(outcome.out)["peak_bytes_per_rank"]);
}

TEST_F(Convnet, RefusesWithTheReason) {
  const auto expect_refusal = [](const Outcome& outcome, const std::string& message) {
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  };
  train("run", {"--run.stop_after=1"});
  expect_refusal(command({"generate", "run", "--prompt", "a"}), "run classifies images");
  expect_refusal(command({"export", "run", "--output", "model"}), ".h5 is a convnet");
  expect_refusal(command({"eval", "run", "--data", write_cifar_folder(run.scratch(), "cifar", 1)}),
                 "run: model.image = 1x14x13 does not fit");
  expect_refusal(run.train("new", {"--model.classes=3"}), "train-labels-idx1-ubyte, which has the label 3");

  std::string images = read_file(run.scratch() / "images/train-images-idx3-ubyte");
  images.back() ^= 1;
  run.scratch().write("images/train-images-idx3-ubyte", images);
  expect_refusal(run.train("run"), "holds other samples than the run was trained on");
  // Only the rank that reads for the node can find this.
  run.scratch().write("images/train-images-idx3-ubyte", gzipped(images.substr(0, 5000)));
  expect_refusal(run.train("new", {}, {.ranks = 2}), "images/train-images-idx3-ubyte is cut short");
  EXPECT_FALSE(std::filesystem::exists(run.scratch() / "new"));
}

}  // namespace
}  // namespace lockstep::testing
