#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cmath>

#include "input/text.hpp"
#include "megatron/rules.hpp"
#include "optim/optimizer.hpp"

namespace lockstep::megatron {
namespace {

using optim::Rule;

// Megatron's "adam" is its default, and leaves the kind of Adam to the JSON.
Rule choose_rule(Rules& rules) {
  Draft& draft = rules.draft;
  const Rule& rule = draft.job().optimizer.type;
  const Item* flag = rules.given.find("--optimizer");
  if (flag != nullptr && flag->text() == "sgd") draft.set("optimizer.type", "sgd", *flag);
  const Rule named = draft.has("optimizer.type") ? rule : Rule::adamw;
  if (flag != nullptr && flag->text() == "adam" && named != Rule::one_bit_adam)
    draft.set("optimizer.type", "adamw", *flag);

  const Item* decouples = rules.given.find("optimizer.params.adam_w_mode");
  if (decouples == nullptr || decouples->is_on()) return named;
  if (named != Rule::adamw || input::folded(rules.given.text("optimizer.type")) == "adamw") {
    draft.note("{} has no effect here: it belongs to Adam", decouples->citation);
    return named;
  }
  draft.replace("optimizer.type", "adam", decouples->citation);
  return rule;
}

// For the options `names`, which only `owner` has. `applies` is whether that is the job's optimizer.
void pass_on_if(bool applies, std::string_view owner, Rules& rules, std::string_view names,
                std::string_view key) {
  for (const std::string_view name : input::split_words(names)) {
    const Item* item = rules.given.find(name);
    if (applies) rules.draft.pass_on(item, key);
    if (!applies && item != nullptr)
      rules.draft.note("{} has no effect here: it belongs to {}", item->citation, owner);
  }
}

void translate_correction(Rules& rules, Rule rule) {
  const Item* correction = rules.given.find("optimizer.params.bias_correction");
  if (correction == nullptr || correction->is_on() || rule == Rule::one_bit_adam) return;
  if (optim::has_correction(rule)) return rules.draft.set("optimizer.bias_correction", "none", *correction);
  rules.draft.note("{} has no effect here: it belongs to Adam and Lamb", correction->citation);
}

// Where those of the optimizer that the JSON names are not ours.
void take_deepspeed_defaults(Rules& rules, Rule rule) {
  Draft& draft = rules.draft;
  if (rules.given.find("optimizer.type") == nullptr) return;
  if (rule == Rule::sgd && rules.given.find("--optimizer") == nullptr)
    draft.otherwise("optimizer.momentum", 0);
  if (rule == Rule::lion) draft.otherwise("optimizer.beta2", 0.999);
  if (rule == Rule::lamb) {
    draft.otherwise("optimizer.bias_correction", "lr");
    draft.otherwise("optimizer.min_trust", 0.01);
    draft.otherwise("optimizer.max_trust", 10);
  }
}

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

void translate_megatron_schedule(Rules& rules) {
  const Given& given = rules.given;
  Draft& draft = rules.draft;
  const Job& job = draft.job();
  rules.require("optimizer.lr", "--lr");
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

void translate_deepspeed_schedule(Rules& rules, const Item& type) {
  const Given& given = rules.given;
  Draft& draft = rules.draft;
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
    if (!rules.require("optimizer.lr", "--lr")) return;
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
  rules.require("optimizer.lr", "--lr");
  draft.pass_on(parameter("warmup_min_lr"), "optimizer.warmup_start_lr");
  if (optimizer.schedule == optim::Decay::linear)
    draft.pass_on(parameter("warmup_min_lr"), "optimizer.min_lr");
}

void settle_resumed_schedule(Rules& rules) {
  Draft& draft = rules.draft;
  draft.otherwise("optimizer.smooth_changes", "false");  // upstream jumps to the flags' schedule
  const Item* flags_win = rules.given.find("--override-*-scheduler");
  const Item* checkpoint_wins = rules.given.find("--use-checkpoint-*-scheduler");
  if (flags_win != nullptr && checkpoint_wins != nullptr)
    flags_win->refuse(fmt::format("contradicts {}; remove one", checkpoint_wins->citation));
  if (flags_win != nullptr)
    draft.allow_changes(fmt::to_string(fmt::join(kScheduleKeys, ",")), flags_win->citation);
  if (checkpoint_wins == nullptr || rules.resumed.empty()) return;

  auto saved = rules.resumed;
  if (!saved.contains("optimizer.decay_samples"))
    saved.emplace("optimizer.decay_steps", saved["train.steps"]);
  for (const std::string_view key : kScheduleKeys)
    draft.replace(key, saved[std::string(key)], checkpoint_wins->citation);
}

}  // namespace

void Rules::translate_optimizer() {
  const Rule rule = choose_rule(*this);
  if (const Item* betas = given.find("optimizer.params.betas")) {
    if (betas->values.size() != 2) betas->refuse("is not a pair; write one such as [0.9, 0.999]");
    draft.set("optimizer.beta1", betas->values[0], *betas);
    draft.set("optimizer.beta2", betas->values[1], *betas);
  }
  pass_on_if(rule == Rule::sgd, "SGD", *this, "--sgd-momentum optimizer.params.momentum",
             "optimizer.momentum");
  pass_on_if(rule == Rule::sgd, "SGD", *this, "optimizer.params.nesterov", "optimizer.nesterov");
  pass_on_if(rule == Rule::lamb, "Lamb", *this, "optimizer.params.min_coeff", "optimizer.min_trust");
  pass_on_if(rule == Rule::lamb, "Lamb", *this, "optimizer.params.max_coeff", "optimizer.max_trust");
  pass_on_if(rule == Rule::one_bit_adam, "OneBitAdam", *this, "optimizer.params.freeze_step",
             "optimizer.freeze_step");
  translate_correction(*this, rule);
  take_deepspeed_defaults(*this, rule);
  if (rule == Rule::one_bit_adam) {
    draft.otherwise("optimizer.freeze_step", 100000);
    draft.note("OneBitAdam warms up as AdamW, with corrected moments; DeepSpeed's never corrects them");
  }
  const Item* type = given.find("optimizer.type");
  if (type != nullptr && rule != Rule::adamw && rule != Rule::adam && given.text("--optimizer") != "sgd")
    draft.note("{} chooses the optimizer; upstream ignores it, and takes AdamW", type->citation);
}

void Rules::translate_schedule() {
  if (const Item* type = given.find("scheduler.type")) {
    translate_deepspeed_schedule(*this, *type);
  } else if (const Item* parameter = given.find("scheduler.*")) {
    parameter->refuse("belongs to no schedule; add scheduler.type");
  } else {
    translate_megatron_schedule(*this);
  }
  settle_resumed_schedule(*this);
}

}  // namespace lockstep::megatron
