#include "input/keys.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <utility>

#include "core/error.hpp"

namespace lockstep::input {
namespace {

// Within these bounds the bytes of a model's state or activations stay below 2^60, a run's tokens below 2^63,
// and a micro-batch's tokens fit an int.
constexpr Index kMostLayers = 1 << 10;
constexpr Index kMostHidden = 1 << 17;
constexpr Index kMostHeads = 1 << 10;
constexpr Index kMostSequence = 1 << 22;
constexpr Index kMostVocabulary = 1 << 24;
constexpr Index kMostBatch = 1 << 20;
constexpr Index kMostSteps = 1'000'000'000'000;
constexpr Index kMostMicroBatchTokens = 1 << 24;
constexpr Index kMostRunTokens = 1'000'000'000'000'000'000;

Default required() { return {Default::Kind::required, "required"}; }

Default unset(std::string_view meaning = "none") { return {Default::Kind::unset, meaning}; }

Default is(std::string_view value) {
  return {Default::Kind::constant, value, [value] { return std::string(value); }};
}

template <class Rule>
Default follows(std::string_view description, Rule rule) {
  return {Default::Kind::follows, description, [rule] { return fmt::to_string(rule()); }};
}

Default named_after(const std::string& file_name) {
  return {Default::Kind::computed, "runs/ and the input's name without its extension",
          [&file_name] { return "runs/" + std::filesystem::path(file_name).stem().string(); }};
}

std::string divisors(Index number, Index most) {
  std::vector<Index> found;
  for (Index divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return fmt::format("{}", fmt::join(found, ", "));
}

}  // namespace

std::vector<Key> declare_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;
  data::Settings& data = targets.job.data;
  train::Settings& train = targets.job.train;
  optim::Settings& optimizer = targets.job.optimizer;
  train::RunSettings& run = targets.job.run;

