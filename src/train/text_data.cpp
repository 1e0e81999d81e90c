#include "train/text_data.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "comm/shared_memory.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "train/batch_sizes.hpp"

namespace lockstep::train {
namespace {

using data::Split;

Index samples_of(const Settings& train) { return BatchSizes(train).samples_in(train.steps); }

// As Megatron counts them: one evaluation more than the run has periods.
Index validation_samples_of(const Settings& train) {
  const double evaluations = train.steps / train.eval_every + 1;  // NOLINT(bugprone-integer-division)
  return static_cast<Index>(std::min(evaluations * train.eval_batches * train.global_batch, 1e18));
}

std::string note_on_order(Index ordered, Index wanted, Index available, Index needed) {
  std::string note = fmt::format(
      "the order stays the one that the run began with, made for {} samples; Megatron-DeepSpeed would make "
      "one for {}, and could repeat samples and skip others",
      ordered, wanted);
  if (needed > available) note += fmt::format(". After its {}, they come again in new orders", available);
  return note;
}

}  // namespace

data::Census take_census(const comm::Communicator& ranks, const data::Corpus& corpus, Split split,
                         Index sequence) {
  constexpr std::string_view kAwaited = "rank 0 to count the samples";
  data::Census census;
  ranks.on_root(kAwaited, [&] { census = data::take_census(corpus, split, sequence); });
  ranks.broadcast(std::as_writable_bytes(std::span(&census, 1)), 0, kAwaited);
  return census;
}

TextSurvey::TextSurvey(const comm::Communicator& ranks, const Job& job, data::Corpus corpus, const Log& log)
    : ranks_(ranks),
      job_(job),
      corpus_(std::move(corpus)),
      log_(log),
      training_(take_census(ranks, corpus_, Split::train, job.model.sequence)) {
  if (const auto end = corpus_.documents().end_id; end && *end >= job.model.vocabulary) {
    throw SettingError(
        "data.end_of_document",
        fmt::format("is beyond the vocabulary of {}; give the id that ends the data's documents",
                    job.model.vocabulary));
  }
  check_training();
  for (const std::string& warning : corpus_.warnings()) log.warning("{}", warning);
  warn_of_long_examples(training_.packing, "training");
  if (job.train.eval_every == 0) return;

  const bool is_divided = !job.data.path.empty();
  const bool megatron = job.data.order == data::Order::megatron;
  validates_ = (!is_divided || job.data.split[1] > 0) && can_evaluate(ranks, Split::validation);
  tests_ = (!is_divided || (megatron && job.data.split[2] > 0)) && can_evaluate(ranks, Split::test);
}

void TextSurvey::check_training() const {
  if (training_.empty_parts == 0 && training_.samples > 0) return;
  const data::Part& part = corpus_.parts(Split::train)[training_.first_empty];
  if (part.dataset->has_mask() && training_.packing.too_long > 0) {
    throw SettingError("model.sequence",
                       fmt::format("is too short for every training example of {}; {} would hold them all",
                                   part.prefix, training_.packing.longest - 1));
  }
  throw SettingError(
      "model.sequence",
      fmt::format(
          "needs {} tokens for one sample, and {} has {} for training; use more data or a shorter sequence",
          job_.model.sequence + 1, part.prefix, part.tokens.size()));
}

bool TextSurvey::can_evaluate(const comm::Communicator& ranks, Split split) const {
  const std::vector<data::Part>& parts = corpus_.parts(split);
  const std::string_view purpose = split == Split::test ? "test" : "validation";
  const data::Census census = take_census(ranks, corpus_, split, job_.model.sequence);
  warn_of_long_examples(census.packing, purpose);
  if (census.empty_parts == 0) return !parts.empty();

  const data::Part& empty = parts[census.first_empty];
  const std::string key = job_.data.path.empty() ? corpus_.key(split) : "data.split";
  if (census.empty_parts == std::ssize(parts)) {
    const std::string reason =
        parts.size() == 1 && empty.entries.empty() && !empty.dataset->has_mask()
            ? fmt::format("{}, and a sample takes {}", counted(empty.tokens.size(), "token"),
                          job_.model.sequence + 1)
            : "no whole sample";
    const bool cuts_documents = job_.data.order == data::Order::megatron && !job_.data.path.empty();
    log_.warning("there will be no {} loss: {} leaves it {}{}", purpose, key, reason,
                 cuts_documents ? "; in Megatron's order it cuts only between documents" : "");
    return false;
  }
  if (job_.data.order == data::Order::megatron) {
    throw SettingError(key, fmt::format("leaves no {} data of {}, but some of other parts of the blend; give "
                                        "that split more, or nothing",
                                        purpose, empty.prefix));
  }
  log_.warning("the {} loss leaves out {} of the blend, such as {}, of which {} gives it no whole sample",
               purpose, counted(census.empty_parts, "part"), empty.prefix, key);
  return true;
}

void TextSurvey::warn_of_long_examples(const data::Packing& packing, std::string_view purpose) const {
  if (packing.too_long == 0) return;
  log_.warning(
      "left out {} of {} {} examples for having over {} tokens; model.sequence = {} would hold them all",
      packing.too_long, packing.too_long + packing.examples, purpose, job_.model.sequence + 1,
      packing.longest - 1);
}

std::string TextSurvey::describe() const {
  const data::Source& source = corpus_.source(Split::train);
  const std::vector<data::Part>& parts = corpus_.parts(Split::train);
  const auto samples = static_cast<double>(samples_of(job_.train));
  std::string lines = fmt::format(
      "data     {}{}: {} tokens for training, {} for validation{}; the run is {:.3g} epochs",
      parts.size() == 1 ? parts.front().prefix : fmt::format("a blend of {} datasets", parts.size()),
      job_.data.order == data::Order::megatron ? " in Megatron's order" : "",
      format_count(corpus_.tokens(Split::train)), format_count(corpus_.tokens(Split::validation)),
      tests_ ? fmt::format(", {} for test", format_count(corpus_.tokens(Split::test))) : "",
      samples / training_.samples);

  const double total = std::accumulate(source.weights.begin(), source.weights.end(), 0.0);
  for (std::size_t at = 0; parts.size() > 1 && at < parts.size(); ++at) {
    const double share = source.weights[at] / total;
    lines += fmt::format("\n         {:5.1f}% {}: {} tokens, seen {:.3g} times", 100 * share,
                         parts[at].prefix, format_count(parts[at].tokens.size()),
                         samples * share * job_.model.sequence / parts[at].tokens.size());
  }
  if (const data::Packing& packing = training_.packing; packing.samples > 0) {
    lines += fmt::format("\n         {} packed into {}, which are {:.1f}% full",
                         counted(packing.examples, "example"), counted(packing.samples, "sample"),
                         100.0 * packing.positions / (packing.samples * job_.model.sequence));
  }
  return lines;
}

// Returns what remains of `spare` once the node has an index of `bytes` more.
Index TextSurvey::reserve_index(const comm::Communicator& node, Index bytes, Index spare) const {
  const Index needed = bytes * comm::SharedMemory::copies(node, bytes);
  ranks_.agree("the others to check their memory", [&] {
    if (!node.is_root() || needed <= spare) return;
    throw SettingError(
        "data.order",
        fmt::format("needs {} more for its index on {}, where {} is left beside the model; {}",
                    format_bytes(needed), host_name(), format_bytes(spare),
                    job_.data.order == data::Order::megatron ? "pass --data.order=stream, which needs none"
                                                             : "use fewer examples, or more nodes"));
  });
  return spare - needed;
}

Data TextSurvey::open(const comm::Communicator& node, Index spare_bytes, const store::CheckpointHeader& saved,
                      store::CheckpointHeader& position) const {
  Index replicated = 0;
  const data::IndexMemory on_node = [&](Index bytes, const std::function<void(std::byte*)>& build) {
    spare_bytes = reserve_index(node, bytes, spare_bytes);
    const auto memory = std::make_shared<const comm::SharedMemory>(node, bytes, build);
    if (memory->is_replicated()) replicated += bytes;
    return std::shared_ptr<const std::byte>(memory, memory->data());
  };
  const auto open_split = [&](Split split, std::string_view purpose, Index requested, Index horizon) {
    return data::open_samples(corpus_, split,
                              {job_.model.sequence, job_.model.vocabulary, random_key(job_, purpose),
                               job_.train.seed, requested, horizon},
                              on_node);
  };
  const bool megatron = job_.data.order == data::Order::megatron;
  // Returns how many samples the order is made for. The first attempt that needs the order decides.
  const auto settle = [&](Index store::CheckpointHeader::*ordered, Index wanted) {
    return position.*ordered = !megatron ? 0 : saved.*ordered > 0 ? saved.*ordered : wanted;
  };

  Data data{.validation_runs_on = megatron};
  const Index needed = samples_of(job_.train);
  const Index wanted = job_.data.order_samples.value_or(needed);
  const Index ordered = settle(&store::CheckpointHeader::ordered_samples, wanted);
  auto training = open_split(Split::train, "training order", ordered, saved.samples + needed);
  if (megatron && ordered != wanted)
    data.notes.push_back(note_on_order(ordered, wanted, training->count(), needed));
  data.training = as_function(std::move(training));

  const Index to_validate = validates_ ? validation_samples_of(job_.train) : 0;
  const Index ordered_to_validate = settle(&store::CheckpointHeader::ordered_validation_samples, to_validate);
  if (validates_) {
    data.validation = as_function(open_split(Split::validation, "validation order", ordered_to_validate,
                                             saved.validation_samples + to_validate));
  }
  if (const Index to_test = job_.train.eval_batches * job_.train.global_batch; tests_)
    data.test = as_function(open_split(Split::test, "test order", to_test, to_test));

  if (replicated > 0) {
    log_.warning("/dev/shm has too little room, so each rank keeps its own copy of {} of the data's index",
                 format_bytes(replicated));
  }
  return data;
}

}  // namespace lockstep::train
