#include "interchange/saved_model.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <ranges>

#include "core/error.hpp"
#include "input/parameters.hpp"
#include "interchange/directory.hpp"
#include "interchange/peft.hpp"
#include "interchange/tensor_names.hpp"
#include "store/base.hpp"
#include "store/run_files.hpp"
#include "train/health.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedModel = "the model to be opened";

void add_weights(const store::CheckpointReader& file, StoredWeights& weights) {
  for (const store::StoredTensor& tensor : file.tensors()) {
    if (tensor.path.starts_with("weights/"))
      weights[tensor.path.substr(tensor.path.find('/') + 1)] = {file.matrix_of(tensor)};
  }
}

// Throws Damage.
SavedModel open_checkpoint(const comm::Communicator& ranks, const fs::path& path) {
  const store::CheckpointReader reader(ranks, path);
  const store::CheckpointHeader& header = reader.header();
  SavedModel model{.path = path};
  const auto in_base = store::types_in(header.base);
  store::ShardedState shares;
  ranks.agree(kAwaitedModel, [&] {
    const input::Parameters input(header.input, path.string(), {});
    model.shape = input.shape();
    model.adapters.base = input.job().model_from;
    model.data = input.job().data;
    model.precision = input.job().train.precision;
    if (!header.generation.empty()) model.generation = read_generation(header.generation, path.string());
    if (!header.tokenizer.empty()) {
      model.tokenizer = text::tokenizer_from_json(header.tokenizer);
      for (const std::int32_t id : model.tokenizer->stop_tokens())
        model.generation = with_stop_id(model.generation, id);
    }
    const model::ParameterList parameters = model::make_model(model.settings()).parameters;
    for (model::ParameterId id = 0; id < parameters.count(); ++id) {
      shares.push_back({.path = "weights/" + parameters[id].name,
                        .shape = parameters[id].shape,
                        .owned = share_of(parameters[id].size(), ranks.size(), ranks.rank()),
                        .write = [](Index /*first*/, std::span<const float> /*from*/) {}});
    }
  });
  const auto frozen =
      std::ranges::stable_partition(shares, [&](const auto& each) { return !in_base.contains(each.path); });
  reader.load({shares.begin(), frozen.begin()});
  add_weights(reader, model.weights);
  if (!frozen.empty()) {
    const store::Base base(ranks, path, header.base);
    base.load({frozen.begin(), frozen.end()});
    add_weights(base.reader(), model.weights);
  }
  model.shape.settings.frozen_weights.reset();
  if (model.settings().lora.rank > 0) {
    model.adapters = separate_adapters(model.settings(), model.adapters.base, model.weights);
    model.shape.settings.lora = {};
    model.shape.settings.freeze.clear();
  }
  return model;
}

// Older weights would pass for the run's result, so the user must ask for them.
void refuse_diverged(const fs::path& run, const store::CheckpointHeader& newest) {
  const store::History& history = newest.history;
  const Precision precision = input::Parameters(newest.input, run.string(), {}).job().train.precision;
  const train::Health health = train::health_of(history.loss, precision);
  const bool is_in_spike = health != train::Health::sound && history.directory.rollbacks_in_a_row > 0;
  if (health != train::Health::diverged && !is_in_spike) return;
  const Index healthy = history.directory.retention.healthy;
  throw InputError(fmt::format(
      "the run in {} has diverged by step {}: {}; in its place give {}", run.string(), newest.step,
      train::describe_trouble(history.loss),
      healthy > 0 ? "the last healthy checkpoint, " + store::checkpoint_path(run, healthy).string()
                  : "a file of its checkpoints"));
}

SavedModel open_run(const comm::Communicator& ranks, const fs::path& run) {
  const std::vector<Index> steps = store::checkpoint_steps(ranks, run);
  if (steps.empty()) {
    throw InputError(fmt::format(
        "the run in {} has no checkpoint yet; wait for one, or stop the run, which saves", run.string()));
  }
  const fs::path newest = store::checkpoint_path(run, steps.back());
  try {
    refuse_diverged(run, store::CheckpointReader(ranks, newest).header());
    return open_checkpoint(ranks, newest);
  } catch (const store::Damage& damage) {
    const std::string remedy =
        steps.size() == 1 ? "copy a whole checkpoint into the run"
                          : fmt::format("to use the one before it, give {} in place of {}",
                                        store::checkpoint_path(run, steps.end()[-2]).string(), run.string());
    throw InputError(fmt::format("{} is damaged: {}; {}", newest.string(), damage.what(), remedy));
  }
}

enum class Kind { run, checkpoint, directory };

Kind kind_of(const fs::path& path) {
  const auto refuse = [&](std::string_view problem) {
    return InputError(
        fmt::format("{} {}; give a run directory, a checkpoint file or a Hugging Face directory",
                    path.string(), problem));
  };
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) {
    const bool is_best = path.filename() == store::kBestLink && store::is_run(path.parent_path());
    throw refuse(is_best ? "does not exist, as the run has kept no checkpoint for its validation loss"
                         : "does not exist");
  }
  if (error) throw refuse("cannot be read: " + error.message());
  if (path.extension() == ".safetensors" || is_json_file(path)) throw refuse("is one file of a model");
  if (fs::is_regular_file(status)) return Kind::checkpoint;
  if (store::is_run(path)) return Kind::run;
  if (fs::exists(path / kConfigFile) || fs::exists(path / kAdapterFile)) return Kind::directory;
  throw refuse(fmt::format("has neither {} nor {}/", kConfigFile, store::kCheckpointsFolder));
}

