#pragma once

// Included ahead of Kokkos 3's own sources. Restores the form of cudaMemPrefetchAsync that CUDA 13 removed.

#include <cuda_runtime.h>

#if CUDART_VERSION >= 13000
inline cudaError_t cudaMemPrefetchAsync(const void* data, size_t bytes, int device, cudaStream_t stream) {
  const cudaMemLocation location{
      device == cudaCpuDeviceId ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice, device};
  return cudaMemPrefetchAsync(data, bytes, location, /*flags=*/0, stream);
}
#endif
