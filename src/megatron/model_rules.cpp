#include <algorithm>
#include <string>

#include "megatron/rules.hpp"

namespace lockstep::megatron {
namespace {

// Upstream passes over any share after the third.
void translate_split(Rules& rules) {
  const Item* split = rules.given.find("--split");
  if (split == nullptr) return rules.draft.otherwise("data.split", "969,30,1");
  std::string shares = split->text();
  while (std::ranges::count(shares, ',') + std::ranges::count(shares, '/') > 2)
    shares.erase(shares.find_last_of(",/"));
  if (shares != split->text()) rules.draft.note("{} counts as {}, as upstream", split->citation, shares);
  rules.draft.set("data.split", shares, *split);
}

void translate_positions(Rules& rules) {
  const Given& given = rules.given;
  const bool rotary = given.is_on("--use-rotary-position-embeddings");
  if (const Item* none = given.find("--no-position-embedding"); none != nullptr && !rotary)
    none->refuse("leaves the model without positions; add --use-rotary-position-embeddings");
  for (const auto& [flag, key] : {std::pair{"--rotary-position-embeddings-theta", "model.rotary_theta"},
                                  {"--rotary-percent", "model.rotary_share"}}) {
    const Item* item = given.find(flag);
    if (rotary) rules.draft.pass_on(item, key);
    if (!rotary && item != nullptr) rules.draft.note("{} has no effect: positions are not rotary", flag);
  }
  if (rotary || given.find("--num-key-value-heads") != nullptr) {
    rules.draft.note(
        "rotary positions and grouped queries are Hugging Face's; upstream's have been broken since December "
        "2024");
  }
}

// Upstream looks at it after --openai-gelu and before the other activations.
void translate_onnx_safe(Rules& rules) {
  const Item* flag = rules.given.find("--onnx-safe");
  if (flag == nullptr || rules.given.is_on("--openai-gelu")) return;
  if (!flag->is_on())
    flag->refuse("is true upstream, as any value is; write True for the exact GELU, or remove it");
  rules.draft.set("model.activation", "gelu", *flag);
}

}  // namespace

void Rules::translate_model() {
  require("model.sequence", "--seq-length");
  draft.otherwise("model.dropout", 0.1);
  draft.otherwise("model.attention_dropout", 0.1);
  problems.collect([&] { translate_positions(*this); });
  problems.collect([&] { translate_onnx_safe(*this); });
  // The loaded model's shape stands where the flags say nothing.
  if (draft.has("model.from") || given.is_on("--finetune")) return;

  require("model.layers", "--num-layers");
  require("model.hidden", "--hidden-size");
  require("model.heads", "--num-attention-heads");
  const Item* unfused = given.find("--no-bias-gelu-fusion --disable-bias-linear");
  if (unfused != nullptr && !draft.has("model.activation")) {
    draft.set("model.activation", "gelu", *unfused);
    draft.note("{} selects the exact GELU, as upstream; --openai-gelu keeps the tanh form", unfused->name);
  }
  if (given.is_on("--swiglu") && given.is_on("--use-rotary-position-embeddings") &&
      given.is_on("--disable-bias-linear") && draft.job().model.norm == model::NormKind::rms) {
    draft.otherwise("model.family", "llama");
    draft.otherwise("model.tied", true);
  }
}

void Rules::translate_data() {
  if (draft.has("data.train_path") && !draft.has("data.path")) {
    if (given.find("--split") != nullptr)
      draft.note("--split has no effect: each split has files of its own");
  } else {
    if (!given.has_written("--train-data-path")) require("data.path", "--data-path");
    translate_split(*this);
    for (const char* key : {"data.train_path", "data.valid_path", "data.test_path"}) {
      if (draft.has(key)) draft.note("{} has no effect beside --data-path", draft.find(key)->citation);
      draft.replace(key, "", "");
    }
  }
  draft.otherwise("data.order", "megatron");

  if (given.is_on("--eod-mask-loss"))
    draft.note(
        "--eod-mask-loss: the loss is the mean over all unmasked tokens, not over micro-batches' means");
  if (given.is_on("--reset-attention-mask"))
    draft.note("--reset-attention-mask applies in every precision; upstream's fused kernels drop it");
}

}  // namespace lockstep::megatron
