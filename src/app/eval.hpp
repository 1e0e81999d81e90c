#pragma once

#include <optional>
#include <string>

#include "app/commands.hpp"
#include "interchange/saved_model.hpp"
#include "train/evaluation.hpp"

// What the parts of `lockstep eval` share.
namespace lockstep::app {

struct EvalOptions {
  std::string model;
  std::string data;  // empty for tasks, and for a run's own validation
  data::TaskSettings tasks;
  std::string per_question, per_document;
  std::optional<Index> sequence;
  std::optional<Index> windows;
  std::optional<Precision> precision;
  std::optional<Precision> weights;
  std::optional<data::LongExamples> long_examples;
  bool overwrite = false;
  bool shard = false;
  bool json = false;
};

// With the sequence that was asked for, or else the model's.
train::Evaluation evaluation_of(const EvalOptions& given, const interchange::SavedModel& model);
// "bf16", or "bf16 with q8_0 weights".
std::string describe_types(const train::Evaluation& evaluation);
// The type of the matrices.
std::string_view weights_of(const train::Evaluation& evaluation);
void check_finite(double loss, Precision precision);

void eval_text(const Invocation& invocation, const EvalOptions& given, const interchange::SavedModel& model);
void eval_images(const Invocation& invocation, const EvalOptions& given,
                 const interchange::SavedModel& model);
void eval_tasks(const Invocation& invocation, const EvalOptions& given, const interchange::SavedModel& model);
void eval_documents(const Invocation& invocation, const EvalOptions& given,
                    const interchange::SavedModel& model);

// That of --data, if it suits the model.
std::shared_ptr<const data::Dataset> open_dataset(const EvalOptions& given,
                                                  const interchange::SavedModel& model, const Log& log);
// Over `count` windows, or documents.
void report_loss(const Log& log, const EvalOptions& given, const train::Evaluation& evaluation,
                 const engine::Loss& loss, Index count, double seconds);

}  // namespace lockstep::app
