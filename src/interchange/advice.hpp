#pragma once

#include <set>
#include <string>

#include "infer/prompts.hpp"
#include "interchange/generation.hpp"

namespace lockstep::interchange {

// What a model's generation settings ask of every request, with transformers' defaults.
struct Advice {
  // Without a prompt or stop ids. Its temperature is for when it samples, and its tokens are 0 if not given.
  infer::Request request;
  bool samples = false;  // do_sample
  Index max_length = 0;  // of the prompt and the reply, which request.tokens overrides; 0: none
};

// Each key is honoured, or changes no text, or is among the `ignored`, or is refused by an InputError. Only
// `generate` asks, so that the other commands pass on settings that it refuses.
Advice read_advice(const Generation& generation, Index vocabulary, const std::set<std::string>& ignored);

// Whether transformers takes this key of config.json for a generation setting.
bool is_generation_key(const std::string& key);

}  // namespace lockstep::interchange
