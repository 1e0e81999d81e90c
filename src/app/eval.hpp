#pragma once

#include <optional>
#include <string>

#include "app/commands.hpp"
#include "interchange/saved_model.hpp"
#include "train/evaluation.hpp"

// What the two halves of `lockstep eval` share.
namespace lockstep::app {

struct EvalOptions {
  std::string model;
  std::string data;
  std::optional<Index> sequence;
  std::optional<Index> windows;
  std::optional<Precision> precision;
  bool drops_long_examples = false;
  bool shard = false;
  bool json = false;
};

// All but the samples and their micro-batches.
train::Evaluation evaluation_of(const EvalOptions& given, const interchange::SavedModel& model);
void check_finite(const engine::Loss& loss, Precision precision);

void eval_images(const Invocation& invocation, const EvalOptions& given,
                 const interchange::SavedModel& model);

}  // namespace lockstep::app
