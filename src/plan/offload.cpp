#include "plan/fit.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>

#include "aio/scratch_file.hpp"
#include "core/error.hpp"
#include "core/file.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "plan/node.hpp"

namespace lockstep::plan {
namespace {

constexpr std::string_view kAwaitedRoom = "the others to check their room for offloading";

[[noreturn]] void refuse_offload_path(const std::string& problem) {
  throw SettingError("zero.offload_path", problem);
}

void check_offload_directory(const std::string& path, Index node_bytes, Index rank_bytes, int node_ranks) {
  // The next job of a chain may get a node that has never had it.
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!std::filesystem::is_directory(path, error)) {
    refuse_offload_path(fmt::format(
        "is not a directory on {}, and cannot be made one; name a place that every node may write to",
        host_name()));
  }
  if (aio::is_in_memory(path)) {
    refuse_offload_path(fmt::format(
        "is kept in the memory of {} (tmpfs), so offloading would free none; name a directory on a disk",
        host_name()));
  }
  if (const std::optional<Index> free = free_bytes(path); free && *free < node_bytes) {
    refuse_offload_path(
        fmt::format("has {} free on {}, and the {} there would keep {} in it; free some space, "
                    "choose another disk, or use more nodes",
                    format_bytes(*free), host_name(), counted(node_ranks, "rank"), format_bytes(node_bytes)));
  }
  if (rank_bytes > largest_file_bytes()) {
    refuse_offload_path(
        fmt::format("cannot take a rank's {}, since files are limited to {}; raise `ulimit -f`",
                    format_bytes(rank_bytes), format_bytes(largest_file_bytes())));
  }
}

// Makes a small file there, and says how requests reach it.
std::string try_disk(const zero::Offload& offload) {
  std::optional<aio::ScratchFile> file;
  try {
    file.emplace(offload.path, aio::kPage, offload.io.direct);
  } catch (const std::system_error& error) {
    refuse_offload_path(fmt::format("cannot be written on {}: {}; name a directory that you may write to",
                                    host_name(), error.code().message()));
  }
  try {
    return fmt::format("{}, {}", aio::make_queue(*file, offload.io)->name(),
                       file->is_direct() ? "direct" : "through the page cache");
  } catch (const std::system_error& error) {
    throw SettingError("zero.io_engine",
                       fmt::format("fails on {}: {}; use auto or threads", host_name(), error.what()));
  }
}

std::string describe_offloaded(const zero::TierBytes& bytes, std::string_view place) {
  std::vector<std::string> parts;
  for (const auto& [name, size] :
       {std::pair{"weights", bytes.weights}, std::pair{"master weights", bytes.masters},
        std::pair{"moments", bytes.moments}, std::pair{"gradient sums", bytes.gradient_sums},
        std::pair{"buffers", bytes.buffers}}) {
    if (size > 0) parts.push_back(fmt::format("{} {}", name, format_bytes(size)));
  }
  return fmt::format("offload  {} a rank in {}: {}", format_bytes(bytes.total()), place,
                     fmt::join(parts, ", "));
}

}  // namespace

std::vector<std::string> check_offload(const comm::Communicator& ranks, const Machine& machine,
                                       const Job& job, const Plan& plan) {
  const zero::Offload& offload = job.zero.offload;
  if (offload.optimizer == zero::Tier::device && offload.weights == zero::Tier::device) return {};
  // Read before the exchange below, after which a neighbour could be allocating.
  const std::optional<Index> available = available_memory();
  const MemoryUse mine = plan.memory();
  Index on_host = 0;
  Index on_disk = 0;
  for (const MemoryUse& memory : machine.node().all_gather(mine, kAwaitedRoom)) {
    on_host += memory.host.total();
    on_disk += memory.disk.total();
  }

  std::string route;
  ranks.agree(kAwaitedRoom, [&] {
    if (available && on_host > *available) {
      throw SettingError("zero.offload",
                         fmt::format("needs {} of the memory of {} for its {}, where {} is available; "
                                     "offload to nvme, or use more nodes",
                                     format_bytes(on_host), host_name(),
                                     counted(machine.node().size(), "rank"), format_bytes(*available)));
    }
    if (!plan.sharding.uses(zero::Tier::disk)) return;
    check_offload_directory(offload.path, on_disk, mine.disk.total(), machine.node().size());
    route = try_disk(offload);
  });

  const MemoryUse most =
      std::ranges::max(ranks.all_gather(mine, kAwaitedRoom), {},
                       [](const MemoryUse& memory) { return memory.host.total() + memory.disk.total(); });
  std::vector<std::string> lines;
  if (most.host.total() > 0) lines.push_back(describe_offloaded(most.host, "the host's memory"));
  if (most.disk.total() > 0)
    lines.push_back(describe_offloaded(most.disk, fmt::format("{} ({})", offload.path, route)));
  if (plan.target == ops::Target::cpu &&
      (offload.optimizer == zero::Tier::host || offload.weights == zero::Tier::host))
    lines.emplace_back("note     offloading to the cpu changes nothing here, where the CPU is the device");
  if (job.zero.stage < 3 && offload.weights != zero::Tier::device && offload.weights != offload.optimizer)
    lines.emplace_back("note     zero.offload_weights has no effect below stage 3");
  return lines;
}

}  // namespace lockstep::plan
