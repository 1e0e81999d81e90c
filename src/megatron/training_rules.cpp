#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "input/layout_limits.hpp"
#include "input/sections.hpp"
#include "input/values.hpp"
#include "megatron/rules.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::megatron {
namespace {

Index size_of(const Draft& draft, std::string_view key) {
  const Assignment* size = draft.find(key);
  return size != nullptr ? input::parse_count(size->value) : 1;
}

// DeepSpeed's rule: the global batch is the micro-batch, times the accumulation, times the ranks.
void check_accumulation(Work& work, const Item& accumulation) {
  const TrainSettings& train = work.draft.job().train;
  const Index of_a_rank = train.micro_batch * accumulation.count();
  if (of_a_rank * work.data_ranks() == train.global_batch) return;
  // The job may go on in another allocation, and its input may be printed outside any.
  if (!work.resumed.empty() || (work.given.is_on("--print-input") && train.global_batch % of_a_rank == 0)) {
    return work.draft.note("{} does not fit {}; the global batch stays {}", accumulation.citation,
                           counted(work.data_ranks(), "rank"), train.global_batch);
  }
  accumulation.refuse(
      fmt::format("makes a batch of {} from micro-batches of {} on {}, which contradicts {}; make them "
                  "agree, or remove it",
                  of_a_rank * work.data_ranks(), train.micro_batch, counted(work.data_ranks(), "rank"),
                  work.draft.find("train.global_batch")->citation));
}

void translate_rampup(Work& work, const Item& rampup) {
  if (rampup.values.size() != 3)
    rampup.refuse("is not three numbers; give the first batch, the increment, and the ramp's samples");
  work.draft.set("train.rampup_start", rampup.values[0], rampup);
  work.draft.set("train.rampup_increment", rampup.values[1], rampup);
  work.draft.set("train.rampup_samples", rampup.values[2], rampup);
}

// The ramp-up may come from overrides, whose defaults the draft does not fill in.
Index steps_in_samples(const Draft& draft, Index samples) {
  TrainSettings settings = draft.job().train;
  if (!draft.has("train.rampup_increment")) settings.rampup.increment = settings.micro_batch;
  input::check_rampup(settings);
  return plan::BatchSizes(settings).steps_in(samples);
}

// Under DeepSpeed only the JSON counts, and scripts keep flags such as --loss-scale 12 that would do harm.
void translate_scale_flag(Work& work, std::string_view name, std::string_view key) {
  const Item* flag = work.given.find(name);
  if (flag == nullptr || !work.with_deepspeed()) return work.draft.pass_on(flag, key);
  const auto saved = work.resumed.find(key);
  if (!work.draft.has(key) && saved != work.resumed.end() && input::parse_real(saved->second) == flag->real())
    return work.draft.pass_on(flag, key);  // a run goes on as it began
  work.draft.note("{} has no effect, as under DeepSpeed; the JSON's fp16 block sets the loss scale",
                  flag->citation);
}

}  // namespace

Index Work::tensor_ranks() const { return size_of(draft, "parallel.tensor"); }

Index Work::data_ranks() const {
  return std::max<Index>(1, ranks / (tensor_ranks() * size_of(draft, "parallel.pipeline")));
}

// DeepSpeed counts elements, and accepts any number of them.
void translate_messages(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  const auto pass_on_bucket = [&](std::string_view name, std::string_view key) {
    if (const Item* size = given.find(name))
      draft.set(key, std::clamp(size->count(), input::kLeastBucket, input::kMostBucket), *size);
  };
  pass_on_bucket("zero_optimization.reduce_bucket_size", "zero.reduce_bucket");
  pass_on_bucket("zero_optimization.allgather_bucket_size", "zero.gather_bucket");
  if (const Item* overlap = given.find("zero_optimization.overlap_comm"))
    draft.set("zero.reduce_depth", overlap->is_on() ? 1 : 0, *overlap);
  if (const Item* ahead = given.find("zero_optimization.*prefetch_bucket_size")) {
    const Index hidden = draft.job().model.hidden;
    const Index layers = hidden > 0 ? ahead->count() / (12 * hidden * hidden) : 1;
    draft.set("zero.prefetch_depth", ahead->count() > 0 ? std::clamp<Index>(layers, 1, input::kMostDepth) : 0,
              *ahead);
  }
}

