#pragma once

#include <memory>
#include <optional>
#include <string>

#include "data/tokens/corpus.hpp"
#include "input/parameters.hpp"
#include "interchange/saved_model.hpp"
#include "store/checkpoints.hpp"
#include "train/run.hpp"

namespace lockstep::interchange {

// What a run takes from model.from. Its checkpoints carry all but the first weights, so once it has one, the
// source is left alone, and may be gone.
struct Origin {
  input::ModelShape shape;
  std::shared_ptr<const text::Tokenizer> tokenizer;  // null if it has none
  std::string generation;                            // JSON
  std::optional<SavedModel> source;                  // unless the run resumes
};

// Collective. The checkpoint that the run is going to try first, if it has any. Nothing is changed.
std::optional<store::Resumed> newest_checkpoint(const comm::Communicator& ranks, const RunSettings& run);

// Collective. Of `job`, it needs only model.from, lora.rank, run.dir and run.resume_from.
Origin find_origin(const comm::Communicator& ranks, const Job& job);

// A run with LoRA goes on training the source's adapters, if it has any; another run starts from them merged.
// Throws SettingError.
void continue_adapters(Origin& origin, const Job& job);

// Settles model.vocabulary for the data, also without model.from, and leaves in `origin` the tokenizer that
// the run is to keep. Throws SettingError if the data does not suit the model.
void fit_to_data(Origin& origin, const data::Corpus& corpus, input::Parameters& parameters, const Log& log);

// Gives `request` its first weights, tokenizer and generation settings; `origin` must outlive it, and is
// empty without model.from.
void pass_on(const Origin& origin, const train::DataSource& data, train::Request& request);

// Why a dataset that `data` made is of no use to the model, in words that follow the dataset's name. Nothing
// if it is, or if either tokenizer is unknown.
std::optional<std::string> find_misfit(const text::Tokenizer* data, const text::Tokenizer* model,
                                       const std::string& model_name);

}  // namespace lockstep::interchange
