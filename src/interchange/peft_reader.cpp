#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <cstdlib>
#include <set>

#include "core/error.hpp"
#include "interchange/directory.hpp"
#include "interchange/found_tensors.hpp"
#include "interchange/peft.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kBaseMember = "base_model_name_or_path";
constexpr std::string_view kMergeInPeft =
    "merge the adapter with peft's merge_and_unload(), and save that with save_pretrained()";

// Any other member that is set belongs to a variant of LoRA. The tensors tell which modules have an adapter.
void expect_plain_lora(const JsonObject& config) {
  const std::set<std::string> understood = {kBaseMember,           "revision",          "r",
                                            "lora_alpha",          "lora_dropout",      "use_rslora",
                                            "fan_in_fan_out",      "target_modules",    "exclude_modules",
                                            "layers_to_transform", "layers_pattern",    "inference_mode",
                                            "peft_version",        "auto_mapping",      "eva_config",
                                            "megatron_core",       "qalora_group_size", "runtime_config"};
  // The other ways to start also change the base's weights.
  const std::map<std::string, json> allowed = {
      {"peft_type", json::array({"LORA"})},
      {"task_type", json::array({"CAUSAL_LM"})},
      {"bias", json::array({"none"})},
      {"init_lora_weights", json::array({true, "gaussian", "eva", "orthogonal"})}};
  for (const auto& [name, value] : config.members().items()) {
    if (understood.contains(name) || value.empty() || value == false) continue;
    if (!allowed.contains(name) || std::count(allowed.at(name).begin(), allowed.at(name).end(), value) == 0)
      config.refuse(name, fmt::format("is not supported; {}", kMergeInPeft));
  }
}

// Where huggingface_hub keeps what it has downloaded.
fs::path in_hub_cache(const std::string& name, const std::string& revision) {
  fs::path cache;
  for (const auto& [variable, below] : {std::pair{"HOME", ".cache/huggingface/hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HF_HOME", "hub"},
                                        {"HF_HUB_CACHE", ""}}) {
    if (const char* const value = std::getenv(variable); value != nullptr) cache = fs::path(value) / below;
  }
  const fs::path model = cache / ("models--" + boost::replace_all_copy(name, "/", "--"));
  std::error_code unreadable;
  const fs::path reference = model / "refs" / revision;
  return model / "snapshots" /
         (fs::is_regular_file(reference, unreadable) ? boost::trim_copy(read_file(reference, 256))
                                                     : revision);
}

fs::path find_base(const fs::path& directory, const JsonObject& config) {
  const std::string name = config.word(kBaseMember, "");
  for (const fs::path& place :
       {directory, fs::path(name), directory / name, in_hub_cache(name, config.word("revision", "main"))}) {
    std::error_code unreadable;
    if (!place.empty() && fs::exists(place / kConfigFile, unreadable)) return place;
  }
  config.refuse(kBaseMember,
                "is no model's directory, here or in the hub's cache; fetch it with `hf download`, or write "
                "its path there");
}

model::LoraSettings lora_of(const JsonObject& config) {
  constexpr double kPeftDefault = 8;
  const double rank = config.number("r", kPeftDefault);
  if (rank < 1 || rank > 1 << 16 || rank != std::floor(rank))
    config.refuse("r", "must be a whole number from 1 to 65536");
  const double alpha = config.number("lora_alpha", kPeftDefault);
  if (std::abs(alpha) > 1e9) config.refuse("lora_alpha", "must be from -1e9 to 1e9");
  model::LoraSettings lora{std::llround(rank),
                           alpha * (config.flag("use_rslora", false) ? std::sqrt(rank) : 1)};
  for (const json& target :
       config.at("target_modules").is_array() ? config.at("target_modules") : json::array()) {
    if (target.is_string()) lora.targets.push_back(target);
  }
  return lora;
}

}  // namespace

SavedModel open_peft(const fs::path& directory, const comm::Communicator& ranks) {
  const JsonObject config = JsonObject::read(directory / kAdapterFile);
  expect_plain_lora(config);
  if (!fs::exists(directory / kAdapterWeightsFile)) {
    throw InputError(fmt::format(
        "{} has no {}; download or copy it, or save the adapter again with peft's save_pretrained",
        directory.string(), kAdapterWeightsFile));
  }
  const fs::path base = find_base(directory, config);
  SavedModel model = open_directory(base, ranks);
  model.path = directory;
  model.shape.source = directory;
  if (auto own = find_tokenizer(directory)) model.tokenizer = std::move(own);
  StoredAdapters& adapters =
      model.adapters = {.settings = lora_of(config), .base = config.word(kBaseMember, base)};
  std::vector<std::string>& targets = adapters.settings.targets;
  const bool lists_targets = !targets.empty();

  const model::Architecture& architecture = model.settings().family->architecture;
  Tensors tensors;
  add_tensors(directory / kAdapterWeightsFile, architecture, tensors);
  const Index rank = adapters.settings.rank;
  for (const Counterpart& matrix : counterparts(model.settings(), architecture)) {
    const std::string module = without_prefix(matrix.module(), architecture);
    if (matrix.is_vector || !tensors.contains(module + kPeftA) || !tensors.contains(module + kPeftB))
      continue;
    const Found found = tensors.extract(module + kPeftA).mapped();
    if (!lists_targets && std::ranges::count(targets, matrix.last_name()) == 0)
      targets.push_back(matrix.last_name());
    if (std::ranges::none_of(targets, [&](const std::string& target) {
          return found.entry.name.ends_with('.' + target + kPeftA);
        }))
      config.refuse("target_modules",
                    fmt::format("leaves out {}; use the files of one adapter", found.place()));
    const store::StoredMatrix a =
        matrix_of(found, {.pieces = {{"", {0, rank}}}, .cols = matrix.cols}, kAdapterFile);
    const store::StoredMatrix b = matrix_of(tensors.extract(module + kPeftB).mapped(),
                                            {.pieces = matrix.pieces, .cols = rank}, kAdapterFile);
    matrix.for_each_piece([&](const Counterpart::Piece& piece, Range theirs) {
      adapters.deltas[piece.parameter].push_back({piece.rows, a, b.slice_rows(theirs)});
    });
  }
  if (!tensors.empty()) {
    throw InputError(fmt::format("{} is not one of a pair of LoRA's factors for a matrix of {}; {}",
                                 tensors.begin()->second.place(), base.string(), kMergeInPeft));
  }
  if (adapters.deltas.empty())
    throw InputError(fmt::format("{} holds no tensor; save the adapter again",
                                 (directory / kAdapterWeightsFile).string()));
  return model;
}

}  // namespace lockstep::interchange
