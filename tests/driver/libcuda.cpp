// Stands in for NVIDIA's driver, as far as the handover to the GPU program asks it.
#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int cuInit(unsigned /*flags*/) {
  const char* const status = std::getenv("DRIVER_STATUS");
  return status == nullptr ? 0 : std::atoi(status);
}
