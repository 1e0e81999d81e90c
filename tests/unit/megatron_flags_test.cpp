#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "input/entries.hpp"
#include "input/parameters.hpp"
#include "input/text.hpp"
#include "megatron/options.hpp"
#include "megatron/translation.hpp"
#include "optim/settings.hpp"
#include "support/scratch.hpp"
#include "text/sentencepiece.hpp"

namespace lockstep::megatron {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::string_view kModel =
    "--num-layers 2 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --data-path corpus "
    "--tokenizer-type NullTokenizer --vocab-size 50256 --micro-batch-size 2 ";
constexpr std::string_view kRun = "--train-iters 100 --lr 1e-3 ";

class MegatronFlags : public ::testing::Test {
 protected:
  // In `flags`, @ stands for the scratch directory.
  input::Parameters load(std::string_view flags, std::string_view json = "", int ranks = 1) {
    std::vector<std::string> words = {"--save", scratch_ / "run"};
    if (!json.empty())
      words.insert(words.end(), {"--deepspeed", "--deepspeed_config", scratch_.write("ds.json", json)});
    const std::string line = fmt::format("{}{}", kModel, flags);
    for (const std::string_view word : input::split_words(line))
      words.push_back(word.starts_with('@') ? scratch_ / word.substr(1) : std::string(word));
    const Translation translation = translate(words, ranks);
    notes_ = translation.notes;
    return {"", "pretrain_gpt", translation.overrides, {}, translation.citations};
  }

  Job job(std::string_view flags, std::string_view json = "", int ranks = 1) {
    return load(fmt::format("{}{}", kRun, flags), json, ranks).job();
  }

  std::string error(std::string_view flags, std::string_view json = "", int ranks = 1) {
    try {
      job(flags, json, ranks);
    } catch (const InputError& refusal) {
      return with_flag_names(refusal.what());
    }
    return "accepted";
  }

  // As far as the front end looks into one.
  void pretend_a_run(const std::string& name, const input::Parameters& parameters) const {
    std::filesystem::create_directories(scratch_ / (name + "/checkpoints"));
    scratch_.write(name + "/checkpoints/step-00000004.h5", "");
    scratch_.write(name + "/checkpoints/step-00000008.h5", "");
    scratch_.write(name + "/input.ini", parameters.effective_text());
  }

  testing::Scratch scratch_;
  std::vector<std::string> notes_;
};

TEST_F(MegatronFlags, AnEmptyOverrideOnlyUnsetsAKeyThatMayBeUnset) {
  EXPECT_THAT(error("--run.dir="), HasSubstr("run.dir has no value"));
  EXPECT_THAT(error("--train.global_batch="), HasSubstr("train.global_batch has no value"));
  EXPECT_FALSE(job("--exit-interval 5 --run.stop_every=").run.stop_every.has_value());
}

TEST_F(MegatronFlags, ARampUpMayComeFromOverrides) {
  const input::Parameters parameters = load(
      "--lr 1 --global-batch-size 6 --train-samples 40 --train.rampup_start=2 --train.rampup_samples=16");
  EXPECT_EQ(parameters.job().train.steps, 10);
}

TEST_F(MegatronFlags, BucketSizesSteerTheMessages) {
  // A layer has 12 * 96 * 96 = 110592 weights in its matrices.
  const zero::Settings zero = job("", R"({"zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8,
      "allgather_bucket_size": 10, "stage3_prefetch_bucket_size": 4e5, "overlap_comm": false}})")
                                  .zero;
  EXPECT_EQ(zero.buckets.reduce, 500'000'000);
  EXPECT_EQ(zero.buckets.gather, 1024);
  EXPECT_EQ(zero.prefetch_depth, 3);
  EXPECT_EQ(zero.reduce_depth, 0);
}

TEST_F(MegatronFlags, DefaultsAreUpstreams) {
  const Job plain = job("--fp16", "", 4);
  EXPECT_EQ(plain.model.vocabulary, 50304);
  EXPECT_EQ(plain.model.dropout, 0.1);
  EXPECT_EQ(plain.model.attention_dropout, 0.1);
  EXPECT_EQ(plain.data.order, data::Order::megatron);
  EXPECT_EQ(plain.data.split, (std::array<double, 3>{969, 30, 1}));
  EXPECT_EQ(plain.train.global_batch, 8);
  EXPECT_EQ(plain.train.eval_batches, 100);
  EXPECT_EQ(plain.train.loss_scale.initial, 0x1p32);
  EXPECT_EQ(plain.optimizer.schedule, optim::Decay::linear);
  EXPECT_EQ(plain.zero.stage, 0);
  EXPECT_EQ(job("--fp16", "{}").train.loss_scale.initial, 0x1p16);
}

