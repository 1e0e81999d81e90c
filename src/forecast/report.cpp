#include "forecast/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "core/quantity.hpp"
#include "logging/report.hpp"
#include "plan/fit.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::forecast {
namespace {

constexpr std::array<std::string_view, 5> kSourceNames = {"given", "check", "probe", "derived", "assumed"};

struct Amount {
  std::string_view name;  // in JSON
  std::string_view label;
  Index bytes;
};

std::vector<Amount> memory_by_kind(const Report& report) {
  const plan::MemoryUse memory = report.forecast.plan->memory();
  return {
      {"weights", "weights", memory.weights},
      {"masters", "master weights", memory.masters},
      {"moments", "moments", memory.moments},
      {"gradient_sums", "gradient sums", memory.gradient_sums},
      {"workspace", "activations and messages", memory.workspace + memory.batches + memory.offload_buffers},
      {"process",
       report.cluster.target == ops::Target::gpu ? "libraries, estimated" : "the process, estimated",
       report.forecast.peak_bytes - memory.total() - report.own_image_bytes()},
      {"images", "images", report.own_image_bytes()}};
}

std::vector<Amount> offloaded(const Report& report) {
  return {{"host", "offloaded to the host", report.forecast.host_bytes},
          {"disk", "offloaded to the disk", report.forecast.disk_bytes}};
}

std::vector<Amount> traffic_by_channel(const Report& report) {
  const auto amount = [&](Channel channel, std::string_view label) {
    const auto index = static_cast<std::size_t>(channel);
    const double bytes = report.forecast.step.bytes[index] * report.cluster.ranks_per_node;
    return Amount{kChannelNames[index], label, static_cast<Index>(std::min(bytes, 9e18))};
  };
  return {amount(Channel::network, "out to the network"),
          amount(Channel::link, "between its ranks"),
          amount(Channel::pcie, "between GPUs and host"),
          amount(Channel::disk, "to and from its disk"),
          {"all_to_all", "of which experts' tokens",
           static_cast<Index>(report.forecast.step.all_to_all_bytes * report.cluster.ranks_per_node)}};
}

// A rate that nothing in the report depends on would only distract.
bool matters(const RateKind& kind, const Report& report) {
  const auto offloads_to = [&](Index Forecast::*given, Index Fitting::Layout::*listed) {
    return report.forecast.*given > 0 || std::ranges::any_of(report.fitting.layouts, [&](const auto& layout) {
             return layout.*listed > 0;
           });
  };
  if ((report.rates.*kind.rate).value == 0) return false;
  if (kind.name.starts_with("link")) return report.cluster.ranks_per_node > 1;
  if (kind.name.starts_with("network")) return report.cluster.nodes() > 1;
  if (kind.name.starts_with("disk")) return offloads_to(&Forecast::disk_bytes, &Fitting::Layout::disk_bytes);
  if (kind.name.starts_with("pcie") || kind.name.starts_with("host"))
    return offloads_to(&Forecast::host_bytes, &Fitting::Layout::host_bytes);
  return true;
}

double tokens_per_second(const Report& report) {
  return report.job.train.global_batch * report.job.model.sequence / report.forecast.step.total();
}

// Nothing if its length depends on the data.
std::optional<double> run_seconds(const Report& report) {
  const TrainSettings& train = report.job.train;
  if (train.epochs) return std::nullopt;
  double seconds = 0;
  double tokens_left = train.tokens ? static_cast<double>(*train.tokens) : HUGE_VAL;
  for (Index phase = 0, samples = 0; phase < std::ssize(report.phases); ++phase) {
    const Job own = plan::in_phase(report.job, phase);
    const Range steps = plan::steps_of_phase(own, phase);
    const Index before = std::exchange(samples, plan::samples_after(own, steps.begin, samples, steps.end));
    const double tokens = std::min(tokens_left, 1.0 * (samples - before) * own.model.sequence);
    tokens_left -= tokens;
    seconds += tokens / (own.train.global_batch * own.model.sequence) * report.phases[phase].step_seconds;
  }
  return seconds;
}

std::string format_seconds(double seconds) {
  if (seconds >= 99.95) return fmt::format("{:.0f} s", seconds);
  return seconds < 0.1 ? fmt::format("{:.3g} ms", 1e3 * seconds) : fmt::format("{:#.3g} s", seconds);
}

// The stage is always there, so that a line is never empty.
std::vector<std::string> overrides_for(const Job& from, const Job& to) {
  std::vector<Choice> changes = changes_between(from, to);
  if (changes.empty()) changes.push_back({"zero.stage", std::to_string(to.zero.stage)});
  std::vector<std::string> words;
  words.reserve(changes.size());
  for (const Choice& change : changes) words.push_back(fmt::format("--{}={}", change.key, change.value));
  return words;
}

void print_row(const Log& log, std::string_view label, std::string_view value, std::string_view note = "") {
  log.line("  {:<26}{:>12}{}{}", label, value, note.empty() ? "" : "  ", note);
}

void print_amounts(const Log& log, const std::vector<Amount>& amounts) {
  for (const Amount& amount : amounts) {
    if (amount.bytes > 0) print_row(log, amount.label, format_bytes(amount.bytes));
  }
}

void print_phase_costs(const Log& log, const Report& report) {
  if (report.job.phases.empty()) return;
  log.line("\nThe peak and the estimated step of each phase; all else is of phase {}", report.phase + 1);
  for (Index number = 0; const auto& [peak_bytes, step_seconds] : report.phases) {
    const bool fits = peak_bytes <= report.bytes_per_rank.value_or(peak_bytes);
    print_row(log, fmt::format("phase {}", ++number), format_bytes(peak_bytes),
              format_seconds(step_seconds) + (fits ? "" : "  DOES NOT FIT"));
  }
}

void print_bytes(const Log& log, const Report& report) {
  const Forecast& forecast = report.forecast;
  const plan::Stage& stage = forecast.plan->stage;
  log.line("\nMemory of the largest rank{}{}", report.cluster.target == ops::Target::gpu ? "'s GPU" : "",
           stage.count > 1 ? fmt::format(", in stage {} of {}", stage.number + 1, stage.count) : "");
  print_amounts(log, memory_by_kind(report));
  const std::optional<Index> room = report.bytes_per_rank;
  print_row(log, "peak", format_bytes(forecast.peak_bytes),
            room ? fmt::format("{} in {}", forecast.peak_bytes <= *room ? "fits" : "DOES NOT FIT",
                               format_bytes(*room))
                 : "");
  print_amounts(log, offloaded(report));
  if (report.image_bytes > report.own_image_bytes())
    print_row(log, "images, once on each node", format_bytes(report.image_bytes));

  const std::vector<Amount> traffic = traffic_by_channel(report);
  const bool has_traffic = std::ranges::max(traffic, {}, &Amount::bytes).bytes > 0;
  log.line("\nTraffic of a node in a step{}", has_traffic ? "" : ": none");
  print_amounts(log, traffic);
  const Index base = forecast.plan->base_bytes();
  log.line("\nA checkpoint takes {}{}", format_bytes(forecast.plan->checkpoint_bytes()),
           base > 0 ? fmt::format(", and the frozen tensors take {} once", format_bytes(base)) : "");
}

// Of the forward and backward passes: their time if work divided evenly and barriers were free, over their
// estimated time.
double thread_efficiency(const Report& report) {
  const auto seconds = [&](const Cluster& cluster, const Rates& rates) {
    const plan::Plan& plan = *report.forecast.plan;
    const Cost cost = simulate_step(plan, report.forecast.rank, cluster, rates).rounds;
    return cost[Part::forward] + cost[Part::backward];
  };
  Cluster undivided = report.cluster;
  undivided.threads = 1;
  Rates without_barriers = report.rates;
  without_barriers.kernel_latency.value = 0;
  return seconds(undivided, without_barriers) / seconds(report.cluster, report.rates);
}

bool has_threads(const Report& report) { return report.cluster.on_cpus() && report.cluster.threads > 1; }

void print_time(const Log& log, const Report& report) {
  const Cost& step = report.forecast.step;
  const std::string_view when = zero::reducer_for(report.job.optimizer).typical_steps;
  log.line("\nEstimated time of a step{}{}", when.empty() ? "" : ", ", when);
  for (std::size_t part = 0; part < step.seconds.size(); ++part) {
    const double share = step.seconds[part] / step.total();
    if (share >= 0.0005)
      print_row(log, kPartNames[part], format_seconds(step.seconds[part]),
                fmt::format("{:4.1f}%", 100 * share));
  }
  print_row(log, "step", format_seconds(step.total()),
            fmt::format("{} {}s/s", format_count(tokens_per_second(report)),
                        report.job.model.family->objective->noun));
  if (const std::optional<double> seconds = run_seconds(report))
    print_row(log, "run", format_duration(std::min(*seconds, 1e18)), "without validation and saves");
  if (has_threads(report))
    print_row(log, "efficiency of the threads", fmt::format("{:.1f}%", 100 * thread_efficiency(report)));
}

void print_rates(const Log& log, const Report& report) {
  log.line("\nRates behind the estimate; each is an option");
  bool any_measured = false;
  for (const RateKind& kind : rate_kinds()) {
    if (!matters(kind, report)) continue;
    const Rate& rate = report.rates.*kind.rate;
    const bool measured = rate.source == Rate::Source::check || rate.source == Rate::Source::probe;
    any_measured |= measured;
    print_row(log, fmt::format("--{}", kind.name), format_rate(rate.value, kind.unit),
              measured ? "measured" : kSourceNames[static_cast<int>(rate.source)]);
  }
  if (any_measured) log.line("  Measured {}", report.measured_where);
}

void print_layouts(const Log& log, const Report& report) {
  const Fitting& fitting = report.fitting;
  const std::string room = format_bytes(*report.bytes_per_rank);
  if (fitting.layouts.empty()) {
    return log.line("\nNo layout {}fits in {} a rank; {}", fitting.untried > 0 ? "that was tried " : "", room,
                    report.advice);
  }
  log.line("\nLayouts that fit in {} a rank, fastest first: what to add, the estimated step, and the peak",
           room);
  std::vector<std::string> lines;
  lines.reserve(fitting.layouts.size());
  for (const Fitting::Layout& layout : fitting.layouts)
    lines.push_back(fmt::format("{}", fmt::join(overrides_for(report.job, layout.job), " ")));
  constexpr std::size_t kWidestColumn = 84;
  const std::size_t width = std::min(std::ranges::max(lines, {}, &std::string::size).size(), kWidestColumn);
  for (std::size_t index = 0; index < lines.size(); ++index) {
    const Fitting::Layout& layout = fitting.layouts[index];
    std::string notes;
    if (layout.host_bytes > 0) notes += fmt::format(" + {} on the host", format_bytes(layout.host_bytes));
    if (layout.disk_bytes > 0) notes += fmt::format(" + {} on disk", format_bytes(layout.disk_bytes));
    if (changes_between(report.job, layout.job).empty()) notes += ", as given";
    log.line("  {:<{}}  # {}, {}{}", lines[index], width, format_seconds(layout.seconds),
             format_bytes(layout.peak_bytes), notes);
  }
  if (fitting.untried > 0) {
    log.line("  {} less promising were not tried. A key that is given on the command line is not varied.",
             fitting.untried);
  }
}

}  // namespace

