#include "interchange/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "interchange/tensor_names.hpp"
#include "store/checkpoint_format.hpp"

namespace lockstep::interchange {

std::string describe(const SavedModel& model, bool list_tensors) {
  const model::Settings& settings = model.settings();
  const model::ParameterList parameters = model::make_model(settings).parameters;
  std::set<const File*> files;
  Index bytes = 0;
  for (const auto& [name, matrices] : model.weights) {
    for (const store::StoredMatrix& matrix : matrices) {
      files.insert(matrix.file.get());
      bytes += matrix.bytes();
    }
  }
  std::vector<std::string> lines = {
      "Model " + model.path.string(),
      fmt::format(
          "  type        {}: {}, hidden {}, {} of {} ({} for keys and values), feed-forward {}",
          settings.family->architecture.type, counted(settings.layers, "layer"), settings.hidden,
          counted(settings.heads, "head"), settings.head_size, settings.kv_heads,
          settings.sparse_layers() == settings.layers ? settings.experts.hidden : settings.ffn_hidden),
      fmt::format("  tokens      a vocabulary of {}, {}; a context of {}", settings.vocabulary,
                  settings.tied ? "tied" : "untied", settings.max_positions),
      fmt::format("  weights     {} values, {} of {} in {}", format_count(parameters.elements()),
                  format_bytes(bytes), name_of(model.precision), counted(std::ssize(files), "file")),
      fmt::format("  tokenizer   {}", model.tokenizer ? model.tokenizer->describe() : "none"),
      fmt::format("  generation  {}; stop ids [{}]", model.generation.samples ? "sampled" : "greedy",
                  fmt::join(model.generation.stop_ids, ", "))};
  if (const model::ExpertSettings& experts = settings.experts; experts.count > 0) {
    lines.push_back(fmt::format("  experts     {} of width {} in {}, {} for each token", experts.count,
                                experts.hidden, counted(settings.sparse_layers(), "layer"),
                                experts.per_token));
  }
  if (const model::LoraSettings& lora = model.adapters.settings; lora.rank > 0) {
    lines.push_back(fmt::format("  adapters    of rank {} and alpha {}, on {} of {}", lora.rank, lora.alpha,
                                fmt::join(lora.targets, ", "), model.adapters.base));
  }
  if (list_tensors) {
    for (const Counterpart& tensor : counterparts(settings, settings.family->architecture))
      lines.push_back(fmt::format("  {} [{}] in {}", tensor.name, fmt::join(tensor.shape(), ", "),
                                  tensor.pieces.front().parameter));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

void verify(const comm::Communicator& ranks, const SavedModel& model) {
  const model::ParameterList parameters = model::make_model(model.settings()).parameters;
  std::vector<float> buffer(store::kBufferElements);
  ranks.agree("the weights to be read", [&] {
    for (model::ParameterId id = 0; id < parameters.count(); ++id) {
      const std::string& name = parameters[id].name;
      const Range share = share_of(parameters[id].size(), ranks.size(), ranks.rank());
      for (Index first = share.begin; first < share.end; first += std::ssize(buffer)) {
        const std::span values = std::span(buffer).first(std::min(std::ssize(buffer), share.end - first));
        model.read(name, {first, first + std::ssize(values)}, Precision::fp32,
                   std::as_writable_bytes(values).data());
        const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
        if (bad == values.end()) continue;
        throw InputError(fmt::format("{} is damaged: element {} of {} is {}; download or copy it again",
                                     model.path.string(), first + (bad - values.begin()), name, *bad));
      }
    }
  });
}

}  // namespace lockstep::interchange
