#include "comm/hosts.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "core/host.hpp"

namespace lockstep::comm {
namespace {

constexpr std::string_view kAwaitedHosts = "the start of the job";

// The same for processes that have one name, one running kernel and one /dev/shm.
std::size_t host_fingerprint() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat memory {};
  ::stat("/dev/shm", &memory);
  return std::hash<std::string>{}(
      fmt::format("{} {} {} {}", host_name(), boot, memory.st_dev, memory.st_ino));
}

}  // namespace

Host find_host(const Communicator& ranks) {
  MPI_Comm handle = MPI_COMM_NULL;
  MPI_Comm_split_type(ranks.handle(), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &handle);
  const std::vector<int> neighbours = Communicator(handle).all_gather(ranks.rank(), kAwaitedHosts);
  if (ranks.max(std::ssize(neighbours), kAwaitedHosts) > 1) return {.number = neighbours.front()};

  const std::size_t mine = host_fingerprint();
  const std::vector<std::size_t> all = ranks.all_gather(mine, kAwaitedHosts);
  return {.number = static_cast<int>(std::ranges::find(all, mine) - all.begin()),
          .known_to_mpi = std::ranges::count(all, mine) == 1};
}

}  // namespace lockstep::comm
