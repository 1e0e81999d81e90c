#include "interchange/export.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "interchange/average.hpp"
#include "interchange/gguf/export.hpp"
#include "interchange/peft.hpp"

namespace lockstep::app {
namespace {

std::string describe_source(const interchange::SavedModel& model) {
  if (model.averaged_with.empty()) return model.path.string();
  std::vector<std::string> others;
  others.reserve(model.averaged_with.size());
  for (const interchange::SavedModel& other : model.averaged_with) others.push_back(other.path.string());
  return fmt::format("the mean of {} and {}", fmt::join(others, ", "), model.path.string());
}

}  // namespace

void export_model(const Invocation& invocation) {
  namespace po = boost::program_options;
  constexpr double kGigabyte = 1e9;
  constexpr double kShardGigabytes = 5;
  std::string output;
  std::string format;
  std::optional<Precision> precision;
  std::optional<Precision> weights;
  std::optional<double> shard_size;
  bool overwrite = false;
  bool adapter = false;
  std::string base;
  std::optional<Index> last;
  Options options(
      "export", "MODEL... --output PATH [OPTIONS]",
      "Writes a Hugging Face directory that transformers loads, or a GGUF file for llama.cpp: the\n"
      "weights, the tokenizer, the chat template and the generation settings. MODEL is a run\n"
      "directory, a checkpoint file or a Hugging Face directory. LoRA's adapters are merged into the\n"
      "weights, in fp32 by default. Several models are averaged.");
  options.add()("output,o", po::value(&output)->required()->value_name("PATH"),
                "the directory or the file to create");
  options.add()("format", po::value(&format)->default_value("safetensors")->value_name("NAME"),
                "safetensors, for a directory, or gguf");
  options.add()("last", optional_value(last, "N"), "average the newest N checkpoints of a run");
  options.add_precision(precision);
  options.add_weights(weights);
  options.add()("shard-size", optional_value(shard_size, "GB"),
                "the most gigabytes of weights in one file of a directory; 5 by default");
  options.add()("overwrite", po::bool_switch(&overwrite), "replace a model that is at PATH");
  options.add()("adapter", po::bool_switch(&adapter),
                "write only LoRA's adapters, for peft; in fp32 by default");
  options.add()("base", po::value(&base)->value_name("NAME"),
                "the path or the hub's name that they give for their base, in place of model.from");
  const auto operands = options.parse(invocation);
  if (!operands) return;
  if (operands->empty()) options.refuse("give a model");
  if (last && operands->size() > 1) options.refuse("--last takes one run");
  if (last && *last < 1) options.refuse(fmt::format("--last {} is not at least 1", *last));
  if (adapter && (operands->size() > 1 || last > 1))
    options.refuse(
        "a mean of several adapters is no adapter; leave --adapter out, to average the merged models");
  if (output.empty()) options.refuse("--output is empty");
  if (!base.empty() && !adapter) options.refuse("--base needs --adapter");
  const bool is_gguf = format == "gguf";
  if (!is_gguf && format != "safetensors")
    options.refuse(fmt::format("--format {} is neither safetensors nor gguf", format));
  if (weights && !is_gguf) options.refuse("--weights needs --format gguf");
  if (is_gguf && (adapter || shard_size))
    options.refuse(fmt::format("--format gguf writes a whole model in one file; leave out {}",
                               adapter ? "--adapter" : "--shard-size"));
  const double shard_gigabytes = shard_size.value_or(kShardGigabytes);
  if (!(shard_gigabytes > 0 && shard_gigabytes <= 1e6))
    options.refuse(fmt::format("--shard-size {} is not above 0 and at most 1000000", shard_gigabytes));

  const Log& log = invocation.log;
  const Stopwatch stopwatch;
  const std::vector<std::filesystem::path> paths =
      last ? interchange::last_checkpoints(invocation.ranks, operands->front(), *last)
           : std::vector<std::filesystem::path>(operands->begin(), operands->end());
  const interchange::SavedModel model = interchange::open_average(invocation.ranks, paths);
  // Much of what adapters add is below the last place of a 16-bit weight.
  const auto merges = [](const interchange::SavedModel& each) { return !each.adapters.deltas.empty(); };
  const Precision usual =
      merges(model) || std::ranges::any_of(model.averaged_with, merges) ? Precision::fp32 : model.precision;
  const interchange::Export request{output, precision.value_or(usual),
                                    static_cast<Index>(shard_gigabytes * kGigabyte), overwrite};
  const interchange::Exported exported =
      is_gguf   ? interchange::gguf::export_model(invocation.ranks, model, request, weights)
      : adapter ? interchange::export_adapters(invocation.ranks, model, request, base)
                : interchange::export_model(invocation.ranks, model, request);
  for (const std::string& caveat : exported.caveats) log.warning("{}", caveat);
  if (!is_gguf && output.ends_with(".gguf"))
    log.warning("{} is a directory; for a GGUF file, pass --format gguf", output);
  if (!model.tokenizer) log.warning("{} has no tokenizer, so {} has none", model.path.string(), output);
  log.line("Wrote {} to {} as {} {} model, with {} of {} weights in {}, in {}.", describe_source(model),
           output, adapter ? "adapters for a" : "a", exported.type, format_bytes(exported.bytes),
           name_of(weights.value_or(request.precision)), counted(exported.shards, "file"),
           format_duration(stopwatch.seconds()));
}

}  // namespace lockstep::app
