#include "interchange/export.hpp"

#include <fmt/core.h>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "interchange/peft.hpp"

namespace lockstep::app {

void export_model(const Invocation& invocation) {
  namespace po = boost::program_options;
  constexpr double kGigabyte = 1e9;
  std::string output;
  std::optional<Precision> precision;
  double shard_gigabytes = 0;
  bool overwrite = false;
  bool adapter = false;
  std::string base;
  Options options(
      "export", "MODEL --output DIR [OPTIONS]",
      "Writes a Hugging Face directory that transformers loads: the weights, the tokenizer, the chat\n"
      "template and the generation settings. MODEL is a run directory, a checkpoint file or a\n"
      "Hugging Face directory. LoRA's adapters are merged into the weights, in fp32 by default.");
  options.add()("output,o", po::value(&output)->required()->value_name("DIR"), "the directory to create");
  options.add_precision(precision);
  options.add()("shard-size", po::value(&shard_gigabytes)->default_value(5)->value_name("GB"),
                "the most gigabytes of weights in one file");
  options.add()("overwrite", po::bool_switch(&overwrite), "replace a model that is in DIR");
  options.add()("adapter", po::bool_switch(&adapter),
                "write only LoRA's adapters, for peft; in fp32 by default");
  options.add()("base", po::value(&base)->value_name("NAME"),
                "the path or the hub's name that they give for their base, in place of model.from");
  const auto operands = options.parse(invocation);
  if (!operands) return;
  if (operands->size() != 1) options.refuse("give one model");
  if (output.empty()) options.refuse("--output is empty");
  if (!base.empty() && !adapter) options.refuse("--base needs --adapter");
  if (!(shard_gigabytes > 0 && shard_gigabytes <= 1e6))
    options.refuse(fmt::format("--shard-size {} is not above 0 and at most 1000000", shard_gigabytes));

  const Log& log = invocation.log;
  const Stopwatch stopwatch;
  const interchange::SavedModel model = interchange::open_model(invocation.ranks, operands->front());
  // Much of what adapters add is below the last place of a 16-bit weight.
  const Precision usual = model.adapters.deltas.empty() ? model.precision : Precision::fp32;
  const interchange::Export request{output, precision.value_or(usual),
                                    static_cast<Index>(shard_gigabytes * kGigabyte), overwrite};
  const interchange::Exported exported =
      adapter ? interchange::export_adapters(invocation.ranks, model, request, base)
              : interchange::export_model(invocation.ranks, model, request);
  if (!model.tokenizer) log.warning("{} has no tokenizer, so {} has none", model.path.string(), output);
  log.line("Wrote {} to {} as {} {} model, with {} of {} weights in {}, in {}.", model.path.string(), output,
           adapter ? "adapters for a" : "a", exported.type, format_bytes(exported.bytes),
           name_of(request.precision), counted(exported.shards, "file"),
           format_duration(stopwatch.seconds()));
}

}  // namespace lockstep::app
