#include "interchange/advice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <memory>

#include "core/error.hpp"
#include "interchange/json_file.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {
namespace {

using nlohmann::json;

constexpr Index kLargestCount = std::numeric_limits<std::int32_t>::max();
constexpr Index kUsualTopK = 50;

// The keys of GenerationConfig, in transformers 4.57 and 5.27, are in three lists.
constexpr auto kHonoured = std::to_array<std::string_view>(
    {"do_sample", "temperature", "top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff",
     "eta_cutoff",
     // The logits.
     "sequence_bias", "encoder_repetition_penalty", "repetition_penalty", "no_repeat_ngram_size",
     "encoder_no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id",
     "suppress_tokens", "begin_suppress_tokens",
     // The end.
     "eos_token_id", "stop_strings", "max_length", "max_new_tokens", "min_length", "min_new_tokens",
     "exponential_decay_length_penalty"});

constexpr auto kWithoutEffect = std::to_array<std::string_view>(
    {"_commit_hash", "_from_model_config", "transformers_version",
     // A prompt is never empty or padded.
     "bos_token_id", "pad_token_id", "decoder_start_token_id",
     // These change no choice among finite logits.
     "renormalize_logits", "remove_invalid_values",
     // Of beam search.
     "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory",
     // What Python gets back beside the ids.
     "output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate",
     "return_legacy_cache",
     // Speed and memory.
     "use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
     "compile_config", "disable_compile", "continuous_batching_config", "attn_implementation",
     // Speculation, whose drafts the model checks.
     "use_mtp", "speculation_type", "num_assistant_tokens", "num_assistant_tokens_schedule",
     "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind",
     "prompt_lookup_num_tokens", "max_matching_ngram_size"});

// Each with the value that turns it off.
const std::map<std::string, json>& unsupported_keys() {
  static const std::map<std::string, json> kKeys = {{"num_beams", 1},
                                                    {"num_return_sequences", 1},
                                                    {"constraints", nullptr},
                                                    {"force_words_ids", nullptr},
                                                    {"penalty_alpha", 0},
                                                    {"dola_layers", nullptr},
                                                    {"guidance_scale", 1},
                                                    {"token_healing", false},
                                                    {"watermarking_config", nullptr},
                                                    {"max_time", nullptr},
                                                    {"is_assistant", false},
                                                    {"assistant_ensemble_weight", nullptr}};
  return kKeys;
}

bool is_supported(const JsonObject& settings, const std::string& key) {
  const json& value = settings.at(key);
  if (value.is_null()) return true;
  if (key == "cache_implementation") return value != "quantized";
  // Contrastive search takes the place of greedy search only.
  if (key == "penalty_alpha" && settings.flag("do_sample", false)) return true;
  const auto unsupported = unsupported_keys().find(key);
  return unsupported == unsupported_keys().end() ? is_generation_key(key) : value == unsupported->second;
}

void refuse_unsupported(const JsonObject& settings, const std::string& place) {
  std::vector<std::string> keys;
  std::vector<std::string> shown;
  for (const auto& item : settings.members().items()) {
    if (is_supported(settings, item.key())) continue;
    const std::string quoted = text::excerpt(item.key());
    keys.push_back(quoted.substr(1, quoted.size() - 2));
    shown.push_back(fmt::format("{} = {}", quoted, text::excerpt(item.value(), /*longest=*/40)));
  }
  if (keys.empty()) return;
  throw InputError(fmt::format("{}: generate does not support {}; to do without, add --ignore-key {}", place,
                               fmt::join(shown, ", "), fmt::join(keys, ",")));
}

// The values of the honoured keys, checked.
class Values {
 public:
  Values(const JsonObject& settings, Index vocabulary) : settings_(settings), vocabulary_(vocabulary) {}

  double number(const std::string& key, double absent, double least, double most) const {
    if (!settings_.has(key)) return absent;
    const json& value = settings_.at(key);
    require(value.is_number() && value >= least && value <= most, key,
            fmt::format("a number from {} to {}", least, most));
    return value;
  }

  Index count(const std::string& key, Index absent = 0, Index least = 0) const {
    const double value = number(key, absent, least, kLargestCount);
    require(value == std::floor(value), key, "a whole number");
    return static_cast<Index>(value);
  }

  infer::Ids ids(const std::string& key) const { return ids_in(settings_.at(key), key); }

  std::vector<infer::Ids> sequences(const std::string& key) const {
    std::vector<infer::Ids> sequences;
    for (const json& item : settings_.at(key)) sequences.push_back(sequence_in(item, key));
    return sequences;
  }

  // Of two for one sequence, the later counts.
  std::vector<infer::SequenceBias> biases(const std::string& key) const {
    std::map<infer::Ids, float> by_sequence;
    for (const json& item : settings_.at(key)) {
      require(item.is_array() && item.size() == 2 && item[1].is_number(), key, "a list of [[ids], bias]");
      // Python's Infinity is read as 1e308, and the sum of a few must stay finite.
      by_sequence[sequence_in(item[0], key)] = static_cast<float>(std::clamp<double>(item[1], -1e30, 1e30));
    }
    std::vector<infer::SequenceBias> biases;
    biases.reserve(by_sequence.size());
    for (const auto& [sequence, bias] : by_sequence) biases.push_back({sequence, bias});
    return biases;
  }

