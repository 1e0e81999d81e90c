#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "data/sample.hpp"
#include "data/settings.hpp"
#include "data/tokens/dataset.hpp"

namespace lockstep::data {

// What every order needs to turn one dataset's tokens into samples. It keeps the files mapped.
struct Reader {
  std::shared_ptr<const Dataset> dataset;
  Index sequence = 0;
  Index vocabulary = 0;
  DocumentRules documents;
  bool cuts_long_examples = false;

  void read(Index first_token, std::span<std::int32_t> ids) const {
    dataset->read(first_token, ids, vocabulary);
  }

  // Completes a sample of running text, whose inputs and targets have been read.
  void mark_documents(const Sample& sample) const {
    std::int32_t start = 0;  // of the document that holds input t
    for (std::int32_t t = 0; t < sequence; ++t) {
      sample.positions[t] = documents.reset_positions ? t - start : t;
      sample.first_visible[t] = documents.reset_attention ? start : 0;
      if (sample.inputs[t] != documents.end_id) continue;
      if (documents.mask_loss) sample.targets[t] = kNoTarget;
      start = t + 1;
    }
  }
};

}  // namespace lockstep::data
