#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::interchange {

// How a model's authors want it sampled: generation_config.json, which checkpoints pass on. Only
// read_advice() judges its other keys.
struct Generation {
  std::vector<std::int32_t> stop_ids;
  bool samples = false;     // do_sample
  std::string json = "{}";  // all of it
  std::string place;        // for messages
};

// The members that config.json has too.
inline constexpr std::array kSpecialIds = {"bos_token_id", "eos_token_id", "pad_token_id"};

// `json` is an object, and `place` names it in an InputError.
Generation read_generation(const std::string& json, const std::string& place);

Generation with_stop_id(const Generation& generation, std::int32_t id);

}  // namespace lockstep::interchange
