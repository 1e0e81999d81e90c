#include "app/plan_options.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <charconv>
#include <cstdlib>
#include <utility>

#include "app/options.hpp"
#include "ops/gpu.hpp"

namespace lockstep::app {
namespace {

constexpr int kMostPlannedRanks = 1 << 20;
constexpr int kUsualRanksPerNode = 8;

// 500M, 64G, 1.5TiB: in powers of 1024, as schedulers have them.
std::optional<Index> parse_memory_size(std::string_view text) {
  double number = 0;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const std::string unit =
      boost::to_upper_copy(boost::trim_copy(std::string(text.substr(end - text.data()))));
  for (const std::string prefix : {"", "K", "M", "G", "T", "P"}) {
    if (unit == prefix || unit == prefix + "B" || unit == prefix + "IB")
      return number >= 0 && number < 1e18 ? std::optional<Index>(number) : std::nullopt;
    number *= 1024;
  }
  return std::nullopt;
}

// Takes --section.key=value and --section.key value out of `words`.
std::vector<std::string> take_overrides(std::vector<std::string>& words) {
  std::vector<std::string> overrides;
  bool is_value = false;
  for (std::string& word : std::exchange(words, {})) {
    const bool is_key = !is_value && word.starts_with("--") && word.find('.') < word.find('=');
    const bool takes_next = is_key && word.find('=') == std::string::npos;
    (is_key || is_value ? overrides : words).push_back(std::move(word));
    is_value = takes_next;
  }
  return overrides;
}

}  // namespace

forecast::Keys PlanRequest::overridden_keys() const {
  forecast::Keys keys;
  for (const std::string& word : overrides) {
    if (word.starts_with("--")) keys.insert(word.substr(2, word.find('=') - 2));
  }
  return keys;
}

std::optional<PlanRequest> read_plan_request(const Invocation& invocation) {
  namespace po = boost::program_options;
  PlanRequest request;
  forecast::Cluster& cluster = request.cluster;
  Options options(
      "plan", "INPUT --ranks N [--memory SIZE] [OPTIONS] [--section.key=value ...]",
      "Checks the parameter file INPUT, and says what a job would take: each rank's memory, each node's\n"
      "traffic, and an estimate of the time. It needs no launcher, no GPU, and no data if INPUT has\n"
      "model.vocabulary.");
  const auto count = [&](const char* name, int& target, int most) {
    return po::value<int>()->value_name("N")->notifier([&options, &target, name, most](int value) {
      if (value < 1 || value > most)
        options.refuse(fmt::format("--{} {} is not from 1 to {}", name, value, most));
      target = value;
    });
  };
  int ranks_per_node = 0;
  int threads = 0;
  bool gpu = false;
  const auto set_memory = [&](const std::string& text) {
    request.bytes_per_rank = parse_memory_size(text);
    if (request.bytes_per_rank.value_or(0) < 1 << 20)
      options.refuse(fmt::format("--memory {} is not a size of 1M or more, such as 500M, 64G or 1.5T", text));
  };
  // clang-format off
  options.add()
    ("ranks", count("ranks", cluster.ranks, kMostPlannedRanks), "in the whole job; by default 1")
    ("ranks-per-node", count("ranks-per-node", ranks_per_node, kMostPlannedRanks), "by default all of them, up to 8")
    ("threads", count("threads", threads, kMostPlannedThreads),
     "of each rank; by default OMP_NUM_THREADS, or its share of the cores that the check used, or of this host's")
    ("gpu", po::bool_switch(&gpu), "plan for a GPU for each rank; this host needs none")
    ("memory", po::value<std::string>()->value_name("SIZE")->notifier(set_memory),
     "of each rank or GPU, such as 64G: list the layouts that fit, fastest first. Keys on the command line are not varied")
    ("json", po::bool_switch(&request.json), "print JSON")
    ("rates", po::value(&request.rates_file)->value_name("FILE"),
     "from `lockstep check`; by default the one that it last left in ~/.cache/lockstep. The options below take its place");
  // clang-format on
  for (const forecast::RateKind& kind : forecast::rate_kinds()) {
    const char* const example = std::array{"400T", "25GB/s", "2us"}[static_cast<int>(kind.unit)];
    const auto set_rate = [&, example](const std::string& text) {
      const std::optional<double> value = forecast::parse_rate(text, kind.unit);
      if (!value) options.refuse(fmt::format("--{} {} is not a rate such as {}", kind.name, text, example));
      request.rates.*kind.rate = {*value, forecast::Rate::Source::flag};
    };
    options.add()(std::string(kind.name).c_str(),
                  po::value<std::string>()
                      ->value_name(kind.unit == forecast::Unit::latency ? "TIME" : "RATE")
                      ->notifier(set_rate),
                  std::string(kind.meaning).c_str());
  }

  Invocation rest = invocation;
  request.overrides = take_overrides(rest.arguments);
  const auto operands = options.parse(rest);
  if (!operands) return std::nullopt;
  if (operands->size() != 1)
    options.refuse("give one parameter file, as in `lockstep plan inputs/tiny.ini --ranks 4`");
  request.input = operands->front();
  ops::target = gpu ? ops::Target::gpu : ops::Target::cpu;
  cluster.ranks_per_node = std::min(cluster.ranks, ranks_per_node > 0 ? ranks_per_node : kUsualRanksPerNode);
  if (const char* const asked = std::getenv("OMP_NUM_THREADS"); threads == 0 && asked != nullptr)
    threads = std::clamp(std::atoi(asked), 0, kMostPlannedThreads);
  request.has_threads = threads > 0;
  cluster.threads = std::max(threads, 1);
  return request;
}

}  // namespace lockstep::app
