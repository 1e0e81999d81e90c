#include "app/target.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "core/error.hpp"
#include "core/host.hpp"
#include "ops/gpu.hpp"

namespace lockstep::app {
namespace {

struct GpuProblem {
  std::string text;  // with the remedy
  bool has_gpus;     // the node, as far as one can tell
};

// Asks the driver's own library, whose numbers for errors never change.
std::optional<GpuProblem> find_driver_problem() {
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  constexpr std::string_view kRemedy = "; ask the scheduler for a node with GPUs";
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto start =
      reinterpret_cast<int (*)(unsigned)>(driver == nullptr ? nullptr : dlsym(driver, "cuInit"));
  const int status = start == nullptr ? kStubLibrary : start(0);
  if (status == 0) return std::nullopt;
  if (status == kStubLibrary)
    return GpuProblem{fmt::format("{} has no NVIDIA driver (libcuda.so.1){}", host_name(), kRemedy), false};
  if (status != kNoDevice) {
    return GpuProblem{
        fmt::format("the NVIDIA driver on {} does not start (CUDA error {}){}", host_name(), status, kRemedy),
        true};
  }
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return GpuProblem{
      fmt::format("no GPU is visible on {}{}{}", host_name(),
                  visible == nullptr ? "" : fmt::format(", where CUDA_VISIBLE_DEVICES is `{}`", visible),
                  kRemedy),
      false};
}

std::optional<GpuProblem> find_handover_problem() {
  if (std::optional<GpuProblem> problem = find_driver_problem()) return problem;
  if (access(gpu_program().c_str(), X_OK) == 0) return std::nullopt;
  return GpuProblem{fmt::format("there is no {}; build it with `tools/build-gpu`", gpu_program()), true};
}

// Megatron's default backend, nccl, means GPUs where there are any.
bool prefers_gpus(const std::vector<std::string>& words) {
  constexpr std::string_view kFlag = "--distributed-backend";
  std::string backend = "nccl";
  for (std::size_t i = 1; i < words.size(); ++i) {
    if (words[i - 1] == kFlag) backend = words[i];
    if (words[i].starts_with(std::string(kFlag) + "=")) backend = words[i].substr(kFlag.size() + 1);
  }
  return words.front() == "pretrain_gpt" && backend == "nccl";
}

}  // namespace

std::string gpu_program() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "lockstep-cuda";
}

std::optional<std::string> find_gpu_problem() {
  const std::optional<GpuProblem> problem = find_handover_problem();
  return problem ? std::optional(problem->text) : std::nullopt;
}

bool only_prints(const std::vector<std::string>& words) {
  return std::ranges::any_of(words, [](const std::string& word) {
    return word == "--help" || word == "-h" || word == "--print-input";
  });
}

TargetChoice choose_target(std::vector<std::string>& words, char** argv) {
  const bool asked = std::erase(words, "--gpu") > 0;
  const bool rehearses = std::erase(words, "--gpu=rehearse") > 0;
  const auto odd = std::ranges::find_if(words, [](const auto& word) { return word.starts_with("--gpu="); });
  if (odd != words.end())
    return {.error = fmt::format("`{}` is not an option; use --gpu, or --gpu=rehearse", *odd)};
  if (rehearses && (asked || ops::is_gpu_program()))
    return {.error = "--gpu=rehearse runs on the CPU; give it to `lockstep`, and without --gpu"};
  if (rehearses) return {ops::Target::rehearsal};
  if (ops::is_gpu_program()) return {ops::Target::gpu};
  if (only_prints(words) || !(asked || prefers_gpus(words))) return {};

  if (const std::optional<GpuProblem> problem = find_handover_problem()) {
    if (asked) return {.error = fmt::format("--gpu: {}, or leave --gpu out", problem->text)};
    if (!problem->has_gpus) return {};
    return {.error =
                fmt::format("the nccl backend asks for this node's GPUs, but {}, or train on the CPU with "
                            "--distributed-backend gloo",
                            problem->text)};
  }
  execv(gpu_program().c_str(), argv);
  return {.error = fmt::format("--gpu: cannot start {}: {}", gpu_program(), std::strerror(errno))};
}

void agree_on_target(const comm::Communicator& ranks, const TargetChoice& mine) {
  constexpr std::string_view kAwaited = "the others to find their GPUs";
  ranks.agree(kAwaited, [&] {
    if (mine.error) throw InputError(*mine.error);
  });
  const std::vector<ops::Target> targets = ranks.all_gather(mine.target, kAwaited);
  const auto other = std::ranges::adjacent_find(targets, std::not_equal_to());
  if (other == targets.end()) return;
  const auto rank = other - targets.begin();
  throw InputError(fmt::format(
      "of ranks {} and {}, only one has a GPU; ask for nodes of one kind, or use --distributed-backend gloo",
      rank, rank + 1));
}

}  // namespace lockstep::app
