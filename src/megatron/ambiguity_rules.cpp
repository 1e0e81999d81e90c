#include <cstdlib>

#include "core/quantity.hpp"
#include "input/values.hpp"
#include "megatron/rules.hpp"

// Upstream passes over some settings without a word. Where such a one changes the result, we cannot know
// whether the user wants the run that they had or the one that they wrote, and so we ask.
namespace lockstep::megatron {
namespace {

using optim::Rule;

// Null if nothing has set the key, or if the user has, by its own name.
const Assignment* translated(const Rules& rules, std::string_view key) {
  return rules.draft.is_overridden(key) ? nullptr : rules.draft.find(key);
}

void ask(Rules& rules, std::string_view citation, std::string_view upstream, std::string_view to_apply) {
  rules.problems.add(
      fmt::format("{} changes the result, but upstream ignores it and {}; remove it, or to apply it, {}",
                  citation, upstream, to_apply));
}

// No flag can name the other optimizers, so a JSON that does is the only word on the matter.
void check_optimizer(Rules& rules) {
  const Rule rule = rules.draft.has("optimizer.type") ? rules.draft.job().optimizer.type : Rule::adamw;
  const bool is_sgd = rules.given.text("--optimizer") == "sgd";
  if (!is_sgd && rule != Rule::adamw && rule != Rule::adam) return;

  struct Default {
    std::string_view flag;
    std::string_view key;
    double value;
  };
  for (const auto& [flag, key, value] : {Default{"--adam-beta1", "optimizer.beta1", 0.9},
                                         {"--adam-beta2", "optimizer.beta2", 0.999},
                                         {"--adam-eps", "optimizer.epsilon", 1e-8},
                                         {"--sgd-momentum", "optimizer.momentum", 0.9},
                                         {"--weight-decay", "optimizer.weight_decay", 0.01}}) {
    const Assignment* ours = translated(rules, key);
    if (ours == nullptr || ours->citation.starts_with("--") || input::parse_real(ours->value) == value)
      continue;
    if (rules.given.has_written(flag)) continue;
    ask(rules, ours->citation, fmt::format("takes {} {}", flag, value),
        fmt::format("add {} {}", flag, ours->value));
  }

  struct Variant {
    std::string_view key;
    std::string_view value;
    std::string_view upstream;
  };
  for (const auto& [key, value, upstream] : {Variant{"optimizer.type", "adam", "decouples the weight decay"},
                                             {"optimizer.bias_correction", "none", "corrects the moments"},
                                             {"optimizer.nesterov", "true", "takes the plain momentum"}}) {
    if (const Assignment* ours = translated(rules, key); ours != nullptr && ours->value == value)
      ask(rules, ours->citation, upstream, fmt::format("add --{}={}", key, value));
  }
}

void check_clipping(Rules& rules) {
  const Assignment* ours = translated(rules, "optimizer.clip");
  if (ours == nullptr || !rules.with_deepspeed() || rules.given.has_written("gradient_clipping")) return;
  if (input::parse_real(ours->value) == 1) return;
  ask(rules, ours->citation, "takes DeepSpeed's default, which is 1 (0 before DeepSpeed 0.19.3)",
      fmt::format(R"(write "gradient_clipping": {} in the JSON)", ours->value));
}

void check_batch(Rules& rules) {
  const Assignment* ours = translated(rules, "train.global_batch");
  if (ours == nullptr || rules.given.has_written("--global-batch-size")) return;
  const Index theirs = rules.draft.job().train.micro_batch * rules.data_ranks();
  const char* const world_size = std::getenv("WORLD_SIZE");
  if (const Item* json = rules.given.find("train_batch_size gradient_accumulation_steps")) {
    if (input::parse_count(ours->value) == theirs) return;
    ask(rules, json->citation, fmt::format("takes a batch of {}, a micro-batch for each rank", theirs),
        "add --global-batch-size " + ours->value);
  } else if (world_size != nullptr && world_size != std::to_string(rules.ranks)) {
    rules.problems.add(fmt::format(
        "the batch would follow from MPI's {}, and upstream's from WORLD_SIZE, which differs; add "
        "--global-batch-size, or start the ranks that were meant",
        counted(rules.ranks, "rank")));
  }
}

}  // namespace

void Rules::refuse_ambiguities() {
  // Upstream cannot start a job that lacks these. And the checkpoint knows what a run that goes on meant.
  if (given.find("--lr") == nullptr || given.find("--micro-batch-size") == nullptr) return;
  if (!resumed.empty()) return;

  if (const Item* json = given.find("--deepspeed_config"); json != nullptr && !given.is_on("--deepspeed"))
    ask(*this, json->citation, "trains without DeepSpeed", "add --deepspeed");
  check_optimizer(*this);
  check_clipping(*this);
  check_batch(*this);

  // Rotary attention sees only distances, which a reset does not change within a document.
  const Assignment* resets = translated(*this, "data.reset_positions");
  if (resets != nullptr && given.is_on("--use-rotary-position-embeddings") &&
      !given.is_on("--reset-attention-mask"))
    ask(*this, resets->citation, "lets rotary positions run on", "add --data.reset_positions=true");

  const Item* fraction = given.find("--lr-warmup-fraction");
  if (fraction != nullptr && fraction->real() > 0 && given.find("--lr-decay-tokens") != nullptr &&
      given.find("--lr-warmup-tokens") == nullptr) {
    problems.add(
        fmt::format("{} would be a share of --lr-decay-tokens, which it is not upstream; give the warm-up as "
                    "--lr-warmup-tokens",
                    fraction->citation));
  }
}

}  // namespace lockstep::megatron
