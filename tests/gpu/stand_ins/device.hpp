#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string_view>

#include "core/index.hpp"
#include "core/precision.hpp"

// A GPU for tests, on which the kernels run on the host, at once. Only they can touch its memory. The other
// streams put their work off until something waits for it, so a missing wait spoils the result.
//
//   STAND_IN_CAPABILITY   90, unless it is given
//   STAND_IN_MEBIBYTES    of memory; likewise 3800
//   STAND_IN_FAULT        `kernel` faults, `hang` never ends, `network` is a hang that NCCL reports late, and
//                         `graph` is a graph that cannot be launched
//   STAND_IN_FAULT_AT     the launch from which on that holds
//   STAND_IN_WINDOW       the most keys that cuDNN may be asked to look at for a query
namespace lockstep::stand_in {

// Ends the process unless a documented rule is kept.
void require(bool is_kept, std::string_view rule);

Index setting(const char* name, Index otherwise);
int capability();
// Only once the host has met the hang.
bool has_network_error();
// After ncclCommAbort.
void end_hang();

// Where a library reaches those bytes, which must lie in one allocation.
std::byte* reach(const void* address, Index bytes, Index alignment = 1);
// For what a library allocates; false if the device lacks it.
bool take_memory(Index bytes);

// On the stream of the kernels, where `work` runs at once unless a graph captures it.
void launch(cudaStream_t stream, std::function<void()> work);
// On another stream, which must have been told to wait for all the kernels so far.
void enqueue_after_kernels(cudaStream_t stream, std::function<void()> work);

inline float read_element(const std::byte* data, Precision precision, Index at) {
  return with_storage_type(
      precision, [&]<class Real>(Real /*zero*/) -> float { return reinterpret_cast<const Real*>(data)[at]; });
}
inline void write_element(std::byte* data, Precision precision, Index at, double value) {
  with_storage_type(precision, [&]<class Real>(Real /*zero*/) {
    reinterpret_cast<Real*>(data)[at] = Real(static_cast<float>(value));
  });
}

}  // namespace lockstep::stand_in