void read_stored(const std::vector<store::StoredMatrix>& stack, Index first_row, Index first_col, Tensor to,
                 bool transposed) {
  const Range wanted{first_row, first_row + (transposed ? to.cols : to.rows)};
  Index top = 0;
  for (const store::StoredMatrix& matrix : stack) {
    const Range rows{std::max(wanted.begin, top), std::min(wanted.end, top + matrix.rows)};
    const Range part{rows.begin - first_row, rows.end - first_row};
    if (!rows.empty() && transposed) {
      store::read_block(matrix.transposed(), first_col, rows.begin - top, to.slice_cols(part));
    } else if (!rows.empty()) {
      store::read_block(matrix, rows.begin - top, first_col, to.slice_rows(part));
    }
    top += matrix.rows;
  }
}

void read_merged(const SavedModel& model, const std::string& name, Index first_row, Index first_col,
                 Tensor floats) {
  read_stored(model.weights.at(name), first_row, first_col, floats, /*transposed=*/false);
  if (model.adapters.deltas.contains(name))
    model.adapters.add_to(name, first_row, first_col, floats.as<float>());
}

}  // namespace

SavedModel open_model(const comm::Communicator& ranks, const fs::path& path) {
  Kind kind{};
  SavedModel model;
  fs::path checkpoint;
  ranks.agree(kAwaitedModel, [&] {
    kind = kind_of(path);
    if (kind == Kind::directory)
      model = fs::exists(path / kAdapterFile) ? open_peft(path, ranks) : open_directory(path, ranks);
    if (kind == Kind::checkpoint) checkpoint = store::checkpoint_meant_by(path);
  });
  if (kind == Kind::directory) return model;
  if (kind == Kind::run) return open_run(ranks, path);
  try {
    return open_checkpoint(ranks, checkpoint);
  } catch (const store::Damage& damage) {
    throw InputError(
        fmt::format("{} is damaged: {}; use another checkpoint", checkpoint.string(), damage.what()));
  }
}

void SavedModel::hold_weights_in(std::optional<Precision> type) {
  if (!type) return;
  if (settings().family->data == model::DataKind::images)
    throw InputError(
        fmt::format("--weights is only for language models, and {} classifies images", path.string()));
  const auto is_quantised = [&](const model::Parameter& each) {
    return model::quantised_as(each, type).has_value();
  };
  if (std::ranges::none_of(model::make_model(settings()).parameters, is_quantised)) {
    throw InputError(
        fmt::format("--weights {} needs matrices whose rows are a multiple of {} long, and {} has "
                    "none; leave it out",
                    name_of(*type), kQuantisedBlock, path.string()));
  }
  shape.settings.frozen_weights = type;
}

void SavedModel::read(const std::string& name, Range elements, Precision wanted, std::byte* to) const {
  read_held({.name = name}, elements, wanted, to);
}

void SavedModel::read_held(const model::Parameter& parameter, Range elements, Precision wanted,
                           std::byte* to) const {
  store::for_each_block(
      parameter.held, weights.at(parameter.name).front().cols, elements, wanted, to,
      [&](Index row, Index col, Tensor block) { read_block(parameter.name, row, col, block); });
}

void SavedModel::read_block(const std::string& name, Index first_row, Index first_col, Tensor to,
                            bool transposed) const try {
  if (!adapters.deltas.contains(name) && averaged_with.empty())
    return read_stored(weights.at(name), first_row, first_col, to, transposed);
  // Merged in fp32, averaged in fp64, and rounded at the end.
  const Index rows = transposed ? to.cols : to.rows;
  const Index cols = transposed ? to.rows : to.cols;
  constexpr Index kBandRows = 256;
  std::vector<float> buffer(std::min(rows, kBandRows) * cols);
  std::vector<double> sums;
  for (Index number = 0; number < ceil_div(rows, kBandRows); ++number) {
    const Range band = piece_of(rows, kBandRows, number);
    const Tensor merged =
        dense_tensor(reinterpret_cast<std::byte*>(buffer.data()), Precision::fp32, band.size(), cols);
    read_merged(*this, name, first_row + band.begin, first_col, merged);
    sums.assign(buffer.begin(), buffer.end());
    for (const SavedModel& other : averaged_with) {
      read_merged(other, name, first_row + band.begin, first_col, merged);
      std::ranges::transform(sums, buffer, sums.begin(), std::plus());
    }
    const auto count = static_cast<double>(1 + averaged_with.size());
    std::ranges::transform(sums, buffer.begin(), [&](double sum) { return static_cast<float>(sum / count); });
    store::convert(merged, transposed ? to.slice_cols(band) : to.slice_rows(band), transposed);
  }
} catch (const std::overflow_error& value) {
  throw InputError(fmt::format("{}: {} holds {}, which is beyond the range of {}; use a wider precision",
                               path.string(), name, value.what(), name_of(to.precision)));
}

}  // namespace lockstep::interchange
