#include "interchange/directory.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "interchange/advice.hpp"
#include "interchange/config.hpp"
#include "interchange/found_tensors.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;

// The name is judged, and not where a link leads: the files of the hub's cache are links to another folder.
fs::path shard_path(const fs::path& directory, const JsonObject& index, const std::string& tensor) {
  const std::string name = index.word(tensor, "");
  const fs::path relative = name;
  if (name.empty() || name.find('\0') != std::string::npos) index.refuse(tensor, "must name a file");
  if (relative.is_absolute() || std::count(relative.begin(), relative.end(), "..") > 0)
    index.refuse(tensor, "leaves the model's directory; a shard must lie inside it");
  std::error_code unreadable;
  if (!fs::exists(directory / relative, unreadable))
    index.refuse(tensor, "names a shard that is missing; download or copy it");
  return directory / relative.lexically_normal();
}

Tensors find_tensors(const fs::path& directory, const model::Architecture& architecture) {
  Tensors tensors;
  if (fs::exists(directory / kWeightsFile)) {
    add_tensors(directory / kWeightsFile, architecture, tensors);
  } else if (fs::exists(directory / kShardIndexFile)) {
    const JsonObject index = JsonObject::read(directory / kShardIndexFile).object("weight_map");
    std::set<fs::path> shards;
    for (const auto& member : index.members().items())
      shards.insert(shard_path(directory, index, member.key()));
    for (const fs::path& shard : shards) add_tensors(shard, architecture, tensors);
  } else {
    const bool has_pickle =
        fs::exists(directory / "pytorch_model.bin") || fs::exists(directory / "pytorch_model.bin.index.json");
    throw InputError(fmt::format(
        "{} has neither {} nor {}; {}", directory.string(), kWeightsFile, kShardIndexFile,
        has_pickle
            ? "pytorch_model.bin is not supported, so save it again with transformers' save_pretrained"
            : fmt::format("download or copy the weights too, or train from random ones with model.from = {}",
                          (directory / kConfigFile).string())));
  }
  return tensors;
}

// Every row counts: tuning for a few new tokens changes only theirs.
bool are_equal(const store::StoredMatrix& first, const store::StoredMatrix& second, Range rows) {
  constexpr Index kBandRows = 256;
  const auto band_of = [&](const store::StoredMatrix& matrix, Index row) {
    const Index count = std::min(kBandRows, rows.end - row);
    std::vector<std::byte> values(count * matrix.cols * sizeof(float));
    store::read_block(matrix, row, 0, dense_tensor(values.data(), Precision::fp32, count, matrix.cols));
    return values;
  };
  for (Index row = rows.begin; row < rows.end; row += kBandRows) {
    if (band_of(first, row) != band_of(second, row)) return false;
  }
  return true;
}

// A tied table may be stored under either of its names, or under both.
void drop_tied_output(const Counterpart& table, const model::Architecture& architecture, Tensors& tensors,
                      const comm::Communicator& ranks) {
  const auto output = tensors.extract(architecture.output + ".weight");
  if (!output) return;
  const Found& stored =
      tensors.emplace(without_prefix(table.name, architecture), output.mapped()).first->second;
  if (stored.entry.name == output.mapped().entry.name) return;
  const Range rows = share_of(table.rows(), ranks.size(), ranks.rank());
  if (!are_equal(matrix_of(stored, table), matrix_of(output.mapped(), table), rows)) {
    throw InputError(
        fmt::format(R"({} differs from {}, and {} ties them; set "tie_word_embeddings" to false)",
                    output.mapped().place(), table.name, kConfigFile));
  }
}

