#pragma once

#include <span>

#include "comm/collectives.hpp"
#include "core/view.hpp"
#include "ops/operands.hpp"

namespace lockstep::comm {

// Rows of one precision that may lie anywhere.
struct Terms {
  Precision precision;
  std::span<const std::byte* const> rows;
};

// All that the collectives need of the kernels.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  virtual void ordered_sum(const ops::OrderedSum& sum) const = 0;
  virtual void add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const = 0;
  virtual void convert(ConstTensor from, Tensor to) const = 0;
  virtual void copy(Vector<const std::byte> from, Memory to) const = 0;
  // How many elements stay in cache from one of these calls to the next: a multiple of ops::kBlock.
  virtual Index cached_elements() const = 0;

  // An ops::OrderedSum of each eight terms in turn, each from its element `first` on.
  void add_terms(const Terms& terms, Index first, Vector<float> sum) const;
};

}  // namespace lockstep::comm
