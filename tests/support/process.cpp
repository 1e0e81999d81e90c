#include "support/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "core/file.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::testing {
namespace {

// The GPU bundle's programs do not lie where they were built.
const char* moved(const char* variable, const char* built) {
  const char* const path = std::getenv(variable);
  return path == nullptr ? built : path;
}

// From before MPI_Init, to which Open MPI 4 adds variables that stop a launcher from starting.
const std::vector<std::string> kFirstEnvironment = [] {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) variables.emplace_back(*variable);
  return variables;
}();

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Open MPI's launcher adds notices of its own, each between two rules.
std::string without_notices(std::string errors) {
  const std::string rule = std::string(74, '-') + '\n';
  for (;;) {
    const std::size_t opening = errors.find(rule);
    if (opening == std::string::npos) return errors;
    const std::size_t closing = errors.find(rule, opening + rule.size());
    if (closing == std::string::npos) return errors;
    errors.erase(opening, closing + rule.size() - opening);
  }
}

}  // namespace

Process::Process(const std::vector<std::string>& command, const Launch& launch) {
  // Tests put more threads on a core than it has, and stay off the network and out of the user's cache.
  std::vector<std::string> words = {"env",
                                    "--chdir=" + launch.directory,
                                    "OMP_NUM_THREADS=" + std::to_string(launch.threads),
                                    "OMP_DYNAMIC=false",
                                    "OMP_WAIT_POLICY=passive",
                                    "UCX_TLS=self,sm",
                                    "XDG_CACHE_HOME=" + output_ / "cache"};
  words.insert(words.end(), launch.environment.begin(), launch.environment.end());
  if (launch.ranks > 0)
    words.insert(words.end(),
                 {moved("LOCKSTEP_BUNDLED_MPIEXEC", LOCKSTEP_MPIEXEC), "-n", std::to_string(launch.ranks)});
  words.insert(words.end(), command.begin(), command.end());
  std::vector<std::string> environment = kFirstEnvironment;

  // A shell's `&` and nohup make the tests ignore signals, and the program would respect that.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (output_ / "out").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (output_ / "err").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  const int code = posix_spawnp(&id_, "env", &files, &attributes, pointers_to(words).data(),
                                pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  if (code != 0) throw std::system_error(code, std::generic_category(), "cannot start " + command.front());
}

Process::~Process() {
  if (id_ == 0) return;
  ::kill(id_, SIGKILL);
  ::waitpid(id_, nullptr, 0);
}

Outcome Process::wait(double patience) {
  int status = 0;
  rusage usage{};
  for (const Stopwatch waited; ::wait4(id_, &status, WNOHANG, &usage) == 0;) {
    if (waited.seconds() > patience) {
      throw std::runtime_error("still running:\n" + read_file(output_ / "out") + read_file(output_ / "err"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  id_ = 0;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(output_ / "out"),
          without_notices(read_file(output_ / "err")), usage.ru_maxrss * 1024};
}

Process start_lockstep(std::vector<std::string> arguments, const Launch& launch) {
  arguments.insert(arguments.begin(), moved("LOCKSTEP_BUNDLED_PROGRAM", LOCKSTEP_PROGRAM));
  return {arguments, launch};
}

Outcome run_lockstep(std::vector<std::string> arguments, const Launch& launch) {
  return start_lockstep(std::move(arguments), launch).wait();
}

}  // namespace lockstep::testing
