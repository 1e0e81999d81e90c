#include "train/text_data.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "comm/window.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "data/tokens/identify.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::train {
namespace {

using data::Split;

constexpr Index kEverySample = Index{1} << 61;

// As Megatron counts them: one evaluation more than the run has periods.
Index validation_samples_of(const TrainSettings& train) {
  const double evaluations = train.steps / train.eval_every + 1;  // NOLINT(bugprone-integer-division)
  return static_cast<Index>(std::min(evaluations * train.drawn_batches() * train.global_batch, 1e18));
}

// An evaluation's batch costs a third of a step, so this takes less than a tenth of the training's time.
bool takes_whole_set(const TrainSettings& train, Index samples) {
  const Index batches = std::max(train.drawn_batches(), std::min(train.eval_every, train.steps) / 4);
  return !train.eval_batches && samples <= batches * train.global_batch;
}

// The first attempt that needs a megatron order decides how many samples it is made for.
Index settle_order(const Job& job, Index& ordered, Index wanted) {
  return ordered = job.data.order != data::Order::megatron ? 0 : ordered > 0 ? ordered : wanted;
}

std::string note_on_order(Index ordered, Index wanted, Index available, Index needed) {
  std::string note = fmt::format(
      "the order stays the one that the run began with, made for {} samples; Megatron-DeepSpeed would make "
      "one for {}, and could repeat samples and skip others",
      ordered, wanted);
  if (needed > available) note += fmt::format(". After its {}, they come again in new orders", available);
  return note;
}

std::string_view purpose_of(Split split) {
  return split == Split::train ? "training" : split == Split::test ? "test" : "validation";
}

}  // namespace

data::Corpus open_corpus(const Job& job) {
  std::map<std::string, data::Source> later;
  for (Index phase = 1; phase < plan::phase_count(job); ++phase)
    later.emplace(plan::key_in_phase(job, phase, job.data.training_key()), job.phases[phase].data);
  later.erase(job.data.training_key());
  return data::Corpus(job.data, later);
}

DataSources text_sources(const comm::Communicator& ranks, const Job& job, const data::Corpus& corpus,
                         const Log& log) {
  DataSources sources;
  for (Index phase = 0; phase < plan::phase_count(job); ++phase) {
    plan::for_phase(job, phase, [&](const Job& own) {
      sources.push_back(std::make_shared<const TextSource>(ranks, own, phase, corpus, log));
    });
  }
  return sources;
}

TextSource::TextSource(const comm::Communicator& ranks, Job job, Index phase, const data::Corpus& corpus,
                       const Log& log)
    : ranks_(ranks),
      job_(std::move(job)),
      phase_(phase),
      corpus_(corpus.training_on(plan::key_in_phase(job_, phase, job_.data.training_key()))),
      log_(log),
      counts_{data::count_samples(ranks, corpus_, Split::train, job_.model.sequence)} {
  if (const auto end = corpus_.documents().end_id; end && *end >= job_.model.vocabulary) {
    throw SettingError(
        "data.end_of_document",
        fmt::format("is beyond the vocabulary of {}; give the id that ends the data's documents",
                    job_.model.vocabulary));
  }
  check_objective();
  check_training();
  const Log once = phase == 0 ? log : Log(false);  // of what all phases share
  for (const std::string& warning : corpus_.warnings()) once.warning("{}", warning);
  if (job_.train.eval_every == 0) return;
  const bool megatron = job_.data.order == data::Order::megatron;
  if (!corpus_.is_divided() || job_.data.split[1] > 0) survey_held_out(Split::validation, once);
  if (!corpus_.is_divided() || (megatron && job_.data.split[2] > 0)) survey_held_out(Split::test, once);
}

void TextSource::check_objective() const {
  const bool needs_pairs = job_.train.objective == ObjectiveKind::dpo;
  for (const Split split : data::kSplits) {
    for (const data::Part& part : corpus_.parts(split)) {
      if (part.dataset->has_pairs() == needs_pairs) continue;
      throw SettingError(
          "train.objective",
          needs_pairs
              ? fmt::format("needs pairs, and {} of {} has none; prepare records with a chosen and a "
                            "rejected reply, or use next-token",
                            part.prefix, corpus_.key(split))
              : fmt::format("would learn the rejected replies of {} too; use dpo, or prepare the chosen "
                            "ones alone, with --columns response=chosen",
                            part.prefix));
    }
  }
}

