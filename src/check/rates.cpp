#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "aio/scratch_file.hpp"
#include "check/checks.hpp"
#include "comm/transport.hpp"
#include "core/stopwatch.hpp"
#include "forecast/measure.hpp"
#include "ops/gpu.hpp"
#include "ops/stream.hpp"
#include "plan/node.hpp"
#include "zero/storage.hpp"

namespace lockstep::check {
namespace {

using forecast::Rates;

constexpr std::string_view kAwaitedRates = "the others to measure their rates";

// A rehearsal only shows that the code runs.
Index full_size(ops::Target target, Index bytes) {
  return target == ops::Target::rehearsal ? bytes / 64 : bytes;
}

// The median seconds of a call that all the ranks make together.
template <class Call>
double time_together(const comm::Communicator& ranks, int calls, const Call& call) {
  std::vector<double> times;
  ranks.barrier(kAwaitedRates);
  for (int number = 0; number < calls; ++number) {
    const Stopwatch watch;
    call();
    ops::wait_for_kernels();
    times.push_back(watch.seconds());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// By allreduces on each node, in which a rank's part of the others' values comes in and goes out.
void measure_link(const plan::Machine& machine, Rates& rates) {
  const comm::Communicator& node = machine.node();
  const bool on_cpus = machine.target() == ops::Target::cpu;
  const Index bytes = full_size(machine.target(), Index{on_cpus ? 4 : 128} << 20);
  const comm::Topology topology(node.size(), on_cpus ? node.size() : 1);
  const bool lacks_room = on_cpus && comm::room_for_windows() < 2 * bytes * node.size();
  if (node.size() == 1 || node.any(lacks_room, kAwaitedRates)) return;

  comm::Transport transport(node, topology, {.own = bytes}, machine.kernels());
  const Tensor values = row_of(vector_of<float>(transport.allocate("check::values", bytes)));
  const Memory scratch = transport.allocate(
      "check::scratch",
      comm::scratch_bytes(topology, node.rank(), values.cols + 64 * node.size(), Precision::fp32));
  comm::Collectives& group = transport.collectives(node);
  const auto time = [&](Index elements) {
    return time_together(node, 21, [&] {
      group.wait(group.start(comm::Allreduce{values.slice_cols({0, elements}), scratch}), kAwaitedRates);
    });
  };
  rates.link_bandwidth.value = 2.0 * bytes * (node.size() - 1) / node.size() / time(values.cols);
  rates.link_latency.value = time(64) / 2;
}

// Every rank sends to its counterpart on the next node.
void measure_network(const comm::Communicator& ranks, int ranks_per_node, Rates& rates) {
  if (ranks.size() == ranks_per_node) return;
  std::vector<std::byte> out(std::max(Index{32 << 20} / ranks_per_node, Index{4 << 20}));
  std::vector<std::byte> in(out.size());
  const auto time = [&](std::size_t bytes, int calls) {
    return time_together(ranks, calls, [&] {
      comm::Pending pending;
      ranks.receive({in.data(), bytes}, (ranks.rank() + ranks.size() - ranks_per_node) % ranks.size(), 0,
                    pending);
      ranks.send({out.data(), bytes}, (ranks.rank() + ranks_per_node) % ranks.size(), 0, pending);
      pending.wait(kAwaitedRates);
    });
  };
  rates.network_latency.value = time(8, 101);
  rates.network_bandwidth.value = 1.0 * out.size() * ranks_per_node / time(out.size(), 5);
}

void measure_gpu_host(const comm::Communicator& ranks, const forecast::Cluster& cluster, Rates& rates) {
  const Index bytes = full_size(cluster.target, Index{256} << 20);
  ops::PinnedVector<std::byte> host(2 * bytes);
  const ops::Allocation device("check::device", bytes);
  rates.pcie_bandwidth.value =
      bytes / time_together(ranks, 5, [&] {
        ops::Stream::of_kernels().copy_to_host(device.memory(), std::span(host).first(bytes));
      });
  constexpr Index kPiece = Index{1} << 20;
  rates.host_bandwidth.value = 2.0 * bytes * cluster.ranks_per_node / time_together(ranks, 5, [&] {
                                 ops::run_on_host_threads("check::copy", bytes / kPiece, [&](Index piece) {
                                   std::memcpy(&host[bytes + piece * kPiece], &host[piece * kPiece], kPiece);
                                 });
                               });
}

// Reads and writes in turn, as an update does. It throws on all ranks or on none.
double measure_disk(const comm::Communicator& ranks, const forecast::Cluster& cluster,
                    const std::filesystem::path& directory) {
  constexpr Index kInFlight = 8;
  const Index piece = full_size(cluster.target, Index{4} << 20);
  const Index pieces = std::max(2 * kInFlight, Index{64} / cluster.ranks_per_node);
  // Of the kind that a run uses: a disk fills huge pages much faster than small ones.
  const bool on_cpus = cluster.on_cpus();
  const ops::Allocation own("check::pieces", on_cpus ? kInFlight * piece : 0);
  ops::PinnedVector<std::byte> pinned(on_cpus ? 0 : kInFlight * piece + aio::kPage);
  const Memory memory = on_cpus ? own.memory() : zero::whole_pages({pinned.data(), std::ssize(pinned)});
  const std::span pages(memory.data, kInFlight * piece);
  std::ranges::fill(pages, std::byte{1});
  std::optional<aio::ScratchFile> file;
  std::unique_ptr<aio::Queue> queue;
  const auto pass = [&](bool reads_too) {
    for (Index number = 0; number < pieces; ++number) {
      const Index slot = number % kInFlight;
      const bool reads = reads_too && number % 2 == 0;
      queue->wait(slot);
      queue->start(slot, {reads ? aio::Request::Direction::read : aio::Request::Direction::write,
                          number * piece, pages.subspan(slot * piece, piece)});
    }
    for (Index slot = 0; slot < kInFlight; ++slot) queue->wait(slot);
  };
  ranks.agree(kAwaitedRates, [&] {
    if (aio::is_in_memory(directory)) throw std::runtime_error(directory.string() + " is kept in memory");
    file.emplace(directory, pieces * piece, /*direct=*/true);
    if (!file->is_direct()) throw std::runtime_error(directory.string() + " has no direct I/O");
    queue = aio::make_queue(*file, {});
    pass(/*reads_too=*/false);
  });
  const double seconds =
      time_together(ranks, 5, [&] { ranks.agree(kAwaitedRates, [&] { pass(/*reads_too=*/true); }); });
  return 1.0 * pieces * piece * cluster.ranks_per_node / seconds;
}

// A run goes at the pace of its slowest rank.
Rates slowest_of(const comm::Communicator& ranks, const Rates& mine) {
  Rates slowest;
  for (const Rates& theirs : ranks.all_gather(mine, kAwaitedRates)) {
    for (const forecast::RateKind& kind : forecast::rate_kinds()) {
      const double value = (theirs.*kind.rate).value;
      double& worst = (slowest.*kind.rate).value;
      if (value > 0 && (worst == 0 || (value > worst) == (kind.unit == forecast::Unit::latency)))
        worst = value;
    }
  }
  return slowest;
}

// All ranks work at once, as in a run.
forecast::Measured measure_all(const comm::Communicator& ranks, const plan::Machine& machine,
                               const std::filesystem::path& disk, Findings& findings) {
  const bool on_cpus = machine.target() == ops::Target::cpu;
  const int per_node = static_cast<int>(ranks.max(machine.node().size(), kAwaitedRates));
  forecast::Measured measured{fmt::format("{}, {} kernels", machine.device_name(), machine.kernels_name()),
                              {ranks.size(), per_node, ops::thread_count(), machine.target()}};
  const forecast::Timing timing{machine.target() == ops::Target::rehearsal ? 0 : 0.6, &ranks};
  // Far more than the caches hold.
  const Index bytes = full_size(
      machine.target(), on_cpus ? std::clamp(ops::thread_count(), 2, 8) * (Index{128} << 20) : 1 << 30);
  const double bandwidth = forecast::measure_memory(machine.kernels(), bytes, timing.part(0.5));
  Rates rates{.memory_bandwidth = {bandwidth * (on_cpus ? per_node : 1)}};
  measure_link(machine, rates);
  measure_network(ranks, per_node, rates);
  if (!on_cpus) measure_gpu_host(ranks, measured.cluster, rates);
  try {
    rates.disk_bandwidth.value = measure_disk(ranks, measured.cluster, disk);
  } catch (const std::exception& error) {
    findings.facts.push_back(
        fmt::format("no disk was measured: {}; --offload-path names another", error.what()));
  }

  const std::optional<ops::Gpu> gpu = ops::gpu();
  const bool lacks_bf16 = ranks.any(gpu && !gpu->has_bf16(), kAwaitedRates);
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    if (precision == Precision::bf16 && lacks_bf16) continue;
    forecast::measure_kernels(machine.kernels(), precision, bandwidth, timing, rates);
    measured.rates[precision] = slowest_of(ranks, rates);
  }
  return measured;
}

std::vector<std::string> describe_rates(const forecast::Measured& measured) {
  std::vector<std::string> lines;
  for (const forecast::RateKind& kind : forecast::rate_kinds()) {
    std::string values;
    for (const auto& [precision, rates] : measured.rates) {
      const double value = (rates.*kind.rate).value;
      const bool by_precision = kind.unit == forecast::Unit::flops;
      if (value == 0 || (!by_precision && !values.empty())) continue;
      values += fmt::format("{}{}{}{}", values.empty() ? "" : ", ", format_rate(value, kind.unit),
                            by_precision ? " in " : "", by_precision ? name_of(precision) : "");
    }
    if (!values.empty()) lines.push_back(fmt::format("{}: {}", kind.name, values));
  }
  return lines;
}

bool has_too_few_processors(const comm::Communicator& ranks, const plan::Machine& machine) {
  const Processors all = union_of(machine.node().all_gather(plan::usable_processors(), kAwaitedRates));
  const bool crowded = machine.target() == ops::Target::cpu &&
                       Index{ops::thread_count()} * machine.node().size() > static_cast<Index>(all.count());
  return ranks.any(crowded, kAwaitedRates);
}

}  // namespace

Findings rates(const comm::Communicator& ranks, const plan::Machine& machine,
               const std::filesystem::path& disk, const std::filesystem::path& file) {
  if (has_too_few_processors(ranks, machine))
    return {.facts = {"not measured, since there are more threads than processors"}};
  Findings findings;
  const forecast::Measured measured = measure_all(ranks, machine, disk, findings);
  for (const std::string& line : describe_rates(measured)) findings.facts.push_back(line);
  if (file.empty()) return findings;
  try {
    ranks.on_root("the rates to be written", [&] { forecast::write_rates(file, measured); });
    findings.facts.push_back(fmt::format("written to {}, for `lockstep plan`", file.string()));
  } catch (const std::exception& error) {
    findings.warnings.push_back(
        fmt::format("{}; for `lockstep plan` to have these rates, give --rates another file", error.what()));
  }
  return findings;
}

}  // namespace lockstep::check