  std::vector<std::string> texts(const std::string& key) const {
    std::vector<std::string> texts;
    for (const json& item : settings_.at(key)) {
      require(item.is_string() && !item.get_ref<const std::string&>().empty(), key, "a list of strings");
      texts.push_back(item);
    }
    return texts;
  }

  void decay(const std::string& key, infer::LogitRules& rules) const {
    if (!settings_.has(key)) return;
    const json& pair = settings_.at(key);
    require(pair.is_array() && pair.size() == 2 && pair[0].is_number_unsigned() && pair[0] <= kLargestCount &&
                pair[1].is_number() && pair[1] > 0,
            key, "[start, factor]");
    rules.decay_start = pair[0];
    rules.decay_factor = pair[1];
  }

 private:
  void require(bool holds, const std::string& key, std::string_view form) const {
    if (!holds)
      settings_.refuse(key, fmt::format("must be {}; correct it, or add --ignore-key {}", form, key));
  }

  // A number is a list of one.
  infer::Ids ids_in(const json& list, const std::string& key) const {
    infer::Ids ids;
    for (const json& id : list) {
      require(id.is_number_unsigned() && id < vocabulary_, key,
              fmt::format("made of ids from 0 to {}", vocabulary_ - 1));
      ids.push_back(id);
    }
    return ids;
  }

  infer::Ids sequence_in(const json& list, const std::string& key) const {
    require(list.is_array() && !list.empty(), key, "made of lists of ids");
    return ids_in(list, key);
  }

  const JsonObject& settings_;
  Index vocabulary_;
};

infer::Sampling sampling_of(const Values& values, bool samples) {
  // At 0, transformers keeps the likeliest. Some files have a top_k of -1 for all.
  const double top_p = std::max(values.number("top_p", 1, 0, 1), std::numeric_limits<double>::min());
  return {.temperature = values.number("temperature", 1, 0, infer::kHighestTemperature),
          .top_h = values.number("top_h", 0, 0, 1),
          .top_k = std::max<Index>(values.count("top_k", samples ? kUsualTopK : 0, -1), 0),
          .top_p = top_p,
          .min_p = values.number("min_p", 0, 0, 1),
          .typical_p = values.number("typical_p", 1, 0, 1),
          .epsilon_cutoff = values.number("epsilon_cutoff", 0, 0, 1),
          .eta_cutoff = values.number("eta_cutoff", 0, 0, 1)};
}

double penalty_of(const Values& values, const std::string& key) {
  return values.number(key, 1, 1 / infer::kHighestPenalty, infer::kHighestPenalty);
}

infer::LogitRules rules_of(const JsonObject& settings, const Values& values) {
  infer::LogitRules rules{.sequence_bias = values.biases("sequence_bias"),
                          .encoder_repetition_penalty = penalty_of(values, "encoder_repetition_penalty"),
                          .no_repeat_ngram_size = values.count("no_repeat_ngram_size"),
                          .encoder_no_repeat_ngram_size = values.count("encoder_no_repeat_ngram_size"),
                          .bad_words = values.sequences("bad_words_ids"),
                          .min_length = settings.has("min_new_tokens") ? 0 : values.count("min_length"),
                          .min_new_tokens = values.count("min_new_tokens"),
                          .forced_bos = values.ids("forced_bos_token_id"),
                          .forced_eos = values.ids("forced_eos_token_id"),
                          .suppress = values.ids("suppress_tokens"),
                          .begin_suppress = values.ids("begin_suppress_tokens")};
  values.decay("exponential_decay_length_penalty", rules);
  return rules;
}

}  // namespace

bool is_generation_key(const std::string& key) {
  return std::ranges::count(kHonoured, key) + std::ranges::count(kWithoutEffect, key) > 0 ||
         unsupported_keys().contains(key);
}

Advice read_advice(const Generation& generation, Index vocabulary, const std::set<std::string>& ignored) {
  json members = text::parse_json(generation.json);
  for (const std::string& key : ignored) members.erase(key);
  const JsonObject settings(std::move(members), generation.place);
  refuse_unsupported(settings, generation.place);

  const Values values(settings, vocabulary);
  const bool samples = settings.flag("do_sample", false);
  return {.request = {.tokens = values.count("max_new_tokens", 0, 1),
                      .sampling = sampling_of(values, samples),
                      .repetition_penalty = penalty_of(values, "repetition_penalty"),
                      .rules = std::make_shared<infer::LogitRules>(rules_of(settings, values)),
                      .last_texts = values.texts("stop_strings")},
          .samples = samples,
          .max_length = values.count("max_length", 0, 1)};
}

}  // namespace lockstep::interchange