TEST_F(MegatronFlags, TheLastRepeatWinsAndKeysWinOverFlags) {
  EXPECT_EQ(job("--seed 1 --seed=7").train.seed, 7);
  EXPECT_EQ(job("--train.seed 3 --seed=7").train.seed, 3);
  EXPECT_EQ(job("--data-path 0.7 web 0.3 code --seed 2").data.path.text, "0.7 web 0.3 code");
  EXPECT_EQ(job("--eval-interval 5 --eval-iters 0").train.eval_every, 0);
  EXPECT_EQ(job("--exit-duration-in-mins 90").run.walltime, 5400);
  EXPECT_EQ(job("--exit-duration-in-mins 30000000").run.walltime, std::nullopt);
}

TEST_F(MegatronFlags, LlamasFlagsMakeALlama) {
  const model::Settings llama = job("--swiglu --use-rotary-position-embeddings "
                                    "--rotary-position-embeddings-theta 500000 --disable-bias-linear "
                                    "--normalization rmsnorm --num-key-value-heads 2 --no-position-embedding")
                                    .model;
  EXPECT_EQ(llama.family->name, "llama");
  EXPECT_EQ(llama.activation, model::Activation::swiglu);
  EXPECT_EQ(llama.ffn_hidden, 256);
  EXPECT_EQ(llama.kv_heads, 2);
  EXPECT_EQ(llama.rotary_theta, 5e5);
  EXPECT_TRUE(llama.tied);
  EXPECT_FALSE(job("--untie-embeddings-and-output-weights").model.tied);
  EXPECT_EQ(job("--onnx-safe True").model.activation, model::Activation::gelu);
  EXPECT_EQ(job("--onnx-safe True --openai-gelu").model.activation, model::Activation::gelu_tanh);
  EXPECT_EQ(job("--disable-bias-linear").model.activation, model::Activation::gelu);
  EXPECT_EQ(job("--disable-bias-linear --openai-gelu").model.activation, model::Activation::gelu_tanh);
}

TEST_F(MegatronFlags, TheJsonFillsInWhatTheFlagsLeaveOut) {
  // Without --lr, upstream could not run the job, and so cannot read it otherwise.
  const Job filled = load("--train-iters 100 --bf16", R"({
    "train_batch_size": 1.6e1, "gradient_accumulation_steps": "auto", "gradient_clipping": 0.5, // and
    "bf16": {"enabled": "auto"}, "fp16": {"enabled": false}, "_notes": "none", "aio": {"single_submit": true},
    "optimizer": {"type": "adamW", "params": {"lr": 0.001, "betas": [0.8, 0.95]}},
    "zero_optimization": {"stage": 3, "offload_param": {"pin_memory": true}},
    "csv_monitor": {"enabled": true, "output_path": "plots"},})")
                         .job();
  EXPECT_EQ(filled.train.global_batch, 16);
  EXPECT_EQ(filled.train.precision, Precision::bf16);
  EXPECT_EQ(filled.optimizer.clip, 0.5);
  EXPECT_EQ(filled.optimizer.beta2, 0.95);
  EXPECT_EQ(filled.zero.stage, 3);
  EXPECT_EQ(filled.run.monitor_csv_dir, "plots/DeepSpeedJobName");
  EXPECT_THAT(notes_, Contains(HasSubstr("_notes has no effect here: it is a comment")));
  EXPECT_THAT(notes_, Contains(HasSubstr("aio.single_submit has no effect here")));
  EXPECT_EQ(load("--train-iters 9", "gradient_accumulation_steps: 3\noptimizer: {params: {lr: 1}}", 2)
                .job()
                .train.global_batch,
            12);
}

