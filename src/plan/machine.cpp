#include "plan/machine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "comm/gpu/link.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/log.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "ops/gpu.hpp"
#include "ops/stream.hpp"
#include "plan/node.hpp"

namespace lockstep::plan {
namespace {

// Each rank takes its own widest, since all give the same bits, but for those that multiply in bf16.
ops::InstructionSet choose_instruction_set(const comm::Communicator& ranks, std::string_view asked,
                                           Precision precision) {
  const ops::InstructionSet widest = ops::widest_instruction_set();
  ops::InstructionSet common = widest;
  for (const ops::InstructionSet other : ranks.all_gather(common, "the others' instruction sets")) {
    if (!ops::includes(other, common))
      common = ops::includes(common, other) ? other : ops::InstructionSet::portable;
  }
  const std::optional<ops::InstructionSet> pinned = ops::instruction_set_named(asked);
  if (pinned && !ops::includes(common, *pinned)) {
    throw SettingError("run.instruction_set",
                       fmt::format("is more than this build can use on all these processors; use {} or auto",
                                   ops::name_of(common)));
  }
  const ops::InstructionSet set = ops::used_part(pinned.value_or(common), precision);
  return pinned || ops::multiplies_in_bf16(set) ? set : ops::used_part(widest, Precision::fp32);
}

template <class T>
T sum_over(const comm::Communicator& ranks, T mine) {
  const std::vector<T> all = ranks.all_gather(mine, "the others to start");
  return std::accumulate(all.begin(), all.end(), T{});
}

ops::Device start_device(const comm::Communicator& node, int threads) {
  take_gpu(node);
  return ops::Device(threads);
}

void refuse_missing_bf16(const comm::Communicator& ranks, Precision precision) {
  ranks.agree("the others' GPUs", [&] {
    const std::optional<ops::Gpu> gpu = ops::gpu();
    if (!gpu || gpu->has_bf16() || precision != Precision::bf16) return;
    throw InputError(
        fmt::format("the {} on {} has no bf16; use fp16 or fp32, as train.precision or --precision",
                    gpu->name, host_name()));
  });
}

comm::Communicator ranks_on_my_gpu(const comm::Communicator& node, const ops::Gpu& gpu) {
  const std::vector<ops::Gpu::Id> ids = node.all_gather(gpu.id, "the others' GPUs");
  return node.split(static_cast<int>(std::ranges::find(ids, gpu.id) - ids.begin()));
}

// FLOP/s of large products. Their factors are random, since a GPU runs faster on zeros.
double time_products(const ops::Kernels& kernels, Precision precision, double seconds) {
  // Smaller ones on a GPU that has little free.
  const auto room = static_cast<std::size_t>(std::sqrt(ops::gpu().value().free_bytes / 256));
  const Index side = std::clamp<Index>(static_cast<Index>(std::bit_floor(room)), 1024, 8192);
  const ops::Allocation wide("plan::peak", side * side * Index{sizeof(float)});
  const ops::Allocation narrow("plan::peak", side * side * bytes_per_element(precision));
  const Tensor factor = dense_tensor(narrow.memory().data, precision, side, side);
  kernels.fill_normal(RandomKey(1), 0, 0, 1, vector_of<float>(wide.memory()));
  kernels.convert(dense_tensor(wide.memory().data, Precision::fp32, side, side), factor);
  const auto multiply = [&](int times) {
    for (int time = 0; time < times; ++time) {
      kernels.matmul({ops::plain(factor), ops::transposed(factor),
                      dense_tensor(wide.memory().data, precision, side, side)});
    }
    ops::wait_for_kernels();
    return 2.0 * times * side * side * side;
  };
  multiply(1);
  double fastest = 0;
  for (const Stopwatch watch; watch.seconds() < seconds;) {
    const Stopwatch burst;
    const double flops = multiply(4);
    fastest = std::max(fastest, flops / burst.seconds());
  }
  return fastest;
}

}  // namespace

Index MemoryBudget::needed(Index mine) const { return sum_over(sharers, mine); }

std::string MemoryBudget::describe_lack(Index bytes) const {
  return fmt::format("{} for the {} on {}, where {} is available", format_bytes(bytes),
                     counted(sharers.size(), "rank"), place, format_bytes(available.value_or(0)));
}

Machine::Machine(const comm::Communicator& ranks, ops::Target target, std::string_view instruction_set,
                 Precision precision, bool reproducible)
    : node_(ranks.split_by_node()),
      instruction_set_(target == ops::Target::cpu ? choose_instruction_set(ranks, instruction_set, precision)
                                                  : ops::InstructionSet::portable),
      threads_(take_cores(node_, Log(ranks.is_root()))),
      device_(start_device(node_, threads_.threads)),
      nodes_(sum_over<Index>(ranks, node_.is_root() ? 1 : 0)) {
  bind_threads(target);
  constexpr double kSeconds = 0.04;
  if (target == ops::Target::cpu) {
    kernels_ = ops::make_kernels(instruction_set_);
    // In its fastest moment a thread has a processor to itself, even if there are not enough of them.
    const double mine =
        ops::measure_peak(instruction_set_, kSeconds, ops::Timing::fastest, precision).value_or(NAN);
    const double all = sum_over(ranks, mine * std::min(1.0, threads_.processors / threads_.threads));
    if (!std::isnan(all)) peak_ = all;
    return;
  }
  refuse_missing_bf16(ranks, precision);
  if (ranks.size() > 1) messages_ = comm::describe(comm::choose_link(ranks));
  const auto warn = [log = Log(ranks.is_root())](const std::string& note) { log.warning("{}", note); };
  ranks.agree("the others' GPUs", [&] { kernels_ = ops::make_gpu_kernels(precision, reproducible, warn); });
  if (const std::optional<ops::Gpu> gpu = ops::gpu()) {
    on_my_gpu_.emplace(ranks_on_my_gpu(node_, *gpu));
    peak_ = sum_over(ranks, on_my_gpu_->is_root() ? time_products(*kernels_, precision, kSeconds) : 0);
    ops::restart_peak_device_bytes();
  }
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the device
std::string Machine::device_name() const {
  const std::optional<ops::Gpu> gpu = ops::gpu();
  return gpu ? gpu->name : processor_name();
}

std::string_view Machine::kernels_name() const {
  if (target() == ops::Target::cpu) return ops::name_of(instruction_set_);
  return target() == ops::Target::gpu ? "cuda" : "rehearsal";
}

bool Machine::has_bits_of(std::string_view kernels_name) const {
  const std::optional<ops::InstructionSet> other = ops::instruction_set_named(kernels_name);
  return kernels_name == this->kernels_name() ||
         (target() == ops::Target::cpu && other && !ops::multiplies_in_bf16(*other) &&
          !ops::multiplies_in_bf16(instruction_set_));
}

std::string Machine::describe() const {
  return fmt::format("{}, {} kernels, {}{}{}", device_name(), kernels_name(), ops::backend_version(),
                     messages_.empty() ? "" : "; messages by ", messages_);
}

MemoryBudget Machine::memory_budget() const {
  const std::optional<ops::Gpu> gpu = ops::gpu();
  if (!gpu || !on_my_gpu_) return {node_, available_memory(), host_name()};
  return {*on_my_gpu_, std::max<Index>(gpu->free_bytes - on_my_gpu_->size() * MemoryBudget::kGpuReserve, 0),
          fmt::format("GPU {} of {}", gpu->number, host_name())};
}

}  // namespace lockstep::plan
