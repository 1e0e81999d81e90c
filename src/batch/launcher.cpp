#include "batch/launcher.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <string_view>

#include "batch/environment.hpp"
#include "comm/world.hpp"

namespace lockstep::batch {
namespace {

struct Launcher {
  const char* size_variable;
  const char* rank_variable;
  std::string_view remedy;
};

constexpr std::string_view kUseOwnMpiexec = "use the mpiexec that came with that library";

// Innermost first, since an mpiexec may start its daemons with srun. SLURM_NTASKS is no evidence: a batch
// script has it too, and may well run one process.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", kUseOwnMpiexec},
    {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", kUseOwnMpiexec},
    {"JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "build with the MPI that jsrun belongs to"},
    {"PMI_SIZE", "PMI_RANK", "use the mpiexec that came with that library, or another --mpi with srun"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
     "use srun --mpi=pmi2 for MPICH and its relatives, or srun --mpi=pmix for Open MPI"},
}};

// The shell of `srun -n 4 --pty bash` is one of 4 tasks, yet what is typed into it runs once.
bool typed_into_a_slurm_shell() {
  return number_in_environment("SLURM_PTY_PORT") &&
         (::isatty(STDIN_FILENO) != 0 || ::isatty(STDERR_FILENO) != 0);
}

}  // namespace

std::optional<LauncherMismatch> find_launcher_mismatch(const comm::Communicator& ranks) {
  if (ranks.size() > 1 || typed_into_a_slurm_shell()) return std::nullopt;
  for (const Launcher& launcher : kLaunchers) {
    const std::optional<Index> copies = number_in_environment(launcher.size_variable);
    if (!copies) continue;
    if (*copies <= 1) break;
    return LauncherMismatch{
        .first_copy = number_in_environment(launcher.rank_variable).value_or(0) == 0,
        .message = fmt::format("the launcher started {0} independent copies instead of one job: {1} = {0}, "
                               "but MPI sees 1 rank. It does not match this build's library ({2}); {3}. If "
                               "you want independent copies, unset {1} in each",
                               *copies, launcher.size_variable, comm::library_version(), launcher.remedy)};
  }
  return std::nullopt;
}

}  // namespace lockstep::batch
