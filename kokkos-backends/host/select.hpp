#pragma once

#include <memory>

#include "ops/kernels.hpp"

namespace lockstep::host {

// What each compilation of simd/ offers.
struct Tuned {
  std::unique_ptr<ops::Kernels> (*make_kernels)();
  double (*measure_peak)(double seconds);
};

// The namespaces are Highway's names for its targets.
namespace N_AVX2 {
extern const Tuned kTuned;
}
namespace N_AVX3 {
extern const Tuned kTuned;
}

}  // namespace lockstep::host
