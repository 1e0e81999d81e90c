#include "core/version.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "app/commands.hpp"
#include "app/target.hpp"
#include "comm/world.hpp"
#include "ops/device.hpp"
#include "ops/gpu.hpp"
#include "ops/kernels.hpp"

namespace lockstep::app {

void print_version(const Log& log) {
  const auto print = [&](std::string_view label, const auto& value) { log.line("{:<17}{}", label, value); };
  log.line("lockstep {}", version());
  print("commit", commit());
  print("compiler", LOCKSTEP_COMPILER);
  print("back end", ops::backend_version());
  if (!ops::is_gpu_program()) {
    std::error_code ignored;
    print("GPU back end", std::filesystem::exists(gpu_program(), ignored) ? gpu_program() : "none");
    print("instruction set", fmt::format("{} on this processor", name_of(ops::widest_instruction_set())));
  }
  print("MPI", comm::library_version());
  print("libraries", LOCKSTEP_LIBRARIES);
}

}  // namespace lockstep::app
