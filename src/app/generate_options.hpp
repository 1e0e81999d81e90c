#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "app/commands.hpp"
#include "core/precision.hpp"

namespace lockstep::app {

// Where neither --tokens nor the model limits a reply.
constexpr Index kUsualTokens = 256;

// The command line of `lockstep generate`.
struct GenerateOptions {
  std::string model;
  // Exactly one of these three.
  std::optional<std::string> prompt;
  std::optional<std::string> prompt_file;
  std::optional<std::string> prompts;
  bool chat = false;
  std::optional<std::string> system;

  std::optional<Index> tokens;
  std::optional<double> temperature;
  std::optional<Index> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::uint64_t seed = 0;
  std::vector<std::string> stop_texts;
  std::vector<std::int32_t> stop_ids;
  bool ignore_eos = false;
  std::set<std::string> ignored_keys;

  bool json = false;
  Index batch = 0;
  std::optional<Precision> precision;
};

// Nothing if it has printed the help. Throws InputError.
std::optional<GenerateOptions> read_generate_options(const Invocation& invocation);

}  // namespace lockstep::app
