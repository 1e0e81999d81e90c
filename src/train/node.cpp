#include "train/node.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "comm/window.hpp"
#include "ops/device.hpp"

namespace lockstep::train {
namespace {

// The value in the first line of the form "name: value".
std::string field(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(name)) continue;
    const std::size_t value = line.find_first_not_of(" \t:", name.size());
    if (value != std::string::npos) return line.substr(value);
  }
  return {};
}

Index kibibytes_field(const char* path, std::string_view name) {
  return std::atoll(field(path, name).c_str()) * 1024;
}

// The numbers that a file begins with. There are none if it is missing or says "max".
std::vector<Index> numbers_in(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::vector<Index> numbers;
  for (Index number = 0; file >> number;) numbers.push_back(number);
  return numbers;
}

// The folders of this process's control groups and their ancestors, under version 2 and under version 1.
std::vector<std::filesystem::path> control_groups() {
  std::vector<std::filesystem::path> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    folders.emplace_back("/sys/fs/cgroup/" + controllers);
    for (const auto& name : std::filesystem::path(path).relative_path())
      folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

Processors cores_of(const Processors& processors) {
  Processors cores;
  for (std::size_t processor = 0; processor < processors.size(); ++processor) {
    if (!processors[processor]) continue;
    const auto siblings =
        numbers_in(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", processor));
    cores.set(siblings.empty() ? processor : siblings.front() % cores.size());
  }
  return cores;
}

Processors usable_processors() {
  Processors processors;
  for (const int processor : ops::usable_processors()) processors.set(processor % processors.size());
  return processors;
}

// A second thread on a core would only compete for its multiply-add units.
int choose_thread_count(const comm::Communicator& node) {
  const Processors mine = cores_of(usable_processors());
  const std::vector<Processors> all = node.all_gather(mine, "the others' cores");
  const char* const asked = std::getenv("OMP_NUM_THREADS");
  if (asked != nullptr && std::atoi(asked) > 0) return std::atoi(asked);

  double share = 0;
  for (std::size_t core = 0; core < mine.size(); ++core) {
    if (mine[core])
      share += 1.0 / std::ranges::count_if(all, [&](const Processors& theirs) { return theirs[core]; });
  }
  for (const std::filesystem::path& group : control_groups()) {
    std::vector<Index> quota = numbers_in(group / "cpu.max");  // and the period that it is for
    for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const Index number : numbers_in(group / name)) quota.push_back(number);
    }
    if (quota.size() == 2 && quota[0] > 0) share = std::min(share, 1.0 * quota[0] / quota[1] / node.size());
  }
  return std::max(1, static_cast<int>(share + 1e-6));
}

std::optional<Index> available_memory() {
  Index bytes = kibibytes_field("/proc/meminfo", "MemAvailable");
  if (bytes == 0) return std::nullopt;
  for (const std::filesystem::path& group : control_groups()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      for (const Index limit : numbers_in(group / name)) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

Index private_memory() {
  return kibibytes_field("/proc/self/status", "RssAnon") + comm::claimed_window_bytes();
}

std::string processor_name() {
  const std::string name = field("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

}  // namespace lockstep::train
