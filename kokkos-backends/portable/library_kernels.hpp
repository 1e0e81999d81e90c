#pragma once

#include "ops/device.hpp"
#include "portable/kernels.hpp"

namespace lockstep::portable {

// As much of a product as a vendor's library does: out = a b + bias + addend.
struct BareProduct {
  ops::Factor a;
  ops::Factor b;
  Tensor out;
  ConstTensor bias;    // empty, or in the precision of `out`
  ConstTensor addend;  // likewise; it may be `out`
};

// Divides each product into a bare one and passes over its result. A GPU's back end gives the bare one to its
// library; this class leaves it to the portable kernel, so that a CPU can test the rest.
class LibraryKernels : public Kernels {
 public:
  LibraryKernels();

  ops::Target target() const override { return ops::Target::rehearsal; }
  void matmul(const ops::Product& product) const override;

 protected:
  virtual void multiply(const BareProduct& product) const;

 private:
  void sum_over_tokens(ConstTensor terms, Tensor sums) const;

  ops::Allocation partial_sums_;
};

}  // namespace lockstep::portable
