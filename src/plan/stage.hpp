#pragma once

#include <span>
#include <vector>

#include "comm/mesh.hpp"
#include "model/unit.hpp"
#include "plan/job.hpp"

namespace lockstep::plan {

// A rank's stretch of the model. Without a pipeline it is all of it.
struct Stage {
  int number;
  int count;
  Range units;
  Index lowest_trained;  // the unit, of any stage, at which the backward pass ends
  // Trained groups that the other end of the pipeline has too.
  std::vector<model::GroupId> tied;
  Index tied_bytes = 0;  // of model::Pass::tied_rows, which travel back through all stages with the gradient

  bool is_first() const { return number == 0; }
  bool is_last() const { return number == count - 1; }
};

// Cuts a row of costs into `stages` stretches, none empty, so that the dearest is as cheap as it can be and
// the others are about even.
std::vector<Range> balance(std::span<const double> costs, int stages);
// The units of each stage. Throws if there are fewer units than stages.
std::vector<Range> stage_units(const model::Model& model, Recompute recompute, int stages);

// Finds the rank's stage, and leaves `model` with only the parameters that it uses.
Stage take_stage(model::Model& model, Recompute recompute, const comm::Mesh& mesh, int rank);

}  // namespace lockstep::plan