void translate_layout(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  if (given.find("--zero-stage") != nullptr && given.find("zero_optimization.stage") == nullptr)
    draft.note("--zero-stage chooses the stage; upstream takes it from the JSON alone");
  draft.otherwise("zero.stage", given.is_on("--use-distributed-optimizer") ? 1 : 0);

  if (given.text("--recompute-granularity") == "full")
    draft.set("train.recompute", "full", *given.find("--recompute-granularity"));
  if (given.is_on("--checkpoint-activations") &&
      given.find("--deepspeed-activation-checkpointing --recompute-method") == nullptr)
    draft.note(
        "--checkpoint-activations recomputes each layer, without the second flag that upstream now needs");

  if (const Item* minutes = given.find("--distributed-timeout-minutes"))
    draft.set("run.hang_timeout", fmt::format("{}m", minutes->count()), *minutes);
  const char* const world_size = std::getenv("WORLD_SIZE");
  if (std::string_view(world_size != nullptr ? world_size : "1") != std::to_string(work.ranks)) {
    draft.note("the job has MPI's {}; upstream would believe WORLD_SIZE, which {}",
               counted(work.ranks, "rank"), world_size != nullptr ? "differs" : "is not set");
  }
}

void translate_batch(Work& work) {
  Draft& draft = work.draft;
  const TrainSettings& train = draft.job().train;
  const Item* accumulation = work.given.find("gradient_accumulation_steps");
  const Index rounds = accumulation != nullptr ? accumulation->count_within(1, 1 << 20) : 1;
  // Sizes that follow from the number of ranks are those of the run's first job.
  const auto derive = [&](const char* key, Index size) {
    if (draft.has(key)) return;
    const auto saved = work.resumed.find(key);
    draft.otherwise(key, saved != work.resumed.end() ? saved->second : std::to_string(size));
    if (size_of(draft, key) != size)
      draft.note("{} stays {}, as in the checkpoint; this job's ranks would make it {}", key, saved->second,
                 size);
  };
  const bool can_derive = draft.has("train.global_batch") && work.with_deepspeed();
  if (!can_derive && !require(work, "train.micro_batch", "--micro-batch-size")) return;
  derive("train.micro_batch", std::max<Index>(1, train.global_batch / (rounds * work.data_ranks())));
  derive("train.global_batch", train.micro_batch * rounds * work.data_ranks());
  if (accumulation != nullptr) check_accumulation(work, *accumulation);
}

void translate_length(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  if (const Item* samples = given.find("--train-samples")) {
    if (const Item* other = given.find("--train-iters --lr-decay-iters"))
      other->refuse(fmt::format("does not go with {}; count in iterations or in samples", samples->citation));
    if (!draft.has("train.micro_batch") || !draft.has("train.global_batch")) return;
    if (const Item* rampup = given.find("--rampup-batch-size")) translate_rampup(work, *rampup);
    const Index steps = steps_in_samples(draft, samples->count_within(1, input::kMostRunTokens));
    if (steps == 0) samples->refuse("is less than one global batch; raise it");
    draft.set("train.steps", steps, *samples);
    draft.pass_on(samples, "data.order_samples");
  } else if (const Item* other = given.find("--rampup-batch-size --lr-decay-samples")) {
    if (!given.has_written("--train-samples"))
      other->refuse("counts samples; give the length of the run as --train-samples");
  }
  require(work, "train.steps", "--train-iters --train-samples");

  if (const Item* batches = given.find("--eval-iters"); batches != nullptr && batches->count() == 0) {
    draft.replace("train.eval_every", "0", batches->citation);
  } else {
    draft.pass_on(batches, "train.eval_batches");
    draft.otherwise("train.eval_batches", 100);
  }
}

void translate_precision(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  for (const auto& [block, precision] :
       {std::pair<std::string, std::string>{"fp16", "fp16"}, {"bf16", "bf16"}, {"bfloat16", "bf16"}}) {
    const Item* enabled = given.find(block + ".enabled");
    const Item* flag = given.find("--" + precision);
    if (enabled == nullptr) continue;
    if (enabled->is_on()) draft.set("train.precision", precision, *enabled);
    if (!enabled->is_on() && flag != nullptr)
      enabled->refuse(fmt::format("contradicts {}; make them agree, or remove one", flag->citation));
  }
  const bool scales = draft.job().train.precision == Precision::fp16;
  if (const Item* power = given.find("fp16.initial_scale_power"); power != nullptr && scales)
    draft.set("train.initial_loss_scale", std::exp2(power->count_within(0, 64)), *power);
  translate_scale_flag(work, "--loss-scale", "train.loss_scale");
  translate_scale_flag(work, "--initial-loss-scale", "train.initial_loss_scale");
  translate_scale_flag(work, "--min-loss-scale", "train.min_loss_scale");
  translate_scale_flag(work, "--loss-scale-window", "train.loss_scale_window");
  translate_scale_flag(work, "--hysteresis", "train.hysteresis");
  if (scales) draft.otherwise("train.initial_loss_scale", std::exp2(work.with_deepspeed() ? 16 : 32));
}

}  // namespace lockstep::megatron
