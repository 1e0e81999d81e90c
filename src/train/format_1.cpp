#include "train/start.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "core/error.hpp"
#include "core/random.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/identify.hpp"
#include "plan/batch_sizes.hpp"
#include "store/run_files.hpp"
#include "train/image_data.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kAwaitedRecognition = "the data to be recognised";

// Format 1's fingerprint has each dataset's count of tokens, and a checksum of evenly spaced runs of them.
std::string sampled_fingerprint(const data::Dataset& dataset, Index runs) {
  constexpr Index kRunLength = 32768;
  std::uint64_t sum = 0;
  for (Index run = 0; run < runs; ++run) {
    const Range share = share_of(dataset.tokens(), runs, run);
    const Range positions{share.begin, std::min(share.end, share.begin + kRunLength)};
    sum += dataset.checksum(positions) + dataset.mask_checksum(positions);
  }
  return fmt::format("{}-{:016x}", dataset.tokens(), sum);
}

std::string sampled_fingerprint(const data::Corpus& corpus, data::Split split) {
  const std::vector<data::Part>& parts = corpus.parts(split);
  const Index runs = std::max<Index>(64 / std::ssize(parts), 4);
  if (parts.size() == 1) return sampled_fingerprint(*parts.front().dataset, runs);
  const std::vector<double>& weights = corpus.source(split).weights;
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  RandomKey hash;
  for (std::size_t at = 0; at < parts.size(); ++at)
    hash = hash.at(fmt::format("{} {}", weights[at] / total, sampled_fingerprint(*parts[at].dataset, runs)));
  return fmt::format("blend-{:016x}", hash.bits());
}

// A source that the checkpoint's fingerprint recognises as the split's: the saved one, the present one, or
// the present one's files with the saved weights.
std::optional<data::Source> recognise(const comm::Communicator& ranks, const data::Source& saved,
                                      const data::Source& now, const std::string& fingerprint) {
  std::vector<data::Source> candidates = {saved, now};
  if (now.prefixes.size() == saved.prefixes.size()) candidates.emplace_back(saved).prefixes = now.prefixes;
  for (const data::Source& source : candidates) {
    bool matches = false;
    ranks.on_root(kAwaitedRecognition, [&] {
      try {
        matches = !source.empty() && sampled_fingerprint(data::Corpus({.split_paths = {source}}),
                                                         data::Split::train) == fingerprint;
      } catch (const InputError&) {
        matches = false;  // it has moved, or is gone
      }
    });
    if (ranks.any(matches, kAwaitedRecognition)) return source;
  }
  return std::nullopt;
}

// The word after `label` in "TRAINING data.valid_path=VALIDATION data.test_path=TEST".
std::string word_after(const std::string& fingerprint, std::string_view label) {
  const std::size_t at = fingerprint.find(label);
  if (at == std::string::npos) return {};
  const std::string rest = fingerprint.substr(at + label.size());
  return rest.substr(0, rest.find(' '));
}

data::Position position_in_text(const comm::Communicator& ranks, const store::CheckpointHeader& header,
                                const Job& saved, const Job& now, const Log& log) {
  const auto find = [&](const data::Source& before, const data::Source& after, std::string_view label) {
    return recognise(ranks, before, after, word_after(header.data_fingerprint, label));
  };
  const auto training = find(saved.data.training_source(), now.data.training_source(), "");
  const auto validation = find(saved.data.split_paths[1], now.data.split_paths[1], "data.valid_path=");
  const auto test = find(saved.data.split_paths[2], now.data.split_paths[2], "data.test_path=");

  data::Settings settings = saved.data;
  settings.tokenizer = now.data.tokenizer;
  (settings.path.empty() ? settings.split_paths[0] : settings.path) =
      training.value_or(now.data.training_source());
  settings.split_paths[1] = validation.value_or(data::Source());
  settings.split_paths[2] = test.value_or(data::Source());
  std::optional<data::Corpus> opened;
  ranks.agree(kAwaitedRecognition, [&] { opened.emplace(settings); });
  const data::Corpus& corpus = opened.value();
  data::Position position = data::first_position(
      ranks, corpus, data::count_samples(ranks, corpus, data::Split::train, saved.model.sequence),
      saved.model.sequence, saved.train.seed, {}, log);

  // What was not found keeps its old fingerprint, which nothing matches: the data has changed.
  if (!validation) position.validation = word_after(header.data_fingerprint, "data.valid_path=");
  if (!test) position.test = word_after(header.data_fingerprint, "data.test_path=");
  if (!training) {
    position.blend = {{.prefix = saved.data.training_source().text, .identity = {"unknown"}}};
  } else if (corpus.order() == data::Order::megatron) {
    data::request_megatron_orders(position.blend, !training->weights.empty(), header.ordered_samples);
  }
  const std::vector<Index> given = data::picker_of(corpus.order(), position.blend, 0).counts(header.samples);
  for (std::size_t at = 0; at < given.size(); ++at) position.blend[at].samples = given[at];
  return position;
}

// Their fingerprint was complete: "60000x1x28x28-CRC test=10000x1x28x28-CRC".
data::Position position_in_images(const store::CheckpointHeader& header, const Job& saved) {
  const std::string& fingerprint = header.data_fingerprint;
  data::Position position = first_position_in_images(
      saved, std::stoll(fingerprint), word_after(fingerprint, ""), word_after(fingerprint, "test="));
  position.blend.front().samples = header.samples;
  return position;
}

}  // namespace

store::History history_of_format_1(const comm::Communicator& ranks, const store::CheckpointHeader& header,
                                   const Job& saved, const Job& now, const Log& log) {
  store::History history{.data = saved.model.family->data == model::DataKind::images
                                     ? position_in_images(header, saved)
                                     : position_in_text(ranks, header, saved, now, log)};
  history.data.samples = header.samples;
  history.planned_steps =
      plan::steps_of(saved.train, /*step=*/0, /*samples=*/0, history.data.epoch(), /*of_blend=*/0);
  history.loss.skipped_in_a_row = header.loss_scale.overflows_in_a_row;

  store::DirectoryHistory& directory = history.directory;
  directory.retention = {.keep = saved.run.keep.value_or(directory.retention.keep), .healthy = header.step};
  directory.retention.mark_milestones(store::checkpoint_steps(ranks, now.run.dir), saved.run.keep_every);
  directory.monitor_csv_dir = directory.monitor_csv_folder = saved.run.monitor_csv_dir;
  return history;
}

}  // namespace lockstep::train
