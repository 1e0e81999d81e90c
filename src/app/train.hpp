#pragma once

#include "app/commands.hpp"
#include "input/parameters.hpp"
#include "interchange/origin.hpp"
#include "store/checkpoint_header.hpp"
#include "train/run.hpp"

// What `train`, `pretrain_gpt` and `plan` share. All are collective.
namespace lockstep::app {

struct TrainingInput {
  input::Parameters parameters;
  interchange::Origin origin;  // of model.from
  // For the layout keys that are auto, in place of the newest checkpoint.
  std::optional<store::CheckpointHeader> keeps_bits_of;
};

// Only one rank reads the file, which may be a pipe.
TrainingInput read_input(const Invocation& invocation, const std::string& path,
                         const std::vector<std::string>& overrides);

// The arguments are those of Parameters.
TrainingInput settle_input(const Invocation& invocation, std::string_view text, const std::string& name,
                           const std::vector<std::string>& overrides,
                           const std::vector<std::string>& citations = {});

// Opens the data and the machine, and hands them to `work`.
using TrainingWork = std::function<decltype(train::run)>;
void run_training(const Invocation& invocation, TrainingInput input, const TrainingWork& work = train::run);

}  // namespace lockstep::app
