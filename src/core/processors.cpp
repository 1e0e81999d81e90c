#include "core/processors.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <sstream>

namespace lockstep {
namespace {

using AffinityMask = std::array<cpu_set_t, Processors().size() / CPU_SETSIZE>;

}  // namespace

Processors union_of(std::span<const Processors> sets) {
  Processors all;
  for (const Processors& set : sets) all |= set;
  return all;
}

Processors parse_processors(std::string_view list) {
  Processors processors;
  std::istringstream ranges{std::string(list)};
  for (std::string range; std::getline(ranges, range, ',');) {
    std::size_t first = 0;
    std::size_t last = 0;
    if (std::sscanf(range.c_str(), "%zu-%zu", &first, &last) < 1) continue;
    last = std::min(std::max(first, last), processors.size() - 1);
    while (first <= last) processors.set(first++);
  }
  return processors;
}

std::string format_processors(const Processors& processors) {
  std::string list;
  for (std::size_t first = 0, last = 0; first < processors.size(); first = ++last) {
    if (!processors[first]) continue;
    while (last + 1 < processors.size() && processors[last + 1]) ++last;
    list += fmt::format("{}{}", list.empty() ? "" : ",", first);
    if (last > first) list += fmt::format("-{}", last);
  }
  return list;
}

Processors affinity_of(pid_t process) {
  AffinityMask mask{};
  Processors processors;
  if (sched_getaffinity(process, sizeof(mask), mask.data()) != 0) return processors;
  for (std::size_t processor = 0; processor < processors.size(); ++processor)
    processors[processor] = CPU_ISSET_S(processor, sizeof(mask), mask.data());
  return processors;
}

void bind_this_thread(const Processors& processors) {
  AffinityMask mask{};
  for (std::size_t processor = 0; processor < processors.size(); ++processor) {
    if (processors[processor]) CPU_SET_S(processor, sizeof(mask), mask.data());
  }
  sched_setaffinity(0, sizeof(mask), mask.data());
}

}  // namespace lockstep