TEST_F(MegatronFlags, TheOffloadBlocksAreHonoured) {
  using zero::Tier;
  const zero::Offload both = job("--cpu-optimizer", R"({
    "aio": {"block_size": 262144, "queue_depth": 16, "thread_count": 2},
    "zero_optimization": {"stage": 3,
      "offload_optimizer": {"device": "nvme", "nvme_path": "/fast", "buffer_count": 6},
      "offload_param": {"device": "nvme", "nvme_path": "/other"}}})")
                                 .zero.offload;
  EXPECT_EQ(
      std::tuple(both.optimizer, both.weights, both.path, both.buffers, both.io.block_bytes, both.io.depth),
      std::tuple(Tier::disk, Tier::disk, "/fast", 6, 262144, 32));
  EXPECT_THAT(notes_, Contains(HasSubstr("/other is not used")));

  const auto tiers = [&](std::string_view blocks) {
    const zero::Offload offload =
        job("", fmt::format(R"({{"zero_optimization": {{"stage": 3, {}}}}})", blocks)).zero.offload;
    return std::tuple(offload.optimizer, offload.weights, offload.path);
  };
  EXPECT_EQ(tiers(R"("offload_optimizer": {"device": "nvme", "nvme_path": "/fast"})"),
            std::tuple(Tier::disk, Tier::device, "/fast"));
  EXPECT_EQ(tiers(R"("offload_optimizer": {"device": "cpu", "nvme_path": "/unused"},
                     "offload_param": {"device": "nvme", "nvme_path": "/fast"})"),
            std::tuple(Tier::host, Tier::disk, "/fast"));
  EXPECT_EQ(tiers(R"("cpu_offload": true, "cpu_offload_params": true)"),
            std::tuple(Tier::host, Tier::host, ""));
  EXPECT_EQ(tiers(R"("cpu_offload": false)"), std::tuple(Tier::device, Tier::device, ""));
}

TEST_F(MegatronFlags, OneBitAdamsBlockIsHonoured) {
  const optim::Settings optimizer =
      job("", R"({"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 23,
      "bias_correction": false, "cuda_aware": false, "comm_backend_name": "nccl"}}})")
          .optimizer;
  EXPECT_EQ(optimizer.type, optim::Rule::one_bit_adam);
  EXPECT_EQ(optimizer.freeze_step, 23);
  EXPECT_EQ(job("", R"({"optimizer": {"type": "onebitadam"}})").optimizer.freeze_step, 100000);
  EXPECT_FALSE(
      job("", R"({"optimizer": {"type": "Adam", "params": {"freeze_step": 5}}})").optimizer.freeze_step);
  EXPECT_THAT(error("", R"({"optimizer": {"type": "OneBitAdam"}, "zero_optimization": {"stage": 1}})"),
              AllOf(HasSubstr("OneBitAdam"), HasSubstr("the whole first moment")));
  EXPECT_EQ(job("--optimizer adam", R"({"optimizer": {"type": "OneBitAdam"}})").optimizer.freeze_step,
            100000);
}

TEST_F(MegatronFlags, EachOptimizerHasUpstreamsNameAndDefaults) {
  using enum optim::Rule;
  const auto block = [](std::string_view type, std::string_view parameters) {
    return fmt::format(R"({{"optimizer": {{"type": "{}", "params": {{{}}}}}}})", type, parameters);
  };
  const auto named = [&](std::string_view type, std::string_view parameters = "") {
    return load("--train-iters 100", block(type, fmt::format(R"("lr": 1, {})", parameters))).job().optimizer;
  };
  EXPECT_EQ(named("Adam").type, adamw);
  EXPECT_EQ(named("Adam", R"("adam_w_mode": false)").type, adam);
  EXPECT_EQ(job("", block("Lamb", R"("weight_decay": 0.1)")).optimizer.weight_decay, 0.1);
  EXPECT_EQ(named("AdamW", R"("adam_w_mode": false)").type, adamw);
  EXPECT_EQ(named("Adam", R"("bias_correction": false)").correction, optim::Correction::none);
  EXPECT_EQ(named("Adagrad", R"("lr_decay": 0.0)").type, adagrad);
  EXPECT_EQ(named("Lion").beta2, 0.999);

  const optim::Settings bounded = named("Lamb", R"("max_coeff": 0.3)");
  EXPECT_EQ(bounded.correction, optim::Correction::lr);
  EXPECT_EQ(bounded.trust.least, 0.01);
  EXPECT_EQ(bounded.trust.most, 0.3);

  EXPECT_EQ(job("--optimizer sgd").optimizer.momentum, 0.9);
  EXPECT_EQ(job("--optimizer sgd --sgd-momentum 0.5").optimizer.momentum, 0.5);
  EXPECT_EQ(named("SGD").momentum, 0);
  EXPECT_TRUE(named("SGD", R"("momentum": 0.8, "nesterov": true)").nesterov);
  EXPECT_EQ(job("--sgd-momentum 0.5").optimizer.type, adamw);
  EXPECT_THAT(notes_, Contains(HasSubstr("--sgd-momentum 0.5 has no effect here")));

  EXPECT_THAT(error("--optimizer adam", block("Lamb", "")), HasSubstr("--optimizer adam contradicts"));
  EXPECT_THAT(error("", block("SGD", R"("nesterov": true)")), HasSubstr("needs a momentum"));
  EXPECT_THAT(error("", block("SGD", R"("dampening": 0.1)")), HasSubstr("is not supported"));
  EXPECT_THAT(error("", block("Muon", "")), HasSubstr("Lion, Lamb or OneBitAdam"));
}

