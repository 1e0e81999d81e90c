#include "interchange/origin.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "input/parameters.hpp"
#include "store/base.hpp"
#include "store/run_files.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedOrigin = "the run's checkpoints";

// In the order in which the run is going to try them.
std::vector<fs::path> checkpoints_of(const comm::Communicator& ranks, const RunSettings& run) {
  std::vector<fs::path> paths;
  for (const Index step : store::checkpoint_steps(ranks, run.dir))
    paths.push_back(store::checkpoint_path(run.dir, step));
  std::ranges::reverse(paths);
  std::error_code unreadable;
  if (ranks.max(fs::is_regular_file(run.resume_from, unreadable) ? 0 : 1, kAwaitedOrigin) == 0)
    paths.emplace_back(run.resume_from);
  return paths;
}

StoredTypes stored_types_of(const store::CheckpointHeader& header) {
  StoredTypes types;
  for (const auto& [path, type] : store::types_in(header.base)) types[path.substr(path.find('/') + 1)] = type;
  return types;
}

// Only fp32 holds all of a tensor whose parts differ, or into which an adapter is merged.
StoredTypes stored_types_of(const SavedModel& model, bool merges) {
  StoredTypes types;
  for (const auto& [name, matrices] : model.weights) {
    const Precision first = matrices.front().precision;
    const bool agree =
        std::ranges::count(matrices, first, &store::StoredMatrix::precision) == std::ssize(matrices);
    types[name] = agree && !(merges && model.adapters.deltas.contains(name)) ? first : Precision::fp32;
  }
  return types;
}

}  // namespace

Origin find_origin(const comm::Communicator& ranks, const Job& job) {
  for (const fs::path& path : checkpoints_of(ranks, job.run)) {
    try {
      const store::CheckpointReader reader(ranks, path);
      const store::CheckpointHeader& header = reader.header();
      input::ModelShape shape = input::Parameters(header.input, path.string(), {}).shape();
      shape.stored_types = stored_types_of(header);
      return {std::move(shape),
              header.tokenizer.empty() ? nullptr : text::tokenizer_from_json(header.tokenizer),
              header.generation};
    } catch (const store::Damage&) {
      continue;  // the run reports it, and sets it aside
    }
  }
  SavedModel source = open_model(ranks, job.model_from);
  source.shape.stored_types = stored_types_of(source, /*merges=*/job.model.lora.rank == 0);
  return {source.shape, source.tokenizer, source.generation.json, std::move(source)};
}

void continue_adapters(Origin& origin, const Job& job) {
  if (!origin.source || origin.source->adapters.deltas.empty() || job.model.lora.rank == 0) return;
  join_adapters(std::exchange(origin.source->adapters, {}), job.model, origin.source->weights);
}

void pass_on(const Origin& origin, const train::DataSource& data, train::Request& request, const Log& log) {
  const Job& job = request.job;
  request.tokenizer = data.tokenizer_json();
  request.generation = origin.generation;
  if (job.model_from.empty()) return;
  if (origin.source) {
    request.first_weights = {[&weights = origin.source->weights](const model::Parameter& parameter) {
                               return weights.contains(parameter.name);
                             },
                             std::bind_front(&SavedModel::read_held, &*origin.source)};
  }

  std::unique_ptr<text::Tokenizer> of_data;
  if (!request.tokenizer.empty()) of_data = text::tokenizer_from_json(request.tokenizer);
  if (const auto misfit = find_misfit(of_data.get(), origin.tokenizer.get(), job.model_from))
    throw SettingError(job.data.training_key(), *misfit);
  if (of_data && of_data->vocabulary() > job.model.vocabulary) {
    log.warning(
        "the data's tokenizer has {} ids and {} has {}; the run will end if it meets one beyond those",
        of_data->vocabulary(), job.model_from, job.model.vocabulary);
  }
  // The two give the same ids. The chat template that counts is the one that the model is trained with.
  if (origin.tokenizer && !(of_data && of_data->has_chat_template()))
    request.tokenizer = origin.tokenizer->json();
}

std::optional<std::string> find_misfit(const text::Tokenizer* data, const text::Tokenizer* model,
                                       const std::string& model_name) {
  if (data == nullptr || model == nullptr) return std::nullopt;
  const std::optional<std::string> mismatch = text::find_mismatch(*data, *model);
  if (!mismatch) return std::nullopt;
  return fmt::format(
      "was not made with the tokenizer of {}: {}; prepare it again with that model's --tokenizer", model_name,
      *mismatch);
}

}  // namespace lockstep::interchange
