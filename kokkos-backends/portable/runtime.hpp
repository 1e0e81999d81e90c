#pragma once

#include <functional>
#include <string>
#include <vector>

// What device.cpp and region.cpp need from below: host_runtime.cpp, or cuda/runtime.cpp. That file also
// defines the memory and the streams of src/ops.
namespace lockstep::portable::runtime {

int device_number();
// On a GPU, the handle of ops::Stream::of_kernels. nvcc cannot read that class's header.
void* kernel_stream();
// Whether a kernel has faulted, after which every call to the device fails.
bool has_failed();

// For the log, where it follows the name of Kokkos's back end.
std::string library_versions();

void begin_range(const char* name);
void end_range();

// While a CPU captures a graph, its kernels are added to these, and not run.
using Launches = std::vector<std::function<void()>>;
inline Launches* captured = nullptr;

}  // namespace lockstep::portable::runtime
