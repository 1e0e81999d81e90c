#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "app/commands.hpp"
#include "core/precision.hpp"
#include "infer/prompts.hpp"
#include "interchange/saved_model.hpp"

namespace lockstep::app {

// The command line of `lockstep generate`.
struct GenerateOptions {
  std::string model;
  // One of these three, or none for a chat that goes on.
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
  std::optional<Index> samples;
  std::optional<Index> logprobs;
  std::set<std::string> ignored_keys;

  // These go with --prompts.
  std::set<std::string> kept_keys;
  std::vector<std::string> columns;
  std::string encoding;
  std::optional<std::string> output;
  std::optional<double> walltime;  // seconds
  std::optional<Index> tensor_parallel;

  bool json = false;
  Index batch = 0;
  std::optional<Precision> precision;
  std::optional<Precision> weights;

  bool has_prompts() const { return prompt || prompt_file || prompts; }
};

// Nothing if it has printed the help. Throws InputError.
std::optional<GenerateOptions> read_generate_options(const Invocation& invocation);

// From the command line, and then from the model's generation settings. Throws InputError.
infer::Prompting prompting_for(const GenerateOptions& options, const interchange::SavedModel& model);

}  // namespace lockstep::app
