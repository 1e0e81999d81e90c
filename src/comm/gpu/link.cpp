#include "comm/gpu/link.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/error.hpp"
#include "ops/gpu.hpp"

namespace lockstep::comm {
namespace {

constexpr std::string_view kAwaited = "the others' GPUs";

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Open MPI and MPICH 4 have this function, in different headers. Cray's MPICH goes by a variable.
bool mpi_reads_gpu_memory() {
  if (variable("MPICH_GPU_SUPPORT_ENABLED") == "1") return true;
  const auto query = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "MPIX_Query_cuda_support"));
  return query != nullptr && query() == 1;
}

}  // namespace

std::string_view describe(LinkKind kind) {
  if (kind == LinkKind::nccl) return "NCCL";
  return kind == LinkKind::mpi ? "GPU-aware MPI" : "MPI, staged in pinned memory";
}

LinkKind choose_link(const Communicator& ranks) {
  const std::optional<ops::Gpu> gpu = ops::gpu();
  std::vector<ops::Gpu::Id> ids = ranks.all_gather(gpu ? gpu->id : ops::Gpu::Id{}, kAwaited);
  std::ranges::sort(ids);
  // NCCL refuses two ranks on one GPU.
  const bool nccl_works = has_nccl() && std::ranges::adjacent_find(ids) == ids.end();

  LinkKind kind = nccl_works                      ? LinkKind::nccl
                  : gpu && mpi_reads_gpu_memory() ? LinkKind::mpi
                                                  : LinkKind::staged;
  ranks.agree(kAwaited, [&] {
    const std::string_view asked = variable("LOCKSTEP_GPU_MESSAGES");
    if (asked.empty()) return;
    constexpr std::array<std::string_view, 3> kNames = {"nccl", "mpi", "staged"};
    const auto* const name = std::ranges::find(kNames, asked);
    if (name == kNames.end())
      throw InputError(fmt::format("LOCKSTEP_GPU_MESSAGES is `{}`; use nccl, mpi or staged", asked));
    kind = static_cast<LinkKind>(name - kNames.begin());
    if (kind == LinkKind::nccl && !nccl_works) {
      throw InputError(fmt::format("LOCKSTEP_GPU_MESSAGES is nccl, but {}; unset it",
                                   has_nccl() ? "ranks share a GPU" : "this program was built without NCCL"));
    }
  });
  return static_cast<LinkKind>(ranks.max(static_cast<Index>(kind), kAwaited));
}

}  // namespace lockstep::comm
