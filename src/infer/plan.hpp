#pragma once

#include <optional>

#include "comm/mesh.hpp"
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

// What some requests ask of a decoder.
struct Demand {
  Index requests = 0;
  Index prompt_tokens = 0;  // of all
  Index positions = 1;      // of the longest

  void add(const Request& request, Index samples, Index context);
};

// For up to `batch` of the requests at once.
Capacity capacity_for(const model::Settings& settings, const Demand& demand, Index batch);

// For a chat, which may come to fill the context.
Capacity capacity_for_chat(const model::Settings& settings);

// Of one rank of `team`, with fewer slots if `available` bytes hold no more. Throws InputError if they do not
// hold one.
Plan make_plan(model::Settings settings, Precision precision, const Capacity& capacity,
               std::optional<Index> available = {},
               const comm::ProcessGroup& team = {0, comm::Topology(1, 1)},
               ops::Target target = ops::Target::cpu);

// That can share the model.
Index most_ranks(const model::Settings& settings);

}  // namespace lockstep::infer