// Or the first, where each has a few tokens.
const data::Part& TextSource::first_empty_part(Split split) const {
  const auto empty = std::ranges::max_element(counts(split), {}, &data::Counts::empty_parts);
  return corpus_.parts(split)[empty - counts(split).begin()];
}

void TextSource::check_training() const {
  const data::Counts total = data::total_of(counts(Split::train));
  if (total.empty_parts == 0 && total.samples > 0) return;
  const data::Part& part = first_empty_part(Split::train);
  if (part.dataset->has_mask() && total.packing.too_long > 0) {
    throw SettingError("model.sequence",
                       fmt::format("is too short for every training example of {}; {} would hold them all",
                                   part.prefix, total.packing.longest - 1));
  }
  throw SettingError(
      "model.sequence",
      fmt::format(
          "needs {} tokens for one sample, and {} has {} for training; use more data or a shorter sequence",
          job_.model.sequence + 1, part.prefix, part.tokens.size()));
}

void TextSource::survey_held_out(Split split, const Log& log) {
  const Index sequence = plan::validation_sequence(job_);
  const std::vector<data::Part>& parts = corpus_.parts(split);
  if (parts.empty()) return;
  std::vector<data::Counts>& held = counts_[static_cast<int>(split)];
  held = data::count_samples(ranks_, corpus_, split, sequence);
  const data::Counts total = data::total_of(held);
  if (total.empty_parts == 0 && total.samples > 0) return;

  const data::Part& empty = first_empty_part(split);
  const std::string_view purpose = purpose_of(split);
  const bool megatron = job_.data.order == data::Order::megatron;
  if (!corpus_.is_divided()) {
    throw SettingError(
        corpus_.key(split),
        fmt::format("has no whole sample in {}, at model.sequence = {}; give it more data, or remove it",
                    empty.prefix, sequence));
  }
  if (total.samples == 0) {
    const std::string reason =
        parts.size() == 1 && empty.entries.empty() && !empty.dataset->has_mask()
            ? fmt::format("{}, and a sample takes {}", counted(empty.tokens.size(), "token"), sequence + 1)
            : "no whole sample";
    log.warning("there will be no {} loss: data.split leaves it {}{}", purpose, reason,
                megatron ? "; in Megatron's order it cuts only between documents" : "");
    return held.clear();
  }
  if (megatron) {
    throw SettingError("data.split",
                       fmt::format("leaves no {} data of {}, but some of other parts of the blend; give "
                                   "that split more, or nothing",
                                   purpose, empty.prefix));
  }
  log.warning(
      "the {} loss leaves out {} of the blend, such as {}, of which data.split gives it no whole sample",
      purpose, counted(total.empty_parts, "part"), empty.prefix);
}

// Each dataset is judged over all its splits, and only when it is new to the run, or to this sequence.
void TextSource::check_long_examples(const std::function<bool(Split, std::size_t part)>& is_new,
                                     const Log& log) const {
  std::map<std::string, std::vector<data::Counts>> by_prefix;
  std::set<std::string> unseen;
  for (const Split split : data::kSplits) {
    if (split != Split::train && plan::validation_sequence(job_) != job_.model.sequence) break;
    for (std::size_t at = 0; at < counts(split).size(); ++at) {
      const std::string& prefix = corpus_.parts(split)[at].prefix;
      by_prefix[prefix].push_back(counts(split)[at]);
      if (is_new(split, at)) unseen.insert(prefix);
    }
  }
  for (const auto& [prefix, counts] : by_prefix) {
    const data::Packing packing = data::total_of(counts).packing;
    const Index examples = packing.examples + packing.too_long;
    if (job_.data.long_examples == data::LongExamples::few && 100 * packing.too_long > examples &&
        unseen.contains(prefix)) {
      throw SettingError("model.sequence",
                         fmt::format("is too short for {} of the {} examples of {}; {} would hold them all, "
                                     "if the model's context allows. To do "
                                     "without them or their ends, set data.long_examples to drop or cut",
                                     packing.too_long, examples, prefix, packing.longest - 1));
    }
    if (packing.too_long + packing.cut == 0) continue;
    log.warning(
        "of the {} examples of {}, {} are left out{} for having over {} tokens; model.sequence = {} would "
        "hold them all",
        examples, prefix, packing.too_long, packing.cut > 0 ? fmt::format(" and {} cut", packing.cut) : "",
        job_.model.sequence + 1, packing.longest - 1);
  }
}

