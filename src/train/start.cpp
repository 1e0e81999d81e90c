#include "train/start.hpp"

#include <fmt/core.h>

#include <utility>

#include "store/run_files.hpp"
#include "text/tokenizer.hpp"
#include "train/batch_sizes.hpp"
#include "train/format_1.hpp"
#include "train/health.hpp"

namespace lockstep::train {
namespace {

// Tokenizers agree if one only adds ids to the other, as a tuned model's does.
std::optional<std::string> find_other_ids(const std::string& saved_json, const std::string& json) {
  if (saved_json.empty() || json.empty() || saved_json == json) return std::nullopt;
  const auto saved = text::tokenizer_from_json(saved_json);
  const auto now = text::tokenizer_from_json(json);
  if (!text::find_mismatch(*saved, *now) || !text::find_mismatch(*now, *saved)) return std::nullopt;
  return fmt::format("other ids ({}) than the run was trained with ({})", now->describe(), saved->describe());
}

// The data may move, so it is judged by its content and not by the paths.
std::vector<DataChange> find_changes(const Request& request, const store::CheckpointHeader& saved,
                                     const data::Position& fresh) {
  const Job& job = request.job;
  const data::Position& past = saved.history.data;
  std::vector<DataChange> changes;
  if (!data::is_same_blend(past.blend, fresh.blend)) {
    changes.push_back({job.data.training_key(),
                       fmt::format("holds other {}s than the run was trained on{}", job.model.counted_noun(),
                                   fresh.blend.size() > 1 ? ", or other shares of them" : "")});
  }
  if (past.validation != fresh.validation) {
    changes.push_back({job.data.path.empty() ? "data.valid_path" : "data.path",
                       "gives other validation data than the run has had"});
  }
  if (past.test != fresh.test) {
    changes.push_back({job.data.path.empty() ? "data.test_path" : "data.path",
                       "gives other test data than the run has had"});
  }
  if (const auto other = find_other_ids(saved.tokenizer, request.tokenizer))
    changes.push_back({"data.tokenizer", "or the data's own tokenizer gives " + *other});
  if (std::min(past.end_of_document, fresh.end_of_document) >= 0 &&
      past.end_of_document != fresh.end_of_document) {
    changes.push_back({"data.end_of_document", fmt::format("is now the id {}, and was {}",
                                                           fresh.end_of_document, past.end_of_document)});
  }
  return changes;
}

// The earlier times say little about another number of ranks.
void carry_over(store::DirectoryHistory& directory, const store::Resumed& resumed, int ranks) {
  if (resumed.save_seconds) directory.add_save(*resumed.save_seconds);
  if (directory.save_ranks != ranks) directory.save_seconds.clear();
  if (!resumed.is_own) directory = {};
}

}  // namespace

Start settle_start(const comm::Communicator& ranks, const Machine& machine, const DataSurvey& survey,
                   const Request& request, const std::optional<store::Resumed>& resumed, Index spare_bytes,
                   const Log& log) {
  const Job& asked = request.job;
  store::CheckpointHeader header = resumed ? resumed->header : store::CheckpointHeader{};
  store::History& history = header.history;
  if (std::exchange(header.lacks_history, false))
    history = history_of_format_1(ranks, header, request.job_of(header.input), asked, log);

  const data::Position fresh = survey.first_position(history.data.scanned);
  const data::Continuation next =
      resumed ? data::continue_at(history.data, fresh) : data::Continuation{fresh};
  const Index steps = steps_of(asked.train, header.step, header.samples, next.position.epoch(),
                               next.position.blend_samples());
  Input input = request.with_steps(steps);

  std::vector<std::string> notes;
  if (resumed) {
    notes = request.check_resume(
        steps, {header.input, header.step, history.planned_steps, find_changes(request, header, fresh)});
    for (const std::string& prefix : next.recut)
      notes.push_back(
          fmt::format("{} is cut into other samples now, which may repeat what its epoch has had", prefix));
    if (header.kernels != machine.kernels_name()) {
      notes.push_back(fmt::format(
          "the run has used the {} kernels and now uses the {} ones, so its bits will differ from "
          "an unbroken run's; run.instruction_set pins them",
          header.kernels, machine.kernels_name()));
    }
    if (next.position.blend_start != history.data.blend_start)
      forget_level(history.loss, asked.train.precision);
    carry_over(history.directory, *resumed, ranks.size());
  } else {
    header.generation = request.generation;
  }

  header.input = std::move(input.text);
  if (!request.tokenizer.empty()) header.tokenizer = request.tokenizer;  // the data may no longer name one
  header.data_fingerprint = fresh.fingerprint();
  header.kernels = machine.kernels_name();
  history.data = next.position;
  history.planned_steps = steps;
  history.directory.save_ranks = ranks.size();
  store::Retention& retention = history.directory.retention;
  retention.keep = asked.run.keep.value_or(retention.keep);
  retention.mark_milestones(store::checkpoint_steps(ranks, asked.run.dir), asked.run.keep_every);

  Data data = survey.open(input.job.train, machine.node(), spare_bytes, header);
  notes.insert(notes.begin(), data.notes.begin(), data.notes.end());
  return {std::move(input.job), std::move(header), std::move(data), std::move(notes)};
}

}  // namespace lockstep::train
