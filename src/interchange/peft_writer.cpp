#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "interchange/destination.hpp"
#include "interchange/directory.hpp"
#include "interchange/found_tensors.hpp"
#include "interchange/peft.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Adapters that went on from others have those ones' base. One that is gone keeps its name.
std::string base_for_peft(const SavedModel& model) {
  std::string base = model.adapters.base;
  std::error_code unreadable;
  for (std::set<std::string> seen; seen.insert(base).second && fs::exists(base, unreadable);) {
    if (fs::exists(fs::path(base) / kConfigFile) && !fs::exists(fs::path(base) / kAdapterFile))
      return fs::absolute(base).lexically_normal();
    const SavedModel source =
        is_json_file(base) ? SavedModel{} : open_model(comm::Communicator::self(), base);
    base = source.adapters.deltas.empty() ? "" : source.adapters.base;
  }
  if (!base.empty()) return base;
  throw InputError(
      fmt::format("the adapters of {} are for no Hugging Face directory; export the model that they started "
                  "from, and give that as --base",
                  model.path.string()));
}

// The factors as a model of their own, whose parameters have peft's names.
struct Factors {
  SavedModel stored;
  std::vector<Counterpart> tensors;
  std::vector<std::string> adapted;  // modules
  std::set<std::string> last_names, last_names_of_others;

  void add(const std::string& name, const std::vector<store::StoredMatrix>& stack) {
    Index rows = 0;
    for (const store::StoredMatrix& part : stack) rows += part.rows;
    stored.weights[name] = stack;
    tensors.push_back({std::string(kPeftPrefix) + name, {{name, {0, rows}}}, stack.front().cols});
  }

  // By their last names, if those single them out.
  json targets() const {
    const bool is_exact = std::ranges::none_of(
        last_names, [&](const std::string& name) { return last_names_of_others.contains(name); });
    return is_exact ? json(last_names) : json(adapted);
  }
};

bool is_expert(const std::string& parameter) { return parameter.find(".experts.") != std::string::npos; }

// transformers joins these two as it loads them, and peft then needs both.
void check_experts(const SavedModel& model) {
  const auto adapted = [&](std::string_view ending) {
    return std::ranges::count_if(model.adapters.deltas, [&](const auto& entry) {
      return is_expert(entry.first) && entry.first.ends_with(ending);
    });
  };
  if (!model.settings().gated() || adapted(".gate.weight") == adapted(".up.weight")) return;
  throw InputError(
      fmt::format("{} has adapters for only one of the experts' gate and up, which peft cannot load; export "
                  "it merged, without --adapter",
                  model.path.string()));
}

Factors factors_of(const SavedModel& model, const model::Architecture& architecture) {
  Factors factors{.stored = {.path = model.path}};
  for (const Counterpart& matrix : counterparts(model.settings(), architecture)) {
    const StoredAdapters::Delta* const first =
        model.adapters.find(matrix.pieces.front().parameter, matrix.pieces.front().rows);
    std::vector<store::StoredMatrix> b;
    for (const auto& [parameter, rows] : matrix.pieces) {
      const StoredAdapters::Delta* const delta = model.adapters.find(parameter, rows);
      if (delta == nullptr && first == nullptr) continue;
      if (delta == nullptr || first == nullptr || delta->a.offset != first->a.offset ||
          delta->rows.end < rows.end) {
        throw InputError(
            fmt::format("{} has several adapters for what transformers' {} holds as {}; export it merged, "
                        "without --adapter{}",
                        model.path.string(), architecture.type, matrix.module(),
                        is_expert(parameter) ? ", or tune with lora.targets = qkv,out" : ""));
      }
      b.push_back(delta->b.slice_rows({rows.begin - delta->rows.begin, rows.end - delta->rows.begin}));
    }
    (first == nullptr ? factors.last_names_of_others : factors.last_names).insert(matrix.last_name());
    if (first == nullptr) continue;
    factors.adapted.push_back(matrix.module());
    factors.add(matrix.module() + kPeftA, {first->a});
    factors.add(matrix.module() + kPeftB, b);
  }
  return factors;
}

}  // namespace

Exported export_adapters(const comm::Communicator& ranks, const SavedModel& model, const Export& request,
                         const std::string& base) {
  if (model.adapters.deltas.empty())
    throw InputError(
        fmt::format("{} has no adapters; leave --adapter out, or train with lora.rank", model.path.string()));
  Exported exported{.shards = 1};
  ranks.on_root("the adapters to be written", [&] {
    const model::Architecture& architecture =
        write_config(model.shape, request.precision).family->architecture;
    const Factors factors = factors_of(model, architecture);
    check_experts(model);
    const model::LoraSettings& lora = model.adapters.settings;
    const json config = {{"peft_type", "LORA"},
                         {"task_type", "CAUSAL_LM"},
                         {"base_model_name_or_path", base.empty() ? base_for_peft(model) : base},
                         {"r", lora.rank},
                         {"lora_alpha", lora.alpha},
                         {"lora_dropout", lora.dropout},
                         {"target_modules", factors.targets()},
                         {"bias", "none"},
                         {"fan_in_fan_out", architecture.transposes_blocks},
                         {"inference_mode", true}};
    Destination destination(request.path, request.overwrite);
    exported.type = architecture.type;
    exported.bytes = write_tensors(factors.stored, factors.tensors, request.precision,
                                   destination.draft() / kAdapterWeightsFile);
    replace_file(destination.draft() / kAdapterFile, config.dump(2) + '\n');
    write_tokenizer(model, destination.draft());
    destination.publish();
  });
  return exported;
}

}  // namespace lockstep::interchange