StoredWeights find_weights(const fs::path& directory, const model::Settings& settings,
                           const comm::Communicator& ranks) {
  const model::Architecture& architecture = settings.family->architecture;
  Tensors tensors = find_tensors(directory, architecture);
  std::map<std::string, std::map<Index, store::StoredMatrix>> by_first_row;
  for (const Counterpart& expected : counterparts(settings, architecture)) {
    if (settings.tied && expected.pieces.front().parameter == kTokenTable)
      drop_tied_output(expected, architecture, tensors, ranks);
    const auto take = [&](const std::string& ending) {
      const auto found = tensors.extract(without_prefix(expected.name, architecture) + ending);
      if (found) return found.mapped();
      throw InputError(fmt::format("{} has no tensor {}{}, which its {} calls for; download or copy it again",
                                   directory.string(), expected.name, ending, kConfigFile));
    };
    const bool is_mxfp4 =
        expected.is_interleaved && tensors.contains(without_prefix(expected.name, architecture) + "_blocks");
    const store::StoredMatrix whole =
        is_mxfp4 ? matrix_of(take("_blocks"), take("_scales"), expected) : matrix_of(take(""), expected);
    expected.for_each_piece([&](const Counterpart::Piece& piece, Range theirs) {
      by_first_row[piece.parameter][piece.rows.begin] = piece_in(whole, expected, theirs);
    });
  }
  for (const auto& tensor : tensors) {
    if (std::ranges::any_of(architecture.buffers,
                            [&](const std::string& end) { return tensor.first.ends_with(end); }) ||
        std::ranges::any_of(architecture.wrapper.others,
                            [&](const std::string& part) { return tensor.first.starts_with(part); }))
      continue;
    throw InputError(
        fmt::format("{} is not part of the {} model that {} describes; use the files of one model",
                    tensor.second.place(), architecture.type, kConfigFile));
  }
  StoredWeights weights;
  for (const auto& [parameter, parts] : by_first_row) {
    for (const auto& part : parts) weights[parameter].push_back(part.second);
  }
  return weights;
}

// If they are mixed, as where norms stay in fp32, the one that most elements have.
Precision usual_precision(const StoredWeights& weights) {
  std::map<Precision, Index> elements;
  for (const auto& [name, matrices] : weights) {
    for (const store::StoredMatrix& matrix : matrices)
      elements[matrix.precision] += matrix.rows * matrix.cols;
  }
  return std::ranges::max_element(elements, {}, [](const auto& each) { return each.second; })->first;
}

// Older models have their settings in config.json. Beside a file of settings, only its special ids count.
Generation find_generation(const fs::path& directory, const JsonObject& config) {
  const bool has_file = fs::exists(directory / kGenerationFile);
  nlohmann::json settings = nlohmann::json::object();
  if (has_file) settings = JsonObject::read(directory / kGenerationFile).members();
  for (const auto& item : config.members().items()) {
    const std::string& key = item.key();
    const bool counts = has_file ? std::ranges::count(kSpecialIds, key) > 0 : is_generation_key(key);
    if (counts && config.has(key)) settings.emplace(key, item.value());
  }
  return read_generation(settings.dump(), (directory / (has_file ? kGenerationFile : kConfigFile)).string());
}

}  // namespace

std::unique_ptr<text::Tokenizer> find_tokenizer(const fs::path& directory) try {
  return text::holds_tokenizer(directory) ? text::open_tokenizer(fs::absolute(directory)) : nullptr;
} catch (const InputError& error) {
  throw InputError(fmt::format(
      "{}. Without the tokenizer's files, the model can still be trained and evaluated", error.what()));
}

SavedModel open_directory(const fs::path& directory, const comm::Communicator& ranks) {
  const JsonObject config = JsonObject::read(directory / kConfigFile);
  SavedModel model{.path = directory,
                   .shape = read_config(config, directory.string()),
                   .generation = find_generation(directory, config)};
  model.weights = find_weights(directory, model.settings(), ranks);
  model.precision = usual_precision(model.weights);
  model.tokenizer = find_tokenizer(directory);
  return model;
}

SavedModel open_config(const fs::path& file) {
  const JsonObject config = JsonObject::read(file);
  const fs::path directory = file.has_parent_path() ? file.parent_path() : ".";
  SavedModel model{
      .path = file, .shape = read_config(config, file.string()), .tokenizer = find_tokenizer(directory)};
  for (const JsonObject& object : {config, config.object("text_config")}) {
    if (object.has("initializer_range"))
      model.shape.others["model.init_std"] = fmt::to_string(object.number("initializer_range"));
  }
  // Its special ids mean nothing to another tokenizer.
  if (model.tokenizer) model.generation = find_generation(directory, config);
  return model;
}

}  // namespace lockstep::interchange
