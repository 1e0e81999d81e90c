#include "interchange/origin.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "interchange/added_rows.hpp"
#include "interchange/directory.hpp"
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

// Of the tensors with a row for each id.
std::optional<std::string> find_frozen_table(const Job& job) {
  if (!job.starts_from_weights()) return std::nullopt;
  for (const model::Parameter& parameter : model::make_model(job.model).parameters) {
    if (has_row_for_each_id(parameter) && !parameter.trained) return parameter.name;
  }
  return std::nullopt;
}

// `adds_ids`: the data's tokenizer has tokens that the model's lacks. Otherwise the data may never use the
// ids that have no row, as with Gemma 3's token for images, so the run can do without those rows.
void fit_vocabulary(const Origin& origin, Index ids, bool adds_ids, input::Parameters& parameters,
                    const Log& log) {
  const Job& job = parameters.job();
  const Index rows = origin.shape.settings.vocabulary;
  if (!adds_ids && ids <= job.model.vocabulary && job.model.vocabulary <= rows) return;
  const std::optional<std::string> frozen = find_frozen_table(job);
  if (frozen && (adds_ids || job.model.vocabulary > rows)) {
    throw SettingError(
        adds_ids ? job.data.training_key() : "model.vocabulary",
        fmt::format("adds ids to those of {}, whose rows could not be learned, since {} is frozen; train "
                    "it, with neither model.freeze on it nor LoRA",
                    job.model_from, *frozen));
  }
  const bool needs_all = adds_ids || !job.starts_from_weights();
  if (origin.source && (needs_all || (!frozen && parameters.inherits_vocabulary())))
    parameters.settle_vocabulary(ids);
  if (ids <= job.model.vocabulary) return;
  if (adds_ids) {
    throw SettingError(job.data.training_key(),
                       fmt::format("has a tokenizer of {} ids, and the run's vocabulary is {}; to add rows, "
                                   "start a new run with this one as model.from",
                                   ids, job.model.vocabulary));
  }
  log.warning("the data's tokenizer has {} ids and {} has {}; the run will end if it meets one beyond those",
              ids, job.model_from, job.model.vocabulary);
}

// With each way in which the run departs from its source unasked.
std::string describe_start(const input::ModelShape& source, const Job& job) {
  std::string text = job.model_from;
  if (!job.starts_from_weights()) text += ": only its shape, with random weights";
  if (const Index added = job.model.vocabulary - source.settings.vocabulary; added > 0)
    text += fmt::format(", with {} added to its vocabulary", counted(added, "row"));
  for (const auto& [key, rate] : source.dropout) {
    if ((key == "model.dropout" ? job.model.dropout : job.model.attention_dropout) == 0)
      text += fmt::format(", without its {} = {}", key, rate);
  }
  return text;
}

}  // namespace

std::optional<store::Resumed> newest_checkpoint(const comm::Communicator& ranks, const RunSettings& run) {
  for (const fs::path& path : checkpoints_of(ranks, run)) {
    try {
      return store::Resumed{path, store::CheckpointReader(ranks, path).header(), path != run.resume_from};
    } catch (const store::Damage&) {
      continue;  // the run reports it, and sets it aside
    }
  }
  return std::nullopt;
}

Origin find_origin(const comm::Communicator& ranks, const Job& job) {
  if (const std::optional<store::Resumed> newest = newest_checkpoint(ranks, job.run)) {
    const store::CheckpointHeader& header = newest->header;
    input::ModelShape shape = input::Parameters(header.input, newest->path.string(), {}).shape();
    shape.stored_types = stored_types_of(header);
    return {std::move(shape),
            header.tokenizer.empty() ? nullptr : text::tokenizer_from_json(header.tokenizer),
            header.generation};
  }
  SavedModel source;
  if (job.starts_from_weights()) {
    source = open_model(ranks, job.model_from);
    source.shape.stored_types = stored_types_of(source, /*merges=*/job.model.lora.rank == 0);
  } else {
    ranks.agree("the others to read the model's shape", [&] { source = open_config(job.model_from); });
  }
  return {source.shape, source.tokenizer, source.generation.json, std::move(source)};
}

void continue_adapters(Origin& origin, const Job& job) {
  if (!origin.source || origin.source->adapters.deltas.empty() || job.model.lora.rank == 0) return;
  join_adapters(std::exchange(origin.source->adapters, {}), job.model, origin.source->weights);
}

void fit_to_data(Origin& origin, const data::Corpus& corpus, input::Parameters& parameters, const Log& log) {
  const Job& job = parameters.job();
  if (job.model_from.empty()) return parameters.settle_vocabulary(corpus.vocabulary());
  std::unique_ptr<text::Tokenizer> of_data;
  if (!corpus.tokenizer_json().empty()) of_data = text::tokenizer_from_json(corpus.tokenizer_json());
  const std::optional<std::string> misfit =
      find_misfit(of_data.get(), origin.tokenizer.get(), job.model_from);
  if (misfit && text::find_mismatch(*origin.tokenizer, *of_data))
    throw SettingError(job.data.training_key(), *misfit);
  const bool adds_ids = misfit.has_value();
  fit_vocabulary(origin, of_data ? of_data->vocabulary() : 0, adds_ids, parameters, log);

  // The chat template that counts is the one that the model is trained with.
  if (of_data && of_data->has_chat_template()) {
    origin.tokenizer = std::move(of_data);
  } else if (adds_ids) {
    const std::string& source = origin.tokenizer->chat_template();
    origin.tokenizer = source.empty() ? std::move(of_data) : of_data->with_chat_template(source);
  }
}

void pass_on(const Origin& origin, const train::DataSource& data, train::Request& request) {
  const Job& job = request.job;
  request.tokenizer = origin.tokenizer ? origin.tokenizer->json() : data.tokenizer_json();
  request.generation = origin.generation;
  if (!origin.source) return;
  request.origin = describe_start(origin.shape, job);
  if (!job.starts_from_weights()) return;
  request.first_weights = {[&weights = origin.source->weights](const model::Parameter& parameter) {
                             return weights.contains(parameter.name);
                           },
                           std::bind_front(&SavedModel::read_held, &*origin.source)};
  if (job.model.vocabulary > origin.shape.settings.vocabulary)
    request.first_weights.read = with_added_rows(*origin.source);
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
