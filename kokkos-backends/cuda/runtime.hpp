#pragma once

#include <cuda_runtime_api.h>

#include <source_location>
#include <string>

#include "ops/stream.hpp"

namespace lockstep::cuda {

// Throws unless the call succeeded. A kernel's failure shows in some later call.
void check(cudaError_t status, std::source_location place = std::source_location::current());

[[noreturn]] void fail(const char* library, const std::string& problem, std::source_location place);

inline cudaStream_t stream_of(const ops::Stream& stream) {
  return static_cast<cudaStream_t>(stream.handle());
}
inline cudaStream_t kernel_stream() { return stream_of(ops::Stream::of_kernels()); }

}  // namespace lockstep::cuda
