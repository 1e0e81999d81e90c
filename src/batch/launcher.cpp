#include "batch/launcher.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <string_view>
#include <thread>
#include <vector>

#include "batch/scheduler.hpp"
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

// The nearest one whose name begins with one of these.
std::optional<pid_t> find_ancestor(std::initializer_list<std::string_view> names) {
  for (pid_t process = ::getppid(); process > 1;) {
    std::string status;  // ID (NAME) STATE PARENT ...
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
    const std::size_t end = status.rfind(") ");
    if (end == std::string::npos) break;
    const std::string name = status.substr(status.find('(') + 1);
    if (std::ranges::any_of(names, [&](std::string_view start) { return name.starts_with(start); }))
      return process;
    process = std::atoi(status.c_str() + end + 3);
  }
  return std::nullopt;
}

// Once the real reader is gone, a full pipe would hold up the launcher, and so the run.
[[noreturn]] void empty_when_stuck(int pipe) {
  const int capacity = ::fcntl(pipe, F_GETPIPE_SZ);
  std::chrono::milliseconds patience = std::chrono::seconds(10);
  for (int before = 0;;) {
    std::this_thread::sleep_for(patience);
    int unread = 0;
    ::ioctl(pipe, FIONREAD, &unread);
    if (unread == before && unread > capacity / 2) {
      std::array<char, 4096> discarded{};
      while (::read(pipe, discarded.data(), discarded.size()) > 0) continue;
      unread = 0;
      patience = std::chrono::milliseconds(20);
    }
    before = unread;
  }
}

// Open MPI 4 passes its options on as variables, and from 5 on they are only on its command line.
bool was_told_how_to_bind(pid_t launcher) {
  std::vector<std::string> words;
  std::ifstream command_line(fmt::format("/proc/{}/cmdline", launcher));
  for (std::string word; std::getline(command_line, word, '\0');) {
    if (word.starts_with('-')) words.push_back(word);
  }
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (text.starts_with("OMPI_MCA_") || text.starts_with("PRTE_MCA_"))
      words.emplace_back(text.substr(0, text.find('=')));
  }
  constexpr std::array<std::string_view, 10> kMarks = {
      "bind-to", "map-by",   "cpu-set",  "cpu-list",       "cpus-per",
      "cpu_set", "cpu_list", "rankfile", "binding_policy", "mapping_policy"};
  return std::ranges::any_of(words, [&](const std::string& word) {
    return std::ranges::any_of(kMarks,
                               [&](std::string_view mark) { return word.find(mark) != std::string::npos; });
  });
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

void keep_launcher_pipes_open() {
  const std::optional<pid_t> launcher = find_ancestor({"mpiexec", "mpirun"});
  if (!launcher) return;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    const std::string path = fmt::format("/proc/{}/fd/{}", *launcher, stream);
    if (std::error_code unreadable; !std::filesystem::is_fifo(path, unreadable)) continue;
    const int pipe = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (pipe >= 0) std::thread(empty_when_stuck, pipe).detach();
  }
}

bool reads_terminal() {
  if (::isatty(STDIN_FILENO) != 0) return true;
  const std::optional<pid_t> launcher = find_ancestor({"mpiexec", "mpirun"});
  if (!launcher) return false;
  std::error_code unreadable;
  const std::string input =
      std::filesystem::read_symlink(fmt::format("/proc/{}/fd/0", *launcher), unreadable);
  return input.starts_with("/dev/pts/") || input.starts_with("/dev/tty");
}

std::optional<Processors> processors_before_default_binding() {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) return std::nullopt;
  const std::optional<pid_t> launcher = find_ancestor({"mpiexec", "mpirun", "orte", "prte"});
  if (!launcher || was_told_how_to_bind(*launcher)) return std::nullopt;
  return affinity_of(*launcher);
}

}  // namespace lockstep::batch
