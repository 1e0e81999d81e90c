#include "host/simd/kernels.hpp"

#include "host/select.hpp"

namespace lockstep::host::HWY_NAMESPACE {

std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16) { return std::make_unique<Kernels>(bf16); }

}  // namespace lockstep::host::HWY_NAMESPACE
