#include "train/machine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "train/node.hpp"

namespace lockstep::train {
namespace {

ops::InstructionSet agree_on_instruction_set(const comm::Communicator& ranks, std::string_view asked) {
  const ops::InstructionSet common =
      std::ranges::min(ranks.all_gather(ops::widest_instruction_set(), "the others' instruction sets"));
  const auto& names = ops::kInstructionSetNames;
  const auto* const name = std::ranges::find(names, asked);
  if (name == names.end()) return common;  // auto
  const auto set = static_cast<ops::InstructionSet>(name - names.begin());
  if (set > common) {
    throw SettingError("run.instruction_set",
                       fmt::format("is more than this build can use on all these processors; use {} or auto",
                                   ops::name_of(common)));
  }
  return set;
}

template <class T>
T sum_over(const comm::Communicator& ranks, T mine) {
  const std::vector<T> all = ranks.all_gather(mine, "the others to start");
  return std::accumulate(all.begin(), all.end(), T{});
}

}  // namespace

Machine::Machine(const comm::Communicator& ranks, std::string_view instruction_set, Precision precision)
    : node_(ranks.split_by_node()),
      instruction_set_(ops::used_part(agree_on_instruction_set(ranks, instruction_set), precision)),
      device_(choose_thread_count(node_)),
      kernels_(ops::make_kernels(instruction_set_)),
      nodes_(sum_over<Index>(ranks, node_.is_root() ? 1 : 0)) {
  constexpr double kSeconds = 0.04;
  if (const std::optional<double> mine = ops::measure_peak(instruction_set_, kSeconds))
    peak_ = sum_over(ranks, *mine);
}

}  // namespace lockstep::train
