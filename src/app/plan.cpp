#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <charconv>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "app/auto_layout.hpp"
#include "app/commands.hpp"
#include "app/options.hpp"
#include "app/train.hpp"
#include "core/quantity.hpp"
#include "data/tokens/corpus.hpp"
#include "forecast/measure.hpp"
#include "forecast/rates.hpp"
#include "forecast/report.hpp"
#include "forecast/search.hpp"
#include "plan/node.hpp"
#include "plan/training_phases.hpp"
#include "train/tasks.hpp"
#include "train/text_data.hpp"

namespace lockstep::app {
namespace {

constexpr int kMostPlannedThreads = 4096;

// The command line of `lockstep plan`.
struct PlanRequest {
  std::string input;
  std::vector<std::string> overrides;
  forecast::Cluster cluster{};
  bool has_threads = false;
  std::optional<Index> bytes_per_rank;
  std::string rates_file;
  forecast::Rates rates;  // those that were given
  bool json = false;
};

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

forecast::Keys overridden_keys(const std::vector<std::string>& overrides) {
  forecast::Keys keys;
  for (const std::string& word : overrides) {
    if (word.starts_with("--")) keys.insert(word.substr(2, word.find('=') - 2));
  }
  return keys;
}

// Nothing if it has printed the help. Throws InputError.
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
  cluster.target = gpu ? ops::Target::gpu : ops::Target::cpu;
  cluster.ranks_per_node = std::min(cluster.ranks, ranks_per_node > 0 ? ranks_per_node : kUsualRanksPerNode);
  if (threads == 0) threads = std::min(plan::asked_threads(), kMostPlannedThreads);
  request.has_threads = threads > 0;
  cluster.threads = std::max(threads, 1);
  return request;
}

// Where the vocabulary is known, the data may be on a file system that only the compute nodes have.
void settle_from_data(const comm::Communicator& ranks, TrainingInput& input, const Log& log) {
  input::Parameters& parameters = input.parameters;
  const Job& job = parameters.job();
  if (job.model.family->data == model::DataKind::images) return;
  std::optional<data::Corpus> corpus;
  try {
    ranks.agree("the others to open the data", [&] { corpus = train::open_corpus(job); });
  } catch (const SettingError& error) {
    if (error.key().starts_with("phase")) throw;  // the first phase's data is within reach
    if (job.model.vocabulary == 0) {
      throw InputError(fmt::format("{}. To plan without the data, give --model.vocabulary",
                                   parameters.locate(error).what()));
    }
    return log.warning("planning without the data: {}", parameters.locate(error).what());
  }
  interchange::fit_to_data(input.origin, *corpus, parameters, log);
  train::open_tasks(job, input.origin.tokenizer ? input.origin.tokenizer->json() : corpus->tokenizer_json(),
                    log);
  if (job.phases.empty()) return;
  const train::DataSources sources = train::text_sources(ranks, job, *corpus, log);
  for (Index phase = 0; phase < plan::phase_count(job); ++phase)
    plan::for_phase(job, phase, [&](const Job&) { sources[phase]->check_ahead(); });
}

Index planned_image_bytes(const Job& job, const Log& log) {
  try {
    return image_bytes_of(job);
  } catch (const InputError& error) {
    log.warning("planning without the images, which each node will hold: {}", error.what());
    return 0;
  }
}

// From the options, then the check's file or a moment on this host, and last those of a common machine.
void settle_rates(const PlanRequest& request, forecast::Report& report) {
  using Source = forecast::Rate::Source;
  forecast::Cluster& cluster = report.cluster;
  const Precision precision = report.job.train.precision;
  const std::filesystem::path file = request.rates_file.empty() ? forecast::default_rates_file(cluster.target)
                                                                : std::filesystem::path(request.rates_file);
  std::optional<forecast::Measured> checked;
  if (std::error_code unreadable; !request.rates_file.empty() || std::filesystem::exists(file, unreadable))
    checked = forecast::read_rates(file, cluster.target);

  if (!request.has_threads) {
    const Index cores = checked ? Index{checked->cluster.ranks_per_node} * checked->cluster.threads
                                : static_cast<Index>(plan::cores_of(plan::usable_processors()).count());
    cluster.threads =
        static_cast<int>(std::clamp<Index>(cores / cluster.ranks_per_node, 1, kMostPlannedThreads));
  }
  if (checked) {
    forecast::take_measured(report.rates, *checked, precision, cluster, Source::check);
    report.measured_where =
        fmt::format("by `lockstep check` on {} of {} ({}), in {}", counted(checked->cluster.ranks, "rank"),
                    counted(checked->cluster.threads, "thread"), checked->device, file.string());
  }
  report.choice_rates = report.rates;
  if (!checked && cluster.on_cpus() && report.rates.flops.value == 0) {
    const forecast::Measured probed = forecast::probe_this_host(precision, report.job.run.instruction_set);
    forecast::take_measured(report.rates, probed, precision, cluster, Source::probe);
    report.measured_where = fmt::format(
        "just now, on one core of this host ({}); `lockstep check` in a job does better", probed.device);
  }
  forecast::assume_the_rest(report.rates, precision, cluster);
}

forecast::Forecast forecast_of(Job job, const forecast::Report& report) {
  if (report.bytes_per_rank) {
    job.zero.shard_ranks = forecast::make_forecast(job, report.cluster, report.rates, report.bytes_per_rank)
                               .plan->sharding.settings()
                               .shard_ranks;
  }
  forecast::Forecast forecast = forecast::make_forecast(job, report.cluster, report.rates);
  forecast.peak_bytes += report.own_image_bytes();
  return forecast;
}

void plan_job(const PlanRequest& request, input::Parameters& parameters,
              const std::optional<store::CheckpointHeader>& resumed, const Log& log) {
  forecast::Report report{.job = parameters.job(),
                          .cluster = request.cluster,
                          .rates = request.rates,
                          .image_bytes = planned_image_bytes(parameters.job(), log),
                          .bytes_per_rank = request.bytes_per_rank};
  settle_rates(request, report);
  std::optional<Index> room = request.bytes_per_rank;
  if (room) room = beside_images(*room, report.image_bytes, report.cluster);
  report.automatic = settle_layout(parameters, report.cluster, report.choice_rates, room, resumed);
  report.input = parameters.effective_text();
  const Job& whole = parameters.job();
  for (Index phase = 0; phase <= plan::phase_of_step(whole, whole.train.steps); ++phase) {
    plan::for_phase(whole, phase, [&](const Job& job) {
      const forecast::Forecast forecast = forecast_of(job, report);
      report.phases.push_back({forecast.peak_bytes, forecast.step.total()});
      if (forecast.peak_bytes <= report.forecast.peak_bytes) return;
      report.job = job;
      report.phase = phase;
      report.forecast = forecast;
    });
  }
  if (room) {
    forecast::SearchLimits limits{*room, overridden_keys(request.overrides), forecast::kUsualDisk};
    for (const std::string_view key : parameters.automatic_keys()) limits.held.erase(std::string(key));
    if (!whole.phases.empty()) limits.held.insert("train.micro_batch");  // each phase may have its own
    report.fitting = forecast::find_layouts(report.job, report.cluster, report.rates, limits);
    for (forecast::Fitting::Layout& layout : report.fitting.layouts)
      layout.peak_bytes += report.own_image_bytes();
    if (report.fitting.layouts.empty())
      report.advice = forecast::what_would_fit(report.job, report.cluster, limits.bytes_per_rank);
  }
  if (request.json) return log.line("{}", forecast::to_json(report));
  forecast::print_report(log, report);
}

}  // namespace

void plan(const Invocation& invocation) {
  const std::optional<PlanRequest> request = read_plan_request(invocation);
  if (!request) return;
  const comm::Communicator& ranks = invocation.ranks;
  TrainingInput input = read_input(invocation, request->input, request->overrides);
  try {
    settle_from_data(ranks, input, invocation.log);
    const std::optional<store::CheckpointHeader> resumed = header_for_layout(ranks, input.parameters);
    ranks.on_root("the plan", [&] { plan_job(*request, input.parameters, resumed, invocation.log); });
  } catch (const SettingError& error) {
    throw input.parameters.locate(error);
  }
}

}  // namespace lockstep::app
