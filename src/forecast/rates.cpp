#include "forecast/rates.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "text/encoding.hpp"

namespace lockstep::forecast {
namespace {

// What is assumed is a server core with AVX-512, or an A100, on a network of 100 or 800 Gb/s.
constexpr double kFlopsOfCore = 60e9;
constexpr double kFp32FlopsOfGpu = 17e12;
constexpr double kBandwidthOfCore = 4e9;
constexpr double kAttentionOverProducts = 0.6;

// clang-format off
constexpr std::array<RateKind, 11> kRateKinds = {{
  {"flops", &Rates::flops, Unit::flops, 0, 250e12,
   "of one rank's large products, in the run's precision"},
  {"attention-flops", &Rates::attention_flops, Unit::flops, 0, 0,
   "of one rank's attention, without the masked half"},
  {"memory-bandwidth", &Rates::memory_bandwidth, Unit::bandwidth, 0, 1.6e12,
   "of a node's memory, or of one GPU's"},
  {"kernel-latency", &Rates::kernel_latency, Unit::latency, 3e-6, 5e-6,
   "of the smallest kernel"},
  {"link-bandwidth", &Rates::link_bandwidth, Unit::bandwidth, 0, 200e9,
   "from a rank to the others on its node: shared memory or NVLink"},
  {"link-latency", &Rates::link_latency, Unit::latency, 1e-6, 10e-6,
   "of a meeting of a node's ranks"},
  {"network-bandwidth", &Rates::network_bandwidth, Unit::bandwidth, 12.5e9, 100e9,
   "out of a node"},
  {"network-latency", &Rates::network_latency, Unit::latency, 2e-6, 5e-6,
   "of a message between nodes"},
  {"pcie-bandwidth", &Rates::pcie_bandwidth, Unit::bandwidth, 0, 22e9,
   "between a GPU and its host, one way"},
  {"host-bandwidth", &Rates::host_bandwidth, Unit::bandwidth, 0, 200e9,
   "of a GPU node's own memory"},
  {"disk-bandwidth", &Rates::disk_bandwidth, Unit::bandwidth, 2e9, 6e9,
   "of a node's disk for offload, reading and writing together"},
}};
// clang-format on

std::string key_of(const RateKind& kind, Precision precision) {
  return kind.unit == Unit::flops ? fmt::format("{}-{}", kind.name, name_of(precision))
                                  : std::string(kind.name);
}

std::optional<double> factor_of(std::string_view suffix, Unit unit) {
  const auto drop = [&](std::string_view end) {
    const bool has_it = suffix.ends_with(end);
    if (has_it) suffix.remove_suffix(end.size());
    return has_it;
  };
  if (unit == Unit::latency) {
    for (const auto& [name, factor] : {std::pair{"s", 1.0}, {"ms", 1e-3}, {"us", 1e-6}, {"ns", 1e-9}}) {
      if (suffix == name) return factor;
    }
    return std::nullopt;
  }
  drop("/s");
  double factor = 1;
  if (unit == Unit::flops) {
    if (!drop("FLOPS")) drop("FLOP");
  } else if (!drop("B") && (drop("bit") || drop("b"))) {
    factor = 1.0 / 8;
  }
  const double base = drop("i") ? 1024 : 1000;
  if (suffix.empty()) return factor;
  const std::size_t power = std::string_view("KMGTP").find(static_cast<char>(std::toupper(suffix.front())));
  if (suffix.size() > 1 || power == std::string_view::npos) return std::nullopt;
  return factor * std::pow(base, power + 1);
}

// A rate of a few bytes a second is a forgotten unit.
bool is_plausible(double value, Unit unit) {
  return unit == Unit::latency ? value >= 1e-9 && value <= 10 : value >= 1e4 && value <= 1e21;
}

}  // namespace

std::span<const RateKind> rate_kinds() { return kRateKinds; }

std::optional<double> parse_rate(std::string_view text, Unit unit) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string_view suffix = text.substr(end - text.data());
  if (suffix.starts_with(' ')) suffix.remove_prefix(1);
  const std::optional<double> factor = factor_of(suffix, unit);
  if (error != std::errc() || !factor || !is_plausible(number * *factor, unit)) return std::nullopt;
  return number * *factor;
}

std::string format_rate(double value, Unit unit) {
  if (unit == Unit::latency)
    return value < 1e-3 ? fmt::format("{:.3g} us", 1e6 * value) : fmt::format("{:.4g} ms", 1e3 * value);
  return format_count(value) + (unit == Unit::flops ? "FLOP/s" : "B/s");
}