Index Report::own_image_bytes() const {
  return plan::own_image_bytes(cluster.target, image_bytes, cluster.ranks_per_node);
}

void print_choice(const Log& log, const AutoLayout& layout, std::optional<Index> bytes_per_rank,
                  const Rates& rates) {
  if (layout.choices.empty()) return;
  std::vector<std::string> settings;
  settings.reserve(layout.choices.size());
  for (const Choice& choice : layout.choices)
    settings.push_back(fmt::format("{} = {}", choice.key, choice.value));
  log.line("auto     {}", fmt::join(settings, ", "));
  if (!layout.misfit.empty()) return log.line("         DOES NOT FIT: auto {}", layout.misfit);
  const Rate::Source source = rates.flops.value > 0 ? rates.flops.source : Rate::Source::assumed;
  log.line("         the fastest that keeps the bits{}, by {}",
           bytes_per_rank ? fmt::format(" and fits in {} a rank", format_bytes(*bytes_per_rank)) : "",
           source == Rate::Source::flag    ? "the given rates"
           : source == Rate::Source::check ? "the rates of `lockstep check`"
                                           : "assumed rates; `lockstep check` measures them");
  for (const std::string& note : layout.notes) log.line("note     {}", note);
}

void print_report(const Log& log, const Report& report) {
  const plan::Plan& plan = *report.forecast.plan;
  print_choice(log, report.automatic, report.bytes_per_rank, report.choice_rates);
  logging::print_model(log, report.job, plan);
  logging::print_phases(log, report.job);
  logging::print_update(log, report.job);
  logging::print_layout(log, report.job, plan, report.cluster.nodes(), report.cluster.threads);
  logging::print_idle_ranks(log, report.job, plan);
  print_phase_costs(log, report);
  print_bytes(log, report);
  print_time(log, report);
  print_rates(log, report);
  if (report.bytes_per_rank) print_layouts(log, report);
}

