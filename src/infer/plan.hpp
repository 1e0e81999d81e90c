#pragma once

#include <optional>
#include <span>

#include "infer/decoder.hpp"
#include "infer/request.hpp"
#include "model/settings.hpp"

namespace lockstep::infer {

// The model and the sizes with which some requests are answered. It holds no large memory.
struct Plan {
  model::Model model;
  Capacity capacity;
  Index weight_bytes;
  Index bytes;  // with the weights
};

// Takes up to `batch` requests at once: fewer if there are fewer, or if `available` bytes hold no more.
// Throws InputError if they do not hold one.
Plan make_plan(model::Settings settings, Precision precision, std::span<const Request> requests, Index batch,
               std::optional<Index> available);

}  // namespace lockstep::infer