std::filesystem::path default_rates_file(ops::Target target) {
  const char* const name = target == ops::Target::cpu ? "lockstep/rates-cpu.json" : "lockstep/rates-gpu.json";
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache != nullptr && *cache != '\0')
    return std::filesystem::path(cache) / name;
  const char* const home = std::getenv("HOME");
  return home == nullptr || *home == '\0' ? "" : std::filesystem::path(home) / ".cache" / name;
}

void write_rates(const std::filesystem::path& path, const Measured& measured) {
  using Json = nlohmann::ordered_json;
  Json json = {{"device", measured.device},
               {"gpu", !measured.cluster.on_cpus()},
               {"ranks", measured.cluster.ranks},
               {"ranks-per-node", measured.cluster.ranks_per_node},
               {"threads", measured.cluster.threads}};
  for (const RateKind& kind : kRateKinds) {
    for (const auto& [precision, rates] : measured.rates) {
      if (const double value = (rates.*kind.rate).value; value > 0) json[key_of(kind, precision)] = value;
    }
  }
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
  replace_file(path, json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

Measured read_rates(const std::filesystem::path& path, ops::Target target) {
  const bool on_cpus = target == ops::Target::cpu;
  const auto refuse = [&](std::string_view problem) {
    throw InputError(fmt::format("{} {}; `lockstep check{}` writes such a file, and --rates names another",
                                 path.string(), problem, on_cpus ? "" : " --gpu"));
  };
  constexpr std::size_t kMostBytes = 1 << 16;
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(text::to_text(read_file(path, kMostBytes), path.string()), nullptr, false);
  } catch (const std::system_error& error) {
    refuse("cannot be read: " + error.code().message());
  }
  if (!json.is_object() || !json["device"].is_string() || !json["gpu"].is_boolean())
    refuse("is not a file of rates");
  if (json["gpu"].get<bool>() == on_cpus) refuse(on_cpus ? "is for GPUs" : "is for CPUs");
  const auto count = [&](const char* key) {
    if (!json[key].is_number_integer() || json[key] < 1 || json[key] > 1 << 24)
      refuse(fmt::format("has no count as \"{}\"", key));
    return json[key].get<int>();
  };
  Measured measured{json["device"], {count("ranks"), count("ranks-per-node"), count("threads"), target}};
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    for (const RateKind& kind : kRateKinds) {
      const std::string key = key_of(kind, precision);
      if (json[key].is_null()) continue;
      if (!json[key].is_number() || !is_plausible(json[key], kind.unit))
        refuse(fmt::format("has no rate as \"{}\"", key));
      (measured.rates[precision].*kind.rate).value = json[key];
    }
  }
  return measured;
}

void take_measured(Rates& rates, const Measured& measured, Precision precision, const Cluster& cluster,
                   Rate::Source source) {
  if (!measured.rates.contains(precision)) return;
  // Another machine's attention would not go with the products that the user has given.
  const bool has_flops = rates.flops.value > 0;
  for (const RateKind& kind : kRateKinds) {
    double value = (measured.rates.at(precision).*kind.rate).value;
    if ((rates.*kind.rate).value > 0 || value == 0 || (kind.unit == Unit::flops && has_flops)) continue;
    if (cluster.on_cpus() && kind.unit == Unit::flops)
      value *= 1.0 * cluster.threads / measured.cluster.threads;
    // A few cores do not show what a whole node's memory can do.
    const int cores = cluster.ranks_per_node * cluster.threads;
    if (cluster.on_cpus() && kind.rate == &Rates::memory_bandwidth &&
        cores > measured.cluster.ranks_per_node * measured.cluster.threads) {
      value = std::max(value, cores * kBandwidthOfCore);
    }
    rates.*kind.rate = {value, source};
  }
}

void assume_the_rest(Rates& rates, Precision precision, const Cluster& cluster) {
  using enum Rate::Source;
  const auto fill = [](Rate& rate, double value, Rate::Source source) {
    if (rate.value == 0) rate = {value, source};
  };
  if (!cluster.on_cpus() && precision == Precision::fp32) fill(rates.flops, kFp32FlopsOfGpu, assumed);
  for (const RateKind& kind : kRateKinds)
    fill(rates.*kind.rate, cluster.on_cpus() ? kind.assumed_on_cpus : kind.assumed_on_gpus, assumed);
  fill(rates.flops, cluster.threads * kFlopsOfCore, assumed);
  fill(rates.memory_bandwidth, cluster.ranks_per_node * cluster.threads * kBandwidthOfCore, assumed);
  fill(rates.attention_flops, kAttentionOverProducts * rates.flops.value, derived);
  fill(rates.link_bandwidth, memory_bandwidth_per_rank(rates, cluster), derived);
}

double memory_bandwidth_per_rank(const Rates& rates, const Cluster& cluster) {
  return rates.memory_bandwidth.value / (cluster.on_cpus() ? cluster.ranks_per_node : 1);
}

}  // namespace lockstep::forecast