std::string to_json(const Report& report) {
  using Json = nlohmann::ordered_json;
  const Forecast& forecast = report.forecast;
  const plan::Plan& plan = *forecast.plan;
  const auto object_of = [](const std::vector<Amount>& amounts) {
    Json object;
    for (const Amount& amount : amounts) object[std::string(amount.name)] = amount.bytes;
    return object;
  };
  Json parts;
  for (std::size_t part = 0; part < kPartNames.size(); ++part)
    parts[std::string(kPartNames[part])] = forecast.step.seconds[part];
  Json rates;
  for (const RateKind& kind : rate_kinds()) {
    const Rate& rate = report.rates.*kind.rate;
    if (rate.value == 0) continue;
    rates[std::string(kind.name)] = {{"value", rate.value},
                                     {"source", kSourceNames[static_cast<int>(rate.source)]}};
  }
  const std::optional<double> run = run_seconds(report);
  Json json = {
      {"parameters", plan.model.parameters.elements()},
      {"trained_parameters", plan.model.parameters.trained_elements()},
      {"layout",
       {{"ranks", report.cluster.ranks},
        {"nodes", report.cluster.nodes()},
        {"ranks_per_node", report.cluster.ranks_per_node},
        {"threads", report.cluster.threads},
        {"gpu", report.cluster.target == ops::Target::gpu},
        {"data", plan.mesh.data},
        {"tensor", plan.mesh.tensor},
        {"pipeline", plan.mesh.pipeline},
        {"expert", plan.mesh.expert},
        {"shard_ranks", plan.sharding.settings().shard_ranks.value_or(plan.mesh.data)},
        {"rounds", plan.batch_plan.rounds()},
        {"idle_ranks", plan.idle_ranks()}}},
      {"peak_bytes_per_rank", forecast.peak_bytes},
      {"memory", object_of(memory_by_kind(report))},
      {"offloaded_bytes_per_rank", object_of(offloaded(report))},
      {"image_bytes_per_node", report.image_bytes},
      {"traffic_bytes_per_node", object_of(traffic_by_channel(report))},
      {"checkpoint_bytes", plan.checkpoint_bytes()},
      {"base_bytes", plan.base_bytes()},
      {"estimated_step_seconds", forecast.step.total()},
      {"estimated_phase_seconds", parts},
      {"estimated_thread_efficiency", has_threads(report) ? Json(thread_efficiency(report)) : Json()},
      {"estimated_tokens_per_s", tokens_per_second(report)},
      {"estimated_run_seconds", run ? Json(*run) : Json()},
      {"rates", rates}};
  for (const Choice& choice : report.automatic.choices) json["auto"][std::string(choice.key)] = choice.value;
  if (!report.automatic.misfit.empty()) json["auto_misfit"] = report.automatic.misfit;
  if (report.bytes_per_rank) {
    json["fits"] = forecast.peak_bytes <= *report.bytes_per_rank;
    json["layouts"] = Json::array();
    for (const Fitting::Layout& layout : report.fitting.layouts) {
      json["layouts"].push_back(
          {{"overrides", overrides_for(report.job, layout.job)},
           {"peak_bytes_per_rank", layout.peak_bytes},
           {"offloaded_bytes_per_rank", {{"host", layout.host_bytes}, {"disk", layout.disk_bytes}}},
           {"estimated_step_seconds", layout.seconds}});
    }
    json["untried_layouts"] = report.fitting.untried;
    if (!report.advice.empty()) json["advice"] = report.advice;
  }
  for (std::size_t phase = 0; phase < report.phases.size() && !report.job.phases.empty(); ++phase) {
    json["training_phases"].push_back({{"after", report.job.phases[phase].after},
                                       {"peak_bytes_per_rank", report.phases[phase].peak_bytes},
                                       {"estimated_step_seconds", report.phases[phase].step_seconds}});
  }
  json["input"] = report.input;
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep::forecast
