#include "input/text.hpp"
#include "megatron/rules.hpp"
#include "optim/optimizer.hpp"

namespace lockstep::megatron {
namespace {

using optim::Rule;

// Megatron's "adam" is its default, and leaves the kind of Adam to the JSON.
Rule choose_rule(Work& work) {
  Draft& draft = work.draft;
  const Rule& rule = draft.job().optimizer.type;
  const Item* flag = work.given.find("--optimizer");
  if (flag != nullptr && flag->text() == "sgd") draft.set("optimizer.type", "sgd", *flag);
  const Rule named = draft.has("optimizer.type") ? rule : Rule::adamw;
  if (flag != nullptr && flag->text() == "adam" && named != Rule::one_bit_adam)
    draft.set("optimizer.type", "adamw", *flag);

  const Item* decouples = work.given.find("optimizer.params.adam_w_mode");
  if (decouples == nullptr || decouples->is_on()) return named;
  if (named != Rule::adamw || input::folded(work.given.text("optimizer.type")) == "adamw") {
    draft.note("{} has no effect here: it belongs to Adam", decouples->citation);
    return named;
  }
  draft.replace("optimizer.type", "adam", decouples->citation);
  return rule;
}

// For the options `names`, which only `owner` has. `applies` is whether that is the job's optimizer.
void pass_on_if(bool applies, std::string_view owner, Work& work, std::string_view names,
                std::string_view key) {
  for (const std::string_view name : input::split_words(names)) {
    const Item* item = work.given.find(name);
    if (applies) work.draft.pass_on(item, key);
    if (!applies && item != nullptr)
      work.draft.note("{} has no effect here: it belongs to {}", item->citation, owner);
  }
}

void translate_correction(Work& work, Rule rule) {
  const Item* correction = work.given.find("optimizer.params.bias_correction");
  if (correction == nullptr || correction->is_on() || rule == Rule::one_bit_adam) return;
  if (optim::has_correction(rule)) return work.draft.set("optimizer.bias_correction", "none", *correction);
  work.draft.note("{} has no effect here: it belongs to Adam and Lamb", correction->citation);
}

// Where those of the optimizer that the JSON names are not ours.
void take_deepspeed_defaults(Work& work, Rule rule) {
  Draft& draft = work.draft;
  if (work.given.find("optimizer.type") == nullptr) return;
  if (rule == Rule::sgd && work.given.find("--optimizer") == nullptr)
    draft.otherwise("optimizer.momentum", 0);
  if (rule == Rule::lion) draft.otherwise("optimizer.beta2", 0.999);
  if (rule == Rule::lamb) {
    draft.otherwise("optimizer.bias_correction", "lr");
    draft.otherwise("optimizer.min_trust", 0.01);
    draft.otherwise("optimizer.max_trust", 10);
  }
}

}  // namespace

void translate_optimizer(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  const Rule rule = choose_rule(work);
  if (const Item* betas = given.find("optimizer.params.betas")) {
    if (betas->values.size() != 2) betas->refuse("is not a pair; write one such as [0.9, 0.999]");
    draft.set("optimizer.beta1", betas->values[0], *betas);
    draft.set("optimizer.beta2", betas->values[1], *betas);
  }
  pass_on_if(rule == Rule::sgd, "SGD", work, "--sgd-momentum optimizer.params.momentum",
             "optimizer.momentum");
  pass_on_if(rule == Rule::sgd, "SGD", work, "optimizer.params.nesterov", "optimizer.nesterov");
  pass_on_if(rule == Rule::lamb, "Lamb", work, "optimizer.params.min_coeff", "optimizer.min_trust");
  pass_on_if(rule == Rule::lamb, "Lamb", work, "optimizer.params.max_coeff", "optimizer.max_trust");
  pass_on_if(rule == Rule::one_bit_adam, "OneBitAdam", work, "optimizer.params.freeze_step",
             "optimizer.freeze_step");
  translate_correction(work, rule);
  take_deepspeed_defaults(work, rule);
  if (rule == Rule::one_bit_adam) {
    draft.otherwise("optimizer.freeze_step", 100000);
    draft.note("OneBitAdam warms up as AdamW, with corrected moments; DeepSpeed's never corrects them");
  }
  const Item* type = given.find("optimizer.type");
  if (type != nullptr && rule != Rule::adamw && rule != Rule::adam && given.text("--optimizer") != "sgd")
    draft.note("{} chooses the optimizer; upstream ignores it, and takes AdamW", type->citation);
}

}  // namespace lockstep::megatron
