#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cmath>

#include "megatron/rules.hpp"

namespace lockstep::megatron {
namespace {

constexpr std::array<std::string_view, 10> kScheduleKeys = {
    "optimizer.lr",          "optimizer.min_lr",          "optimizer.schedule",
    "optimizer.convention",  "optimizer.warmup_start_lr", "optimizer.warmup_steps",
    "optimizer.decay_steps", "optimizer.warmup_samples",  "optimizer.decay_samples",
    "optimizer.weight_decay"};

// The length that an --lr-decay-* or --lr-warmup-* flag gives, in samples.
double samples_of(const Item& item, const Job& job) {
  if (item.real() < 0) item.refuse("is negative; use 0 or more");
  if (item.name.ends_with("iters")) return item.real() * job.train.global_batch;
  return item.name.ends_with("tokens") ? item.real() / job.model.sequence : item.real();
}

// Of those that are not 0, as the flags are by default. A count of tokens outranks the others.
const Item* warmup_flag(const Given& given) {
  if (const Item* tokens = given.find("--lr-warmup-tokens")) return tokens;
  const Item* found = nullptr;
  for (const char* name : {"--lr-warmup-fraction", "--lr-warmup-iters", "--lr-warmup-samples"}) {
    const Item* item = given.find(name);
    if (item == nullptr || item->real() == 0) continue;
    if (found != nullptr) item->refuse(fmt::format("contradicts {}; remove one", found->citation));
    found = item;
  }
  return found;
}

void translate_megatron_schedule(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  const Job& job = draft.job();
  require(work, "optimizer.lr", "--lr");
  draft.otherwise("optimizer.schedule", "linear");
  if (!draft.has("train.steps") || !draft.has("train.global_batch") || !draft.has("model.sequence")) return;

  const double batch = job.train.global_batch;
  const Item* decay = given.find("--lr-decay-tokens --lr-decay-iters --lr-decay-samples --train-samples");
  const double end = decay != nullptr ? samples_of(*decay, job) : job.train.steps * batch;
  const Item* warmup = warmup_flag(given);
  double rise = warmup != nullptr ? samples_of(*warmup, job) : 0;
  if (warmup != nullptr && warmup->name.ends_with("fraction")) rise *= end;
  if (rise > 0 && rise >= end) warmup->refuse("does not end before the decay does; shorten it");

  // Steps are easier to read, and serve wherever both lengths are whole numbers of them. But without a
  // warm-up, the inverse square root falls from one sample, and not from one step.
  const bool falls_from_a_sample = job.optimizer.schedule == optim::Decay::inverse_square_root && rise == 0;
  if (!job.train.rampup.start && !falls_from_a_sample && std::fmod(end, batch) == 0 &&
      std::fmod(rise, batch) == 0) {
    if (decay != nullptr) draft.set("optimizer.decay_steps", end / batch, *decay);
    if (warmup != nullptr) draft.set("optimizer.warmup_steps", rise / batch, *warmup);
  } else {
    if (decay != nullptr) draft.set("optimizer.decay_samples", std::round(end), *decay);
    draft.otherwise("optimizer.decay_samples", end);
    if (warmup != nullptr) draft.set("optimizer.warmup_samples", rise, *warmup);
  }

  const bool has_own_length = decay != nullptr && decay->name != "--train-samples";
  if (warmup != nullptr && warmup->name.ends_with("fraction") && has_own_length) {
    draft.note("{} is a share of {}, not of the run: {:.10g} iterations", warmup->citation, decay->citation,
               rise / batch);
  }
}

void translate_deepspeed_schedule(Work& work, const Item& type) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  const optim::Settings& optimizer = draft.job().optimizer;
  if (const Item* flag = given.find("--lr-decay-* --lr-warmup-*"))
    flag->refuse(fmt::format("contradicts {}; keep the flags' schedule or the JSON's", type.citation));
  if (!draft.has("optimizer.schedule")) return;
  const bool by_ratios = optimizer.schedule == optim::Decay::cosine;
  if (const Item* foreign = given.find(by_ratios ? "scheduler.params.*_lr" : "scheduler.params.*_ratio"))
    foreign->refuse(fmt::format("does not belong to {}; remove it", type.text()));
  const auto parameter = [&](const std::string& name) { return given.find("scheduler.params." + name); };
  draft.note("{} sets the schedule; upstream has ignored it since DeepSpeed 0.14.5", type.citation);

  draft.set("optimizer.convention", "deepspeed-" + given.text("scheduler.params.warmup_type", "log"), type);
  draft.pass_on(parameter("warmup_num_steps"), "optimizer.warmup_steps");
  draft.otherwise("optimizer.warmup_steps", 1000);
  draft.pass_on(parameter("total_num_steps"), "optimizer.decay_steps");

  if (by_ratios) {
    if (!require(work, "optimizer.lr", "--lr")) return;
    if (const Item* ratio = parameter("warmup_min_ratio"))
      draft.set("optimizer.warmup_start_lr", ratio->real() * optimizer.lr, *ratio);
    if (const Item* ratio = parameter("cos_min_ratio"))
      draft.set("optimizer.min_lr", ratio->real() * optimizer.lr, *ratio);
    return draft.otherwise("optimizer.min_lr", 1e-4 * optimizer.lr);
  }
  if (const Item* peak = parameter("warmup_max_lr")) {
    // DeepSpeed never uses the optimizer's own rate then, so only --lr can contradict it.
    if (given.find("--lr") == nullptr) draft.replace("optimizer.lr", "", "");
    draft.pass_on(peak, "optimizer.lr");
  } else if (optimizer.schedule == optim::Decay::linear && given.find("--lr") == nullptr) {
    draft.replace("optimizer.lr", "0.001", type.citation);
  }
  require(work, "optimizer.lr", "--lr");
  draft.pass_on(parameter("warmup_min_lr"), "optimizer.warmup_start_lr");
  if (optimizer.schedule == optim::Decay::linear)
    draft.pass_on(parameter("warmup_min_lr"), "optimizer.min_lr");
}

void settle_resumed_schedule(Work& work) {
  Draft& draft = work.draft;
  const Item* flags_win = work.given.find("--override-*-scheduler");
  const Item* checkpoint_wins = work.given.find("--use-checkpoint-*-scheduler");
  if (flags_win != nullptr && checkpoint_wins != nullptr)
    flags_win->refuse(fmt::format("contradicts {}; remove one", checkpoint_wins->citation));
  if (flags_win != nullptr)
    draft.allow_changes(fmt::to_string(fmt::join(kScheduleKeys, ",")), flags_win->citation);
  if (checkpoint_wins == nullptr || work.resumed.empty()) return;

  auto saved = work.resumed;
  if (!saved.contains("optimizer.decay_samples"))
    saved.emplace("optimizer.decay_steps", saved["train.steps"]);
  for (const std::string_view key : kScheduleKeys)
    draft.replace(key, saved[std::string(key)], checkpoint_wins->citation);
}

}  // namespace

void translate_schedule(Work& work) {
  if (const Item* type = work.given.find("scheduler.type")) {
    translate_deepspeed_schedule(work, *type);
  } else if (const Item* parameter = work.given.find("scheduler.*")) {
    parameter->refuse("belongs to no schedule; add scheduler.type");
  } else {
    translate_megatron_schedule(work);
  }
  settle_resumed_schedule(work);
}

}  // namespace lockstep::megatron
