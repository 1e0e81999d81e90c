#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/precision.hpp"
#include "ops/kernels.hpp"

namespace lockstep::forecast {

// What a job asks the queue for.
struct Cluster {
  int ranks = 1;
  int ranks_per_node = 1;  // on every node but perhaps the last
  int threads = 1;         // of each rank
  ops::Target target = ops::Target::cpu;

  Index nodes() const { return ceil_div(ranks, ranks_per_node); }
  bool on_cpus() const { return target == ops::Target::cpu; }
};

struct Rate {
  // From the most trusted.
  enum class Source { flag, check, probe, derived, assumed };

  double value = 0;  // 0: not known
  Source source = Source::assumed;
};

// How fast the machine is, for a run in one precision. Bandwidths are in bytes a second, and latencies in
// seconds. rate_kinds() says what each is.
struct Rates {
  Rate flops, attention_flops, memory_bandwidth, kernel_latency;
  Rate link_bandwidth, link_latency;
  Rate network_bandwidth, network_latency;
  Rate pcie_bandwidth, host_bandwidth, disk_bandwidth;
};

enum class Unit { flops, bandwidth, latency };

struct RateKind {
  std::string_view name;  // of its flag, and in the file
  Rate Rates::*rate;
  Unit unit;
  double assumed_on_cpus, assumed_on_gpus;  // 0 where it follows from the others, or has no use
  std::string_view meaning;
};

// Each rate is declared here once, for its flag, the file and the report.
std::span<const RateKind> rate_kinds();

// From 400T, 25GB/s, 200Gb/s or 2us, and back. Nothing if the text is no such rate.
std::optional<double> parse_rate(std::string_view text, Unit unit);
std::string format_rate(double value, Unit unit);

// What `lockstep check` leaves for `lockstep plan`.
struct Measured {
  std::string device;
  Cluster cluster;
  std::map<Precision, Rates> rates;
};

// Where a check times the disk, and a plan offloads, unless they are told of a better place.
constexpr const char* kUsualDisk = "/tmp";

// In the user's cache, which login and compute nodes usually share. Empty if there is no home.
std::filesystem::path default_rates_file(ops::Target target);
void write_rates(const std::filesystem::path& path, const Measured& measured);
// Throws InputError.
Measured read_rates(const std::filesystem::path& path, ops::Target target);

// Each fills in what `rates` still lacks: from a check, scaled to the threads of `cluster`, ...
void take_measured(Rates& rates, const Measured& measured, Precision precision, const Cluster& cluster,
                   Rate::Source source);
// ... and from the other rates, or those of a common machine.
void assume_the_rest(Rates& rates, Precision precision, const Cluster& cluster);

// A rank's share of the memory's bandwidth.
double memory_bandwidth_per_rank(const Rates& rates, const Cluster& cluster);

}  // namespace lockstep::forecast
