#include "batch/nodes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>

#include "core/host.hpp"

namespace lockstep::batch {
namespace {

std::vector<std::string> gather_names(const comm::Communicator& ranks, const std::string& mine) {
  std::array<char, 256> padded{};
  mine.copy(padded.data(), padded.size() - 1);
  std::vector<std::string> names;
  for (const auto& name : ranks.all_gather(padded, "the others' nodes")) names.emplace_back(name.data());
  return names;
}

}  // namespace

// A launcher other than srun may hand the first node's variables to all hosts.
Nodes::Nodes(const comm::Communicator& ranks) : names_(gather_names(ranks, host_name())) {
  const char* const mine = std::getenv("SLURMD_NODENAME");
  const std::vector<std::string> in_slurm = gather_names(ranks, mine == nullptr ? "" : mine);
  std::map<std::string, std::string> hosts;
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (in_slurm[rank].empty() || hosts.emplace(in_slurm[rank], names_[rank]).first->second != names_[rank])
      return;
  }
  names_ = in_slurm;
}

std::vector<std::string> Nodes::of(std::span<const int> ranks) const {
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(names_[rank]);
  return {names.begin(), names.end()};
}

int Nodes::most_ranks_on_one() const {
  std::map<std::string, int> counts;
  int most = 0;
  for (const std::string& name : names_) most = std::max(most, ++counts[name]);
  return most;
}

std::string Nodes::describe(std::span<const int> ranks) const {
  return fmt::format("{} {} on {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", "),
                     fmt::join(of(ranks), ", "));
}

}  // namespace lockstep::batch