void TextSource::check_ahead() const {
  check_long_examples([](Split split, std::size_t /*part*/) { return split == Split::train; }, Log(false));
}

// Whether each part has its share of that many samples.
bool TextSource::holds(Split split, Index samples) const {
  const std::vector<Index> shares =
      data::picker_of(data::Order::stream, data::unread_blend(corpus_, split), 0).counts(samples);
  return std::ranges::equal(shares, counts(split), std::less_equal(), {}, &data::Counts::samples);
}

std::string TextSource::describe(const data::Position& end) const {
  const auto tokens_of = [&](Split split) { return format_count(data::total_of(counts(split)).tokens); };
  std::string lines =
      fmt::format("data     {}{}: {} tokens for training, {} for validation{}; the {} {:.3g} epochs",
                  end.blend.size() == 1 ? end.blend.front().prefix
                                        : fmt::format("a blend of {} datasets", end.blend.size()),
                  job_.data.order == data::Order::megatron ? " in Megatron's order" : "",
                  tokens_of(Split::train), tokens_of(Split::validation),
                  counts(Split::test).empty() ? "" : fmt::format(", {} for test", tokens_of(Split::test)),
                  job_.phases.empty() ? "run is" : fmt::format("end of phase {} is after", phase_ + 1),
                  1.0 * end.blend_samples() / end.epoch());
  double total = 0;
  for (const data::DatasetPosition& part : end.blend) total += part.weight;
  for (std::size_t at = 0; end.blend.size() > 1 && at < end.blend.size(); ++at) {
    const data::DatasetPosition& part = end.blend[at];
    const Index tokens = counts(Split::train)[at].tokens;
    lines += fmt::format(
        "\n         {:5.1f}% {}: {} tokens, seen {:.3g} times", 100 * part.weight / total, part.prefix,
        format_count(tokens),
        part.epoch > 0 ? 1.0 * part.samples / part.epoch : 1.0 * part.samples * job_.model.sequence / tokens);
  }
  if (const data::Packing packing = data::total_of(counts(Split::train)).packing; packing.samples > 0) {
    lines += fmt::format(
        "\n         {} packed into {}, which are {:.1f}% full",
        counted(packing.examples, job_.train.objective == ObjectiveKind::dpo ? "pair" : "example"),
        counted(packing.samples, "sample"),
        100.0 * packing.positions / (packing.samples * job_.model.sequence));
  }
  return lines;
}

data::Position TextSource::first_position(const std::map<std::string, std::string>& scanned) const {
  return data::first_position(ranks_, corpus_, counts(Split::train), job_.model.sequence, job_.train.seed,
                              scanned, log_);
}

data::Continuation TextSource::continue_at(const data::Position& past, const data::Position& fresh) const {
  data::Continuation next = data::continue_at(past, fresh);
  data::count_examples_left(ranks_, corpus_, sampling(Split::train, past.seed, 0, 0), next.position);
  return next;
}

data::Sampling TextSource::sampling(Split split, Index seed, Index requested, Index horizon) const {
  return {split == Split::train ? job_.model.sequence : plan::validation_sequence(job_),
          job_.model.vocabulary,
          RandomKey(seed).at(fmt::format("{} order", purpose_of(split))),
          seed,
          requested,
          horizon};
}