  // clang-format off
  return {
    {"model.family", choice(model.family, {"gpt"}, {"llama", "qwen2", "convnet"}), is("gpt"), fixed,
     "The architecture."},
    {"model.layers", count(model.layers, 1, kMostLayers), required(), fixed,
     "Transformer blocks."},
    {"model.hidden", count(model.hidden, 1, kMostHidden), required(), fixed,
     "Width of the residual stream."},
    {"model.heads", count(model.heads, 1, kMostHeads), required(), fixed,
     "Attention heads; must divide model.hidden."},
    {"model.ffn_hidden", count(model.ffn_hidden, 1, 4 * kMostHidden),
     follows("4 * model.hidden", [&] { return 4 * model.hidden; }), fixed,
     "Width of the feed-forward layer."},
    {"model.sequence", count(model.sequence, 1, kMostSequence), required(), fixed,
     "Tokens in a sample."},
    {"model.vocabulary", count(model.vocabulary, 1, kMostVocabulary), unset("what the tokenizer needs"), fixed,
     "Rows of the embedding; may exceed what the tokenizer needs."},
    {"model.dropout", real(model.dropout, 0, 0.999), is("0"), guarded,
     "Dropout rate after the embedding and after each branch."},
    {"model.attention_dropout", real(model.attention_dropout, 0, 0.999),
     follows("model.dropout", [&] { return model.dropout; }), guarded,
     "Dropout rate on the attention probabilities."},
    {"model.init_std", real(model.init_std, 0, 10), is("0.02"), guarded,
     "Standard deviation of the initial weights."},
    {"model.norm_epsilon", real(model.norm_epsilon, 1e-30, 1), is("1e-5"), guarded,
     "Added to the variance in layer normalisation."},
    {"model.from", not_supported("remove it to start from random weights"), unset(), free},

    {"data.path", dataset_path(data.path), required(), free,
     "The dataset's prefix: its files are PREFIX.bin and PREFIX.idx."},
    {"data.split", split(data.split), is("949,50,1"), guarded,
     "Shares of the data for training, validation and test; missing ones are 0."},
    {"data.order", choice(data.order, {"stream"}, {"megatron"}), is("stream"), guarded,
     "The order of samples: stream visits the windows in a fresh permutation each epoch."},
    {"data.tokenizer", path(data.tokenizer), unset(), free,
     "The tokenizer of a dataset without PREFIX.json; model.vocabulary alone will do too."},

    {"train.steps", count(train.steps, 1, kMostSteps), required(), free,
     "Updates in the whole run. Raise it to extend a run."},
    {"train.epochs", not_supported("give the length as train.steps"), unset(), free},
    {"train.global_batch", count(train.global_batch, 1, kMostBatch), is("8"), guarded,
     "Samples per update, whatever the number of ranks; a multiple of train.micro_batch."},
    {"train.micro_batch", count(train.micro_batch, 1, kMostBatch), is("1"), guarded,
     "Samples that a rank computes at once."},
    {"train.precision", choice(train.precision, {"fp32"}, {"bf16", "fp16"}), is("fp32"), guarded,
     "The type of working weights, activations and gradient messages."},
    {"train.recompute", choice(train.recompute, {"none", "full"}), is("none"), free,
     "With full, only each block's input is kept, and the backward pass recomputes the rest."},
    {"train.seed", count(train.seed, 0, std::numeric_limits<Index>::max()), is("1234"), guarded,
     "Decides the initial weights, the order of samples and the dropout masks."},
    {"train.reproducible", only_true(), is("true"), guarded,
     "Sum gradients in a fixed order, so that every layout gives the same bits."},
    {"train.eval_every", count(train.eval_every, 0, kMostSteps), is("1000"), free,
     "Steps between validations, with one more after the last step; 0: never."},
    {"train.eval_batches", count(train.eval_batches, 1, kMostBatch), is("10"), free,
     "Global batches in a validation, the same ones each time."},

    {"optimizer.type", choice(optimizer.type, {"adamw"}), is("adamw"), guarded,
     "The update rule."},
    {"optimizer.lr", real(optimizer.lr, 0, 1e30), required(), guarded,
     "The learning rate at the end of the warm-up."},
    {"optimizer.min_lr", real(optimizer.min_lr, 0, 1e30), is("0"), guarded,
     "The learning rate at the end of the decay; at most optimizer.lr."},
    {"optimizer.schedule", choice(optimizer.schedule, {"constant", "linear", "cosine", "inverse-square-root"}),
     is("cosine"), guarded,
     "How the learning rate decays after the warm-up."},
    {"optimizer.warmup_steps", count(optimizer.warmup_steps, 0, kMostSteps), is("0"), guarded,
     "Steps over which the learning rate rises linearly."},
    {"optimizer.decay_steps", count(optimizer.decay_steps, 1, kMostSteps),
     follows("train.steps", [&] { return train.steps; }), guarded,
     "The step at which the decay ends, counting the warm-up."},
    {"optimizer.beta1", real(optimizer.beta1, 0, 0.999999), is("0.9"), guarded,
     "Decay of the gradient's running mean."},
    {"optimizer.beta2", real(optimizer.beta2, 0, 0.999999), is("0.999"), guarded,
     "Decay of the squared gradient's running mean."},
    {"optimizer.epsilon", real(optimizer.epsilon, 1e-30, 1), is("1e-8"), guarded,
     "Added to the update's denominator."},
    {"optimizer.weight_decay", real(optimizer.weight_decay, 0, 100), is("0.01"), guarded,
     "Decoupled weight decay."},
    {"optimizer.clip", real(optimizer.clip, 0, 1e30), is("1"), guarded,
     "The largest global gradient norm; 0: no limit."},

    {"zero.stage", count(targets.job.zero.stage, 0, 3), is("2"), free,
     "What the ranks shard. 0: nothing; 1 and 2: optimizer state and gradients; 3: the weights too."},
    {"zero.offload", only_word("none", {"cpu", "nvme"}), is("none"), free,
     "Where state is kept outside the device's memory."},
    {"zero.offload_path", not_supported("remove it"), unset(), free},

    {"parallel.tensor", only_one(), is("1"), guarded,
     "Ranks that share each layer's matrices."},
    {"parallel.pipeline", only_one(), is("1"), guarded,
     "Pipeline stages."},

    {"run.dir", path(run.dir), named_after(targets.file_name), free,
     "The directory that the run writes to, and resumes from."},
    {"run.log_every", count(run.log_every, 1, kMostSteps), is("100"), free,
     "Steps between progress lines; metrics.csv has every step."},
    {"run.save_every", count(run.save_every, 0, kMostSteps), is("10000"), free,
     "Steps between checkpoints; 0: only when stopping."},
    {"run.keep", count(run.keep, 1, kMostSteps), is("3"), free,
     "How many of the newest checkpoints are kept."},
    {"run.keep_every", count(run.keep_every, 1, kMostSteps), unset(), free,
     "Checkpoints at multiples of this step are never deleted."},
    {"run.walltime", duration(run.walltime), unset("what the scheduler says"), free,
     "Save and pause before this much time has passed."},
    {"run.stop_after", count(run.stop_after, 1, kMostSteps), unset(), free,
     "Save and stop once this step is done."},
    {"run.hang_timeout", duration(run.hang_timeout), is("30m"), free,
     "End the job when a rank has kept the others waiting this long; 0: never."},
    {"run.instruction_set", word(run.instruction_set, {"auto", "avx512", "avx2", "portable"}), is("auto"), free,
     "The CPU kernels' instructions; auto takes the widest set that all ranks have."},
    {"run.resume_from", path(run.resume_from), unset("the newest whole checkpoint in run.dir"), free,
     "A checkpoint file to resume from."},
    {"run.allow_changes", key_names(targets.allow_changes), unset(), free,
     "Guarded keys that may differ from the checkpoint's on resuming."},
  };
  // clang-format on
}

void check_combination(const train::Job& job) {
  const model::Settings& model = job.model;
  const train::Settings& train = job.train;
  if (model.hidden % model.heads != 0) {
    throw SettingError("model.heads", fmt::format("does not divide model.hidden = {}; use one of {}",
                                                  model.hidden, divisors(model.hidden, kMostHeads)));
  }
  if (const Index excess = train.global_batch % train.micro_batch; excess != 0) {
    throw SettingError(
        "train.global_batch",
        fmt::format("is not a multiple of train.micro_batch = {}; use {}, or a micro_batch of {}",
                    train.micro_batch, train.global_batch - excess + train.micro_batch,
                    divisors(train.global_batch, train.micro_batch)));
  }
  if (const Index most = kMostMicroBatchTokens / model.sequence; train.micro_batch > most) {
    throw SettingError("train.micro_batch",
                       fmt::format("times model.sequence = {} is more than {} tokens; use at most {}",
                                   model.sequence, kMostMicroBatchTokens, most));
  }
  if (const Index most = kMostRunTokens / (train.global_batch * model.sequence); train.steps > most) {
    throw SettingError("train.steps",
                       fmt::format("makes a run of more than 1e18 tokens; use at most {}", most));
  }
  if (job.optimizer.min_lr > job.optimizer.lr) {
    throw SettingError(
        "optimizer.min_lr",
        fmt::format("is above optimizer.lr = {}; lower it, or raise optimizer.lr", job.optimizer.lr));
  }
}

}  // namespace lockstep::input
