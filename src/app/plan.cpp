#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "app/plan_options.hpp"
#include "app/train.hpp"
#include "core/quantity.hpp"
#include "data/images/images.hpp"
#include "data/tokens/corpus.hpp"
#include "forecast/measure.hpp"
#include "forecast/report.hpp"
#include "ops/gpu.hpp"
#include "plan/node.hpp"

namespace lockstep::app {
namespace {

// Where the vocabulary is known, the data may be on a file system that only the compute nodes have.
void settle_from_data(input::Parameters& parameters, const Log& log) {
  const Job& job = parameters.job();
  if (job.model.family->data == model::DataKind::images) return;
  std::optional<data::Corpus> corpus;
  try {
    corpus.emplace(job.data);
  } catch (const SettingError& error) {
    if (job.model.vocabulary == 0) {
      throw InputError(fmt::format("{}. To plan without the data, give --model.vocabulary",
                                   parameters.locate(error).what()));
    }
    return log.warning("planning without the data: {}", parameters.locate(error).what());
  }
  if (job.model_from.empty()) parameters.settle_vocabulary(corpus->vocabulary());
}

Index image_bytes_of(const Job& job, const Log& log) {
  if (job.model.family->data != model::DataKind::images) return 0;
  try {
    return data::Images::bytes_for({job.data.path.text, data::ImageSplit::train}) +
           data::Images::bytes_for({job.data.path.text, data::ImageSplit::test});
  } catch (const InputError& error) {
    log.warning("planning without the images, which each node will hold: {}", error.what());
    return 0;
  }
}

// From the options, then the check's file or a moment on this host, and last those of a common machine.
void settle_rates(const PlanRequest& request, forecast::Report& report) {
  using Source = forecast::Rate::Source;
  const bool on_cpus = ops::target == ops::Target::cpu;
  const Precision precision = report.job.train.precision;
  const std::filesystem::path file =
      request.rates_file.empty() ? forecast::default_rates_file() : std::filesystem::path(request.rates_file);
  std::optional<forecast::Measured> checked;
  if (std::error_code unreadable; !request.rates_file.empty() || std::filesystem::exists(file, unreadable))
    checked = forecast::read_rates(file);

  forecast::Cluster& cluster = report.cluster;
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
  } else if (on_cpus && report.rates.flops.value == 0) {
    const forecast::Measured probed = forecast::probe_this_host(precision, report.job.run.instruction_set);
    forecast::take_measured(report.rates, probed, precision, cluster, Source::probe);
    report.measured_where = fmt::format(
        "just now, on one core of this host ({}); `lockstep check` in a job does better", probed.device);
  }
  forecast::assume_the_rest(report.rates, precision, cluster);
}

void plan_job(const PlanRequest& request, const input::Parameters& parameters, const Log& log) {
  forecast::Report report{.job = parameters.job(),
                          .input = parameters.effective_text(),
                          .cluster = request.cluster,
                          .rates = request.rates,
                          .image_bytes = image_bytes_of(parameters.job(), log),
                          .bytes_per_rank = request.bytes_per_rank};
  settle_rates(request, report);
  report.forecast = forecast::make_forecast(report.job, report.cluster, report.rates);
  report.forecast.peak_bytes += report.own_image_bytes();
  if (request.bytes_per_rank) {
    const Index images =
        ops::target == ops::Target::cpu ? report.image_bytes / report.cluster.ranks_per_node : 0;
    const forecast::SearchLimits limits{*request.bytes_per_rank - images, request.overridden_keys(),
                                        forecast::kUsualDisk};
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
  ranks.on_root("the plan", [&] {
    try {
      settle_from_data(input.parameters, invocation.log);
      plan_job(*request, input.parameters, invocation.log);
    } catch (const SettingError& error) {
      throw input.parameters.locate(error);
    }
  });
}

}  // namespace lockstep::app
