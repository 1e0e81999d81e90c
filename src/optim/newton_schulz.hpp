#pragma once

#include "model/arena.hpp"
#include "ops/kernels.hpp"
#include "optim/settings.hpp"

namespace lockstep::optim {

// Muon's direction for one matrix (Jordan et al., 2024): the matrix with its singular values brought near 1,
// times a factor for its shape. It owns no memory.
class NewtonSchulz {
 public:
  // Takes its buffers from `arena`, in that one's precision.
  NewtonSchulz(const Orthogonalisation& settings, Index rows, Index cols, model::Arena& arena);

  // [rows, cols]: what `run` replaces.
  Tensor matrix() const { return x_; }
  // The same elements without gaps, in memory that is free before and after `run`.
  Tensor spare_row() const {
    return dense_tensor(spare_.data, spare_.precision, 1, spare_.rows * spare_.cols);
  }

  void run(const ops::Kernels& kernels) const;

 private:
  double adjustment() const;

  Orthogonalisation settings_;
  Tensor x_, spare_;          // the iterates take turns in these
  Tensor gram_, polynomial_;  // square, of the shorter side
  Vector<float> scratch_;
};

}  // namespace lockstep::optim