TEST_F(MegatronFlags, ErrorsNameWhatTheUserWrote) {
  for (const auto& [flags, json, message] : std::vector<std::array<std::string, 3>>{
           {"--num-layer 3", "", "--num-layer is not a flag; did you mean --num-layers?"},
           {"--num_layers 3", "", "did you mean --num-layers?"},
           {"--seed", "", "--seed has no value"},
           {"--seed 1 2", "", "`2` is not a flag, nor the value of --seed"},
           {"--fp16=true", "", "--fp16 true takes no value"},
           {"--num-layers 0", "", "--num-layers 0 is out of range"},
           {"--num-workers many", "", "--num-workers many is not a whole number"},
           {"--num-attention-heads 5", "", "--num-attention-heads 5 does not divide --hidden-size = 96"},
           {"--global-batch-size 3", "", "--global-batch-size 3 is not a multiple of --micro-batch-size = 2"},
           {"--max-position-embeddings 8", "",
            "--seq-length 16 is longer than --max-position-embeddings = 8"},
           {"--fp16 --bf16", "", "--bf16 contradicts --fp16"},
           {"--batch-size 4", "", "use --micro-batch-size"},
           {"--num-experts 1 8", "", "--num-experts 1 8 is not supported"},
           {"--dataloader-type cyclic", "", "is not supported"},
           {"--train-samples 80", "", "--train-iters 100 does not go with --train-samples 80"},
           {"--lr-warmup-iters 5 --lr-warmup-fraction .1", "", "contradicts --lr-warmup-fraction .1"},
           {"--lr-warmup-iters 100", "", "does not end before the decay"},
           {"--deepspeed", "", "needs --deepspeed_config"},
           {"--deepspeed_config @absent", "", "cannot be read: No such file"},
           {"--finetune", "", "--finetune needs --load"},
           {"--load @absent --exit-on-missing-checkpoint", "", "has no checkpoint"},
           {"--zero-stage 1", "\nzero_optimization: {stage: 2}",
            "ds.json:2: zero_optimization.stage = 2 contradicts --zero-stage 1"},
           {"", "train_micro_batch_size_per_gpu: 4", "= 4 contradicts --micro-batch-size 2"},
           {"--clip-grad 1", "gradient_clipping: 0", "contradicts --clip-grad 1"},
           {"--fp16", "fp16: {enabled: false}", "fp16.enabled = false contradicts --fp16"},
           {"--fp16", "bf16: {enabled: true}", "bf16.enabled = true contradicts --fp16"},
           {"--global-batch-size 8", "gradient_accumulation_steps: 2", "contradicts --global-batch-size 8"},
           {"--lr-decay-iters 9", "scheduler: {type: 'WarmupLR'}", "contradicts"},
           {"", "scheduler: {type: 'OneCycle'}", "= OneCycle is not supported"},
           {"", "train_batch_size: GLOBAL_BATCH,", "template's placeholder"},
           {"", "zero_optimization: {stag: 2}", "did you mean zero_optimization.stage?"},
           {"", "zero_optimization: {reduce_bucket_size: 1.5}", "is not a whole number"},
           {"", "fp16: true", "should be an object"},
           {"", "gradient_cliping: 0.3", "is not a key; did you mean gradient_clipping?"},
           {"", "tensor_parallel: {autotp_size: 2}", "tensor_parallel.autotp_size = 2 is not a key"},
           {"", "gradient_allreduce_op: sum", "gradient_allreduce_op = sum is not supported"},
           {"", "managed_gradient_accumulation: false", "is not supported"},
           {"", "checkpoint: {use_node_local_storage: true}", "all ranks write one file"},
           {"", "nebula: {enabled: true}", "checkpoints go to --save"},
           {"", "scheduler: {type: 'WarmupCosineLR', params: {warmup_max_lr: 1}}", "does not belong to"},
           {"--onnx-safe False", "", "is true upstream"},
           {"--onnx-safe True --swiglu", "", "contradicts --swiglu"},
           {"", "curriculum_learning: {enabled: true}", "is not supported"}}) {
    EXPECT_THAT(error(flags, json), HasSubstr(message)) << flags << ' ' << json;
  }
  EXPECT_EQ(error("", R"({"gradient_allreduce_op": "mean", "//": "ours", "log_level": "info"})"), "accepted");
}

TEST_F(MegatronFlags, ExpertsHaveUpstreamsDefaultsAndItsLoss) {
  const model::ExpertSettings usual = job("--num-experts 8").model.experts;
  EXPECT_EQ(std::tuple(usual.count, usual.per_token, usual.normalises, usual.balance_loss),
            std::tuple(8, 1, false, 0.1));
  EXPECT_EQ(usual.layers, (model::LayerPattern{0, 1}));
  EXPECT_THAT(notes_, Contains(HasSubstr("drop no token")));
  const model::ExpertSettings given =
      job("--num-experts 6 6 --topk 4 --expert-interval 1 --moe-loss-coeff 0.5 --disable-moe-token-dropping")
          .model.experts;
  EXPECT_EQ(std::tuple(given.count, given.per_token, given.normalises, given.balance_loss),
            std::tuple(6, 4, true, 0.25));
  EXPECT_THAT(notes_, Not(Contains(HasSubstr("drop no token"))));
  EXPECT_EQ(job("--num-experts 1 --topk 2 --mlp-type residual").model.experts.count, 0);
  EXPECT_THAT(error("--num-experts 8 --mlp-type residual"), HasSubstr("use standard"));
  EXPECT_THAT(error("--num-experts 8 --moe-router-topk 2"), HasSubstr("--moe-router-topk 2 is none of"));
  EXPECT_EQ(error("--num-experts 8 --moe-min-capacity 4"), "accepted");
  EXPECT_EQ(error("--moe-router-topk 2 --disable-moe-anything"), "accepted");
}

TEST_F(MegatronFlags, AllProblemsAreListedAtOnce) {
  EXPECT_THAT(
      error("--embed-layernorm --glu-activation swiglu --num-experts 8 4 --num-layers 0 --seed x --run.kep=2 "
            "--load @typo --lr-warmup-iters 100 --clip-grad 2",
            "zero_optimization: {stag: 2}\ncurriculum_learning: {enabled: true}"),
      AllOf(HasSubstr("has 11 problems:\n"), HasSubstr("\n  --embed-layernorm is not a flag"),
            HasSubstr("\n  --glu-activation is not a flag"), HasSubstr("--num-experts 8"),
            HasSubstr("--num-layers 0"), HasSubstr("--seed x"), HasSubstr("run.kep"),
            HasSubstr("typo does not exist"), HasSubstr("--lr-warmup-iters 100"), HasSubstr("--clip-grad 2"),
            HasSubstr("ds.json:1: "), HasSubstr("ds.json:2: ")));
  EXPECT_THAT(
      [] {
        translate({"--hidden-size", "x"}, 1);
      },
      ::testing::ThrowsMessage<InputError>(
          AllOf(HasSubstr("has 8 problems"), HasSubstr("--num-layers must be given"),
                HasSubstr("--data-path must be given"), Not(HasSubstr("--hidden-size must")))));
  // One slip is one problem, whatever follows from it.
  for (const char* flags : {"--micro-batch-size 0", "--seq-length 0 --lr-decay-tokens 99", "--train-iters 0",
                            "--lr -1", "--load @typo --finetune", "--deepspeed --deepspeed_config @absent"})
    EXPECT_THAT(error(flags), AllOf(Not(HasSubstr("\n")), ::testing::Ne("accepted"))) << flags;
}

TEST_F(MegatronFlags, UnderDeepSpeedOnlyTheJsonSetsTheLossScale) {
  const std::string flags =
      "--fp16 --loss-scale 12 --initial-loss-scale 64 --min-loss-scale 4 --loss-scale-window 7 --hysteresis "
      "5";
  const auto scale = [&](std::string_view json) {
    const optim::ScaleSettings found = job(flags, json).train.loss_scale;
    return std::tuple(found.fixed, found.initial, found.minimum, found.window, found.hysteresis);
  };
  EXPECT_EQ(scale(""), std::tuple(12, 64, 4, 7, 5));
  EXPECT_EQ(scale("fp16: {initial_scale_power: 13}"), std::tuple(0, 8192, 1, 1000, 2));
  EXPECT_EQ(scale("fp16: {loss_scale: 0, hysteresis: 3}"), std::tuple(0, 65536, 1, 1000, 3));
  pretend_a_run("run", load(std::string(kRun) + flags));
  EXPECT_EQ(scale("{}"), std::tuple(12, 64, 4, 7, 5));
}

TEST_F(MegatronFlags, WhatUpstreamIgnoresChangesNoNewRunUnasked) {
  const auto adam = [](std::string_view parameter) {
    return fmt::format("optimizer: {{type: 'Adam', params: {{{}}}}}", parameter);
  };
  scratch_.write("alone.json", "{}");
  // The flags, the JSON, and the flags that the error offers.
  const std::vector<std::array<std::string, 3>> cases = {
      {"", adam("adam_w_mode: false"), "--optimizer.type=adam"},
      {"--optimizer adam", adam("adam_w_mode: false"), "--optimizer.type=adam"},
      {"", adam("bias_correction: false"), "--optimizer.bias_correction=none"},
      {"", adam("betas: [0.8, 0.999]"), "--adam-beta1 0.8"},
      {"", adam("betas: [0.9, 0.95]"), "--adam-beta2 0.95"},
      {"", adam("eps: 0.001"), "--adam-eps 0.001"},
      {"", adam("weight_decay: 0.25"), "--weight-decay 0.25"},
      {"--optimizer sgd", "optimizer: {params: {momentum: 0.5}}", "--sgd-momentum 0.5"},
      {"--optimizer sgd", "optimizer: {params: {nesterov: true}}", "--optimizer.nesterov=true"},
      {"", "train_batch_size: 16", "--global-batch-size 16"},
      {"", "gradient_accumulation_steps: 3", "--global-batch-size 6"},
      {"--deepspeed_config @alone.json", "", "--deepspeed"},
      {"--use-rotary-position-embeddings --reset-position-ids", "", "--data.reset_positions=true"}};
  for (const auto& [flags, json, remedy] : cases) {
    EXPECT_THAT(error(flags, json), AllOf(HasSubstr("upstream ignores it"), EndsWith("add " + remedy)));
    EXPECT_EQ(error(fmt::format("{} {}", flags, remedy), json), "accepted");
  }
  EXPECT_EQ(error("--clip-grad 1.0", adam("betas: [0.9, 0.999], eps: 1e-8, weight_decay: 1e-2")), "accepted");
  EXPECT_THAT(error("--clip-grad 0.5", "{}"), HasSubstr(R"(write "gradient_clipping": 0.5)"));
  EXPECT_EQ(job("--clip-grad 0.5", "gradient_clipping: 0.5").optimizer.clip, 0.5);
  EXPECT_EQ(job("--clip-grad 0.5").optimizer.clip, 0.5);
  EXPECT_THAT(error("--lr-decay-tokens 960 --lr-warmup-fraction .1"), HasSubstr("as --lr-warmup-tokens"));

  ::setenv("WORLD_SIZE", "8", 1);
  EXPECT_THAT(error("", "", 2), HasSubstr("WORLD_SIZE, which differs"));
  EXPECT_EQ(error("", "", 8), "accepted");
  EXPECT_EQ(error("--global-batch-size 16", "", 2), "accepted");
  ::unsetenv("WORLD_SIZE");

  pretend_a_run("run", load(std::string(kRun) + "--optimizer.type=adam"));
  EXPECT_EQ(job("", adam("adam_w_mode: false")).optimizer.type, optim::Rule::adam);
}

TEST(MegatronJobs, WithoutSaveOnlyATrialKeepsNothing) {
  const auto run_of = [](std::string_view flags) {
    const std::string line = fmt::format("{}{}{}", kModel, kRun, flags);
    const std::vector<std::string_view> words = input::split_words(line);
    return input::Parameters("", "pretrain_gpt", translate({words.begin(), words.end()}, 1).overrides)
        .job()
        .run;
  };
  EXPECT_FALSE(run_of("").save);
  EXPECT_FALSE(run_of("--train-iters 5000 --exit-interval 100").save);
  EXPECT_FALSE(run_of("--train-iters 5000 --run.save=false").save);
  EXPECT_TRUE(run_of("--train-iters 101").save);
  EXPECT_EQ(run_of("--train-iters 5000 --save-interval 10").keep_every, std::nullopt);
}

TEST_F(MegatronFlags, ReproduceUpstreamsLearningRates) {
  const auto cases = nlohmann::json::parse(read_file(LOCKSTEP_SOURCE_DIR "/tests/data/megatron/lr.json"));
  const auto expect_rates = [](const Job& job, const nlohmann::json& recorded) {
    for (std::size_t at = 0; at < recorded["lr"].size(); ++at) {
      const Index updates = recorded["updates_done"][at];
      const double expected = recorded["lr"][at];
      EXPECT_NEAR(optim::learning_rate(job.optimizer, {updates, updates * job.train.global_batch}), expected,
                  1e-12 * expected)
          << recorded.value("name", recorded.value("type", "")) << " after " << updates;
    }
  };
  for (const auto& recorded : cases["megatron"]) {
    std::string flags;
    for (const auto& [flag, value] : recorded["flags"].items())
      flags += fmt::format("{} {} ", flag, value.is_string() ? value.get<std::string>() : value.dump());
    expect_rates(load(flags).job(), recorded);
  }
  for (const auto& recorded : cases["deepspeed"]) {
    const nlohmann::json json = {{"scheduler", {{"type", recorded["type"]}, {"params", recorded["params"]}}},
                                 {"optimizer", {{"params", {{"lr", recorded["optimizer_lr"]}}}}}};
    expect_rates(load("--train-iters 60", json.dump()).job(), recorded);
  }
}

TEST_F(MegatronFlags, LengthsCountSamplesOrTokens) {
  EXPECT_EQ(load("--lr 1 --global-batch-size 8 --train-samples 420").job().train.steps, 52);
  EXPECT_EQ(load("--lr 1 --global-batch-size 8 --train-samples 420").job().train.samples, 420);
  // Batches of 2 until 8 samples are done, of 4 until 16, and then of 6.
  EXPECT_EQ(
      load("--lr 1 --global-batch-size 6 --rampup-batch-size 2 2 16 --train-samples 40").job().train.steps,
      10);
  const Job by_tokens = job("--train-tokens 640 --lr-decay-tokens 960 --lr-warmup-tokens 64");
  EXPECT_EQ(by_tokens.optimizer.decay_steps, 30);
  EXPECT_EQ(by_tokens.optimizer.warmup_steps, 2);
  EXPECT_FALSE(by_tokens.train.is_finished(19, 608));
  EXPECT_TRUE(by_tokens.train.is_finished(20, 640));
  EXPECT_THAT(notes_on_schedule(job("--train-iters 200000 --lr-decay-iters 320000 --lr-warmup-fraction .01 "
                                    "--lr 1.5e-4 --min-lr 1e-5 --lr-decay-style cosine")),
              Contains(HasSubstr("5.398e-05")));
  EXPECT_THAT(notes_, Contains(HasSubstr("3200 iterations")));
}

TEST_F(MegatronFlags, AResumedRunKeepsWhatFollowedFromItsRanks) {
  pretend_a_run("run", load(kRun, "gradient_accumulation_steps: 1", 4));
  EXPECT_EQ(job("", "gradient_accumulation_steps: 1", 3).train.global_batch, 8);
  EXPECT_THAT(notes_, Contains(HasSubstr("stays 8")));
  const optim::Settings kept = job("--lr 5 --train-iters 900 --use-checkpoint-opt_param-scheduler").optimizer;
  EXPECT_EQ(kept.lr, 1e-3);
  EXPECT_EQ(kept.decay_steps, 100);
  const std::string saved = read_file(scratch_ / "run/input.ini");
  EXPECT_THROW(load("--train-iters 100 --lr 5").check_resume({saved, 8}), InputError);
  EXPECT_NO_THROW(load("--train-iters 100 --lr 5 --override-opt_param-scheduler").check_resume({saved, 8}));
}

TEST_F(MegatronFlags, LoadNamesACheckpointOrIsRefusedAsUpstreams) {
  EXPECT_EQ(job("--load @run").run.resume_from, "");
  EXPECT_THAT(notes_, Contains(HasSubstr("starts from random weights")));
  for (const char* same : {"--load @run/", "--load @./run", "--load @run --save @run/"})
    EXPECT_EQ(error(same), "accepted") << same;
  EXPECT_THAT(error("--load @rnu"), HasSubstr("rnu does not exist"));
  std::filesystem::create_directories(scratch_ / "old");
  EXPECT_THAT(error("--load @old"), HasSubstr("old has no checkpoint"));
  pretend_a_run("old", load(kRun));
  EXPECT_EQ(job("--load @old").run.resume_from, scratch_ / "old/checkpoints/step-00000008.h5");
  EXPECT_EQ(job("--load @old --load-tag global_step4").run.resume_from,
            scratch_ / "old/checkpoints/step-00000004.h5");
  EXPECT_THAT(error("--load @old --save @old --finetune"), HasSubstr("would overwrite"));
  scratch_.write("config.json", "{}");
  EXPECT_THAT(error("--load @ --save @ --finetune"), HasSubstr("cannot share a model's directory"));

  std::filesystem::create_directories(scratch_ / "theirs/global_step10");
  scratch_.write("theirs/global_step10/mp_rank_00_model_states.pt", "");
  for (const char* flags : {"--load @theirs", "--save @theirs", "--load @theirs/global_step10 --finetune"})
    EXPECT_THAT(error(flags), AllOf(HasSubstr(".pt checkpoints"), HasSubstr("Hugging Face")));
}

TEST_F(MegatronFlags, ASplitsFourthShareIsPassedOver) {
  EXPECT_EQ(job("--split 5,3,1,1").data.split, (std::array<double, 3>{5, 3, 1}));
  EXPECT_THAT(notes_, Contains(HasSubstr("counts as 5,3,1")));
  EXPECT_THAT(error("--split 9,x"), HasSubstr("--split 9,x has `x` where a share should be"));
}

TEST_F(MegatronFlags, AnInverseSquareRootWithoutWarmUpCountsSamples) {
  const optim::Settings optimizer =
      job("--lr-decay-style inverse-square-root --global-batch-size 4").optimizer;
  EXPECT_DOUBLE_EQ(optim::learning_rate(optimizer, {4, 16}), 1e-3 / 4);
}

// The model has 300 pieces, of which number 5 ends a text, and none for padding.
TEST_F(MegatronFlags, ASentencePieceModelGivesTheVocabularyAndTheEndOfADocument) {
  const std::string model = read_file(LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/sentencepiece.model");
  scratch_.write("tokenizer.model", model);
  const auto sizes = [&](const std::string& flags) {
    const Job found = job("--make-vocab-size-divisible-by 1 --tokenizer-type " + flags);
    return std::pair(found.model.vocabulary, found.data.documents.end_id.value());
  };
  using Sizes = std::pair<Index, Index>;
  EXPECT_EQ(sizes("GPTSentencePieceTokenizer --tokenizer-model @tokenizer.model"), Sizes(300, 5));
  EXPECT_EQ(sizes("HFTokenizer --tokenizer-model @"), Sizes(300, 5));
  EXPECT_EQ(sizes("SentencePieceTokenizer --tokenizer-model @tokenizer.model"), Sizes(305, 302));
  const std::string flags = " --tokenizer-model @tokenizer.model";
  EXPECT_EQ(job("--tokenizer-type Llama2Tokenizer" + flags).data.tokenizer, scratch_ / "tokenizer.model");
  EXPECT_EQ(job("--tokenizer-type SentencePieceTokenizer" + flags).data.tokenizer, "");

  scratch_.write("cut.model", model.substr(0, 999));
  EXPECT_THAT(error("--tokenizer-type Llama2Tokenizer --tokenizer-model @cut.model"),
              HasSubstr("is not a whole SentencePiece model"));
  EXPECT_THAT(error("--tokenizer-type Llama2Tokenizer --tokenizer-model @absent"), HasSubstr("No such file"));
  for (std::size_t size = 0; size < model.size(); size += 3) {
    const auto parsed = text::parse_sentencepiece(std::string_view(model).substr(0, size));
    EXPECT_TRUE(!parsed || (parsed->pieces.size() == 300 && parsed->end == 5)) << size;
  }
}

TEST_F(MegatronFlags, ARefusedResumeShowsTheKeyThatAFlagSets) {
  const std::string saved = load(kRun).effective_text();
  EXPECT_THAT(
      [&] {
        load("--train-iters 100 --lr 1e-3 --lr-warmup-fraction .1").check_resume({saved, 8});
      },
      ::testing::ThrowsMessage<InputError>(
          HasSubstr("--lr-warmup-fraction .1 (optimizer.warmup_steps = 10), but the checkpoint has 0")));
}

TEST(MegatronTables, EachNameHasOneRowAndEachRowARealKey) {
  input::Targets targets;
  const std::vector<input::Key> keys = input::declare_keys(targets);
  for (const Table* table : {&flag_table(), &json_table()}) {
    std::vector<std::string> names;
    for (const Option& option : options_of(*table)) {
      EXPECT_THAT(names, Not(Contains(option.name)));
      names.push_back(option.name);
      EXPECT_EQ(option.name.starts_with("--"), table == &flag_table()) << option.name;
      const std::string_view key = option.row->treatment.key;
      EXPECT_TRUE(key.empty() || input::find_key(key, keys) != nullptr) << key;
    }
  }
}

TEST(MegatronTables, AreInTheManual) {
  const char* const manual = LOCKSTEP_SOURCE_DIR "/docs/megatron-options.md";
  const std::string page = read_file(manual);
  const std::string_view marker = "-->\n\n";
  const std::string current = page.substr(0, page.find(marker) + marker.size()) + option_reference();
  if (std::getenv("LOCKSTEP_UPDATE_DOCS") != nullptr) replace_file(manual, current);
  EXPECT_EQ(read_file(manual), current) << "to regenerate it, run this test with LOCKSTEP_UPDATE_DOCS=1";
}

}  // namespace
}  // namespace lockstep::megatron
