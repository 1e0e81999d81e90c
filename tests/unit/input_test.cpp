// The keys: where their values go, their defaults and errors, and their manual.
#include <gmock/gmock.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/file.hpp"
#include "parameter_samples.hpp"

namespace lockstep::input {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

TEST(Parameters, EachKeyReachesItsMember) {
  const auto [model, model_from, data, train, phases, dpo, optimizer, rates, zero, parallel, run,
              stored_types, only_evaluates] = load(kComplete).job();
  EXPECT_FALSE(only_evaluates);
  EXPECT_EQ(dpo.beta, 0.1);
  EXPECT_THAT((std::array{model.layers, model.hidden, model.heads, model.ffn_hidden, model.sequence,
                          model.vocabulary}),
              ElementsAre(2, 12, 3, 20, 16, 300));
  EXPECT_THAT((std::array{model.dropout, model.attention_dropout, model.init_std, model.norm_epsilon}),
              ElementsAre(0.1, 0.2, 0.03, 1e-6));
  EXPECT_THAT(data.split, ElementsAre(90, 9.5, 0.5));
  EXPECT_THAT(
      (std::array{train.steps, train.global_batch, train.micro_batch, train.seed, train.eval_every,
                  train.eval_batches.value(), optimizer.warmup_steps, optimizer.decay_steps, zero.stage}),
      ElementsAre(200000, 24, 4, INT64_MAX, 50, 5, 3200, 320000, 1));
  EXPECT_EQ(train.recompute, Recompute::full);
  EXPECT_EQ(optimizer.schedule, optim::Decay::inverse_square_root);
  EXPECT_THAT((std::array{optimizer.lr, optimizer.min_lr, optimizer.beta1, optimizer.beta2, optimizer.epsilon,
                          optimizer.weight_decay, optimizer.clip, run.walltime.value(), run.hang_timeout}),
              ElementsAre(1.5e-4, 1e-5, 0.8, 0.95, 1e-9, 0.05, 0.7, 42900, 90));
  EXPECT_THAT((std::array{run.log_every, run.save_every, run.keep.value(), run.keep_every.value(),
                          run.stop_after.value()}),
              ElementsAre(7, 500, 6, 50000, 600));
  EXPECT_THAT((std::array{data.path.text, data.tokenizer, run.dir, run.instruction_set, run.resume_from}),
              ElementsAre("my data/#1; new", "gpt2/", "runs/größe-😀", "avx2", "old/step-00000100.h5"));
}

TEST(Parameters, AbsentKeysFollowOthers) {
  const Job job = job_with("model.dropout = 0.25");
  EXPECT_EQ(job.model.ffn_hidden, 48);
  EXPECT_EQ(job.model.attention_dropout, 0.25);
  EXPECT_EQ(job.optimizer.decay_steps, 1000);
  EXPECT_EQ(job.optimizer.schedule, optim::Decay::cosine);
  EXPECT_EQ(job_with("type = lion").optimizer.beta2, 0.99);
  EXPECT_EQ(job_with("type = adagrad").optimizer.epsilon, 1e-10);
  EXPECT_EQ(job.run.dir, "runs/a");
  EXPECT_EQ(job.run.hang_timeout, 1800);
  EXPECT_FALSE(job.run.walltime || job.run.stop_after || job.run.keep_every);
}

TEST(Parameters, ABadLineIsNamedWithItsCause) {
  const Table mistakes = {
      {"beta = 0.9", "optimizer.beta is not a key; did you mean optimizer.beta1?"},
      {"warmup = 5", "did you mean optimizer.warmup_steps?"},
      {"model.hidden_size = 8", "did you mean model.hidden?"},
      {"steps = 5", "did you mean train.steps?"},
      {"zero.shard_size = 2", "did you mean zero.shard_ranks?"},
      {"trian.seed = 5", "did you mean train.seed?"},
      {"parallel.experts = 2", "did you mean parallel.expert?"},
      {"model.top_k = 2", "did you mean model.experts_per_token?"},
      {"model.capacity_factor = 2", "none drops a token"},
      {"phase2.steps = 2", "[phase2] has after, data, global_batch, micro_batch, sequence"},
      {"train.spike_steps = 3", "needs train.rollback_every"},
      {"dpo.beta = 0.5", "is for train.objective = dpo"},
      {"model.window = 4\nmodel.delta_layers = 1", "is only in layers that have the delta rule"},
      {"learning_rate = 1", "[optimizer] has type, lr,"},
      {"[optimiser]", "did you mean [optimizer]?"},
      {"[logging]", "use one of model, lora, data,"},
      {"[run", "is not a section header"},
      {"clip 1 # x = y", "is not a setting"},
      {"clip =  # none", "optimizer.clip has no value"},
      {"clip = \"1", "lacks its closing quote"},
      {"clip = '1' 2", "after its closing quote"},
      {"lr = 2e-3", "optimizer.lr = 2e-3 contradicts in/a.ini:11: optimizer.lr = 1e-3"},
      {"clip = 0,5", "is ambiguous"},
      {"clip = nan", "is not a finite number"},
      {"clip = 1e999", "is not a finite number"},
      {"beta2 = 1", "optimizer.beta2 = 1 is out of range; use 0 to 0.999999"},
      {"warmup_steps = 1,000", "is ambiguous"},
      {"warmup_steps = 1.000", "write 1 or 1000"},
      {"warmup_steps = 2.5", "is not a whole number"},
      {"train.seed = 9223372036854775808", "is too large"},
      {"run.keep = 0", "is out of range"},
      {"schedule = cos", "use constant, linear, cosine, inverse-square-root or wsd"},
      {"data.split = 90;10;0", "where a share should be"},
      {"data.split = 90,,10", "is not a list"},
      {"data.split = 0,9 0,1", "is not a list"},
      {"data.split = 0,1,1", "leaves nothing to train on"},
      {"run.walltime = 12:00", "write 12:00:00 or 00:12:00"},
      {"run.walltime = 60", "is ambiguous"},
      {"run.walltime = 1h30", "is not a duration"},
      {"run.walltime = 2-12:00", "write [D-]HH:MM:SS"},
      {"run.walltime = 0", "is out of range"},
      {"run.dir = C# runs", "put the path in quotes"},
      {"run.dir = /scratch/$USER/a", "needs a shell"},
      {"run.dir = a\x1b[2J", "run.dir = a?[2J has control characters"},
      {"min_lr = 1", "is above optimizer.lr = 0.001"},
      {"momentum = 0.5", "is for optimizer.type = sgd"},
      {"max_trust = 10", "is for optimizer.type = lamb"},
      {"bias_correction = none\ntype = lion", "is for optimizer.type = adamw, adam, lamb or muon"},
      {"ns_steps = 3", "is for optimizer.type = muon"},
      {"adjust_lr = original", "is for optimizer.type = muon"},
      {"lr_factors = embedding", "has embedding; give a pattern and a number"},
      {"weight_decays = a=0, b=-1", "is out of range"},
      {"train.z_loss = 1e-4\ntrain.objective = dpo", "is for train.objective = next-token"},
      {"min_trust = 2\nmax_trust = 1\ntype = lamb", "is above optimizer.max_trust = 1"},
      {"train.global_batch = 10\ntrain.micro_batch = 4", "use 12, or a micro_batch of 1, 2"},
      {"run.allow_changes = lr", "did you mean optimizer.lr?"},
      {"run.allow_changes = model.hidden", "shapes the saved model"},
  };
  for (const auto& [line, cause] : mistakes) {
    EXPECT_THAT(error_of(kMinimal + line), AllOf(StartsWith("in/a.ini:12: "), HasSubstr(cause)));
  }
  EXPECT_THAT(error_of(replaced(kMinimal + "x", "\n", "\r\n")), StartsWith("in/a.ini:12: "));
  EXPECT_THAT(
      error_of("train.steps = 5"),
      HasSubstr("model.layers, model.hidden, model.heads, model.sequence, data.path, optimizer.lr must"));
  EXPECT_THAT(error_of(std::string("MMIDIDX\0\0\1", 10)), HasSubstr("is not text"));
}

TEST(Parameters, OffloadToADiskNeedsAPathAndTakesTheWeightsAlong) {
  EXPECT_THAT(error_of(kMinimal, {"--zero.offload=nvme"}), HasSubstr("needs zero.offload_path"));
  EXPECT_EQ(load(kMinimal, {"--zero.offload=nvme", "--zero.offload_path=/fast"}).job().zero.offload.weights,
            zero::Tier::disk);
  EXPECT_EQ(load(kMinimal, {"--zero.offload=cpu"}).job().zero.offload.weights, zero::Tier::device);
}

TEST(Parameters, BoundsProductsOfSizesButAdmitsATrillionParameters) {
  EXPECT_NO_THROW(
      load(kMinimal, {"--model.layers=128", "--model.hidden=25600", "--model.heads=160",
                      "--model.sequence=131072", "--train.global_batch=3072", "--train.steps=1e6"}));
  EXPECT_THAT(error_of(kMinimal, {"--model.sequence=4e6", "--train.micro_batch=8"}),
              HasSubstr("use at most 4"));
  EXPECT_THAT(error_of(kMinimal, {"--train.steps=1e12", "--train.global_batch=1e6"}),
              HasSubstr("1e18 tokens"));
}

TEST(Parameters, OverridesWin) {
  const Job job = load(kComplete + "train.epochs = 3", {"--train.steps=5", "--train.steps", "10", "--run.dir",
                                                        "a #b", "--run.stop_after=", "--train.epochs="})
                      .job();
  EXPECT_EQ(job.train.steps, 10);  // shorter than the warm-up
  EXPECT_EQ(job.run.dir, "a #b");
  EXPECT_FALSE(job.run.stop_after);

  EXPECT_EQ(error_of(kMinimal, {"--model.heads=5"}),
            "command line: model.heads = 5 does not divide model.hidden = 12; use one of 1, 2, 3, 4, 6, 12, "
            "or set model.head_size");
  EXPECT_THAT(error_of(kMinimal, {"--steps=5"}), HasSubstr("did you mean train.steps?"));
  EXPECT_THAT(error_of(kMinimal, {"train.steps=5"}), HasSubstr("write --section.key=value"));
  for (const Arguments& words : {Arguments{"--run.dir"}, {"--run.dir="}, {"--run.dir", "--zero.stage=1"}}) {
    EXPECT_THAT(error_of(kMinimal, words), StartsWith("command line: run.dir has no value"));
  }
}

TEST(Parameters, LocatesAnotherPartsError) {
  const Parameters parameters = load(kMinimal, {"--zero.stage=3"});
  const auto located = [&](const char* key) {
    return std::string(parameters.locate({key, "is bad"}).what());
  };
  EXPECT_EQ(located("optimizer.lr"), "in/a.ini:11: optimizer.lr = 1e-3 is bad");
  EXPECT_EQ(located("zero.stage"), "command line: zero.stage = 3 is bad");
  EXPECT_EQ(located("data.split"), "in/a.ini: data.split = 949,50,1 (the default) is bad");
  EXPECT_EQ(located("run.walltime"), "in/a.ini: run.walltime is bad");
}

TEST(Parameters, SettlesTheVocabulary) {
  Parameters absent = load(kMinimal);
  EXPECT_THAT(error_from([&] { absent.settle_vocabulary(std::nullopt); }),
              HasSubstr("model.vocabulary must be given"));
  EXPECT_THAT(error_from([&] { absent.settle_vocabulary(Index{1} << 40); }), HasSubstr("out of range"));
  absent.settle_vocabulary(257);
  EXPECT_EQ(absent.job().model.vocabulary, 257);
  EXPECT_EQ(load(absent.effective_text()).job().model.vocabulary, 257);

  Parameters given = load(kComplete);
  for (const auto needed : {std::optional<Index>{}, {257}, {300}}) given.settle_vocabulary(needed);
  EXPECT_EQ(given.job().model.vocabulary, 300);
  EXPECT_THAT(error_from([&] { given.settle_vocabulary(301); }),
              AllOf(StartsWith("in/a.ini:8: model.vocabulary = 300"), HasSubstr("at least 301")));
}

const char* const kManual = LOCKSTEP_SOURCE_DIR "/docs/parameters.md";

TEST(ParameterManual, ListsTheDeclaredKeys) {
  const std::string page = read_file(kManual);
  const std::string_view marker = "-->\n\n";
  ASSERT_THAT(page, HasSubstr(std::string(marker)));
  const std::string current = page.substr(0, page.find(marker) + marker.size()) + key_reference();
  if (std::getenv("LOCKSTEP_UPDATE_DOCS") != nullptr) replace_file(kManual, current);
  EXPECT_EQ(read_file(kManual), current)
      << "docs/parameters.md is stale; to regenerate it, run this test with LOCKSTEP_UPDATE_DOCS=1";
  EXPECT_THAT(key_help(),
              AllOf(HasSubstr("optimizer.beta2"), HasSubstr("default: 0.999"), HasSubstr("offload_path"),
                    HasSubstr("default: pre; both for gemma2, gemma3_text")));
}

TEST(ParameterManual, ItsExampleLoads) {
  const std::string page = read_file(kManual);
  const std::size_t begin = page.find("[model]");
  EXPECT_EQ(load(page.substr(begin, page.find("```", begin) - begin)).job().train.steps, 200000);
}

}  // namespace
}  // namespace lockstep::input
