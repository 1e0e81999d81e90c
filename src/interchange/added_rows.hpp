#pragma once

#include "interchange/saved_model.hpp"
#include "zero/state.hpp"

// A saved model's weights, for a model with a larger vocabulary.
namespace lockstep::interchange {

// Of a language model: the embedding, and an untied output matrix.
bool has_row_for_each_id(const model::Parameter& parameter);

// Each row that `source` lacks is the mean of those that it has, as with transformers'
// resize_token_embeddings. `source` must outlive the result.
zero::ReadWeights with_added_rows(const SavedModel& source);

}  // namespace lockstep::interchange