// Returns what remains of `spare` once the node has an index of `bytes` more.
Index TextSource::reserve_index(const comm::Communicator& node, Index bytes, Index spare) const {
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

// All phases have the same ones, as many as the first phase's batch asks for.
void TextSource::open_held_out(const Job& job, const data::IndexMemory& memory,
                               store::CheckpointHeader& header, Data& data) const {
  const TrainSettings train = plan::in_phase(job, 0).train;
  const Index draw = train.drawn_batches() * train.global_batch;
  const auto open_split = [&](Split split, Index requested, Index total) -> HeldOut {
    if (counts(split).empty()) return {};
    const data::Sampling how = sampling(split, train.seed, requested, total);
    const std::vector<std::string>& datasets = corpus_.source(split).prefixes;
    // Megatron's draws, unless it would shuffle several epochs together: a mean counts no sample twice.
    if (job.data.order == data::Order::megatron && job.phases.empty() &&
        holds(split, std::max(requested, total)))
      return held_out(data::open_samples(corpus_, split, how, memory), std::nullopt, how.sequence, datasets);
    const bool is_whole = takes_whole_set(train, data::total_of(counts(split)).samples);
    const std::shared_ptr<const data::Samples> samples =
        data::open_distinct(corpus_, split, how, is_whole ? kEverySample : draw, memory);
    return held_out(samples, samples->count(), how.sequence, datasets);
  };
  const Index to_validate = counts(Split::validation).empty() ? 0 : validation_samples_of(train);
  data.validation = open_split(
      Split::validation, settle_order(job, header.ordered_validation_samples, to_validate), to_validate);
  data.test = open_split(Split::test, draw, draw);
  if (!data.validation.read) return;
  for (const data::Part& part : corpus_.later_validation()) {
    const data::Sampling how = sampling(Split::validation, train.seed, 0, 0);
    const std::shared_ptr<const data::Samples> samples = data::open_part(corpus_, part, how, memory);
    data.watched.push_back(
        held_out(samples, std::min(samples->count(), ceil_div(draw, 5)), how.sequence, {part.prefix}));
  }
}

Data TextSource::open(const Job& job, const comm::Communicator& node, Index spare_bytes,
                      store::CheckpointHeader& header) const {
  const TrainSettings& train = job.train;
  const data::Position& position = header.history.data;
  check_long_examples(
      [&](Split split, std::size_t part) {
        return split == Split::train ? position.blend[part].samples == position.blend[part].rest_begin
                                     : header.step == 0;
      },
      log_);
  Index replicated = 0;
  const data::IndexMemory on_node = [&](Index bytes, const std::function<void(std::byte*)>& build) {
    spare_bytes = reserve_index(node, bytes, spare_bytes);
    const auto memory = std::make_shared<const comm::SharedMemory>(node, bytes, build);
    if (memory->is_replicated()) replicated += bytes;
    return std::shared_ptr<const std::byte>(memory, memory->data());
  };
  const bool megatron = job_.data.order == data::Order::megatron;

  Data data;
  const Index needed = plan::samples_after(job, header.step, header.samples, train.steps);
  const Index wanted = job_.data.order_samples.value_or(needed);
  const Index ordered = settle_order(job, header.ordered_samples, wanted);
  data.training = data::open_samples(
      corpus_, Split::train, sampling(Split::train, position.seed, ordered, needed), on_node, position);
  if (megatron && ordered != wanted)
    data.notes.push_back(note_on_order(ordered, wanted, data.training->count(), needed));
  const Index most =
      train.tokens
          ? header.samples + ceil_div(std::max<Index>(*train.tokens - header.tokens, 0), job_.model.sequence)
          : needed;
  const Index in_phase =
      plan::samples_after(job, header.step, header.samples, plan::steps_of_phase(job, phase_).end);
  data.description = describe(data.training->position_after(std::min(in_phase, most)));
  open_held_out(job, on_node, header, data);
  data.pairs = data::open_pairs(corpus_, sampling(Split::train, 0, 0, 0), on_node);

  if (replicated > 0) {
    log_.warning("/dev/shm has too little room, so each rank keeps its own copy of {} of the data's index",
                 format_bytes(replicated));
  }
  return data;
}

}  // namespace lockstep::train
