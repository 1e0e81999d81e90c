#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep::interchange {

// How a model's authors want it sampled: generation_config.json, which checkpoints pass on.
struct Generation {
  std::vector<std::int32_t> stop_ids;
  bool samples = false;  // do_sample: otherwise greedy, whatever the values below
  std::optional<double> temperature;
  std::optional<Index> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::string json = "{}";  // all of it, also what has no member here
};

// The members that config.json has too.
inline constexpr std::array kSpecialIds = {"bos_token_id", "eos_token_id", "pad_token_id"};

// `json` is an object, and `place` names it in an InputError.
Generation read_generation(const std::string& json, const std::string& place);

Generation with_stop_id(const Generation& generation, std::int32_t id);

}  // namespace lockstep::interchange
