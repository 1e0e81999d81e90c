#pragma once

#include <memory>
#include <string>

#include "portable/library_kernels.hpp"

namespace lockstep::cuda {

// Matrix products by cuBLASLt, summed in fp32. An algorithm is chosen once for each shape, from the shape
// alone and not by timing, so every rank and every run on one kind of GPU has the same.
class Products {
 public:
  Products();
  ~Products();

  static std::string version();

  // False, with nothing done, if the library has no algorithm for it.
  bool multiply(const portable::BareProduct& product);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::cuda
