#pragma once

#include "app/commands.hpp"
#include "input/parameters.hpp"
#include "interchange/origin.hpp"

// What `train` and `pretrain_gpt` share. Both are collective.
namespace lockstep::app {

struct TrainingInput {
  input::Parameters parameters;
  interchange::Origin origin;  // of model.from
};

// The arguments are those of Parameters.
TrainingInput settle_input(const Invocation& invocation, std::string_view text, const std::string& name,
                           const std::vector<std::string>& overrides,
                           const std::vector<std::string>& citations = {});

void run_training(const Invocation& invocation, TrainingInput input);

}  // namespace lockstep::app
