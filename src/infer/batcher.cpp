#include "infer/batcher.hpp"

#include <algorithm>
#include <atomic>

#include "core/stopwatch.hpp"
#include "infer/text_stream.hpp"

namespace lockstep::infer {
namespace {

// A model may have more rows than its tokenizer has tokens.
std::vector<std::int32_t> ids_without_token(const text::Tokenizer& tokenizer, Index vocabulary) {
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; id < vocabulary; ++id) {
    if (id >= tokenizer.vocabulary() || (tokenizer.decode(id).empty() && !tokenizer.is_special(id))) {
      ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace

// A request that has a slot.
struct Batcher::Sequence {
  Sequence(Index request_number, Request asked, std::int32_t its_slot)
      : number(request_number),
        request(std::move(asked)),
        slot(its_slot),
        key(key_of_prompt(request.sampling.seed, request.prompt, request.sample)),
        ids(request.prompt),
        stream(request.stop_texts) {}

  Index uncached() const { return std::ssize(ids) - cached; }
  bool decodes() const { return has_started && uncached() == 1 && cached >= std::ssize(request.prompt); }
  bool prefills() const { return has_started && !decodes(); }

  Index number;
  Request request;
  std::int32_t slot;
  RandomKey key;
  std::vector<std::int32_t> ids;  // the prompt's and the reply's
  Index cached = 0;               // of them
  Index snapshot_at = -1;         // how many its state is to have then, if one is still to be taken
  bool has_started = false;
  TextStream stream;
  Reply reply;
  std::string bytes;  // of all the ids, if the request has last texts
};

struct Batcher::Picker {
  void pick(Sequence& sequence, std::span<float> logits) {
    const Request& request = sequence.request;
    // Log-probabilities are the model's own, so the rules then get a copy.
    if (request.logprobs) copy.assign(logits.begin(), logits.end());
    const std::span<float> ruled = request.logprobs ? copy : logits;
    apply_rules(request, sequence.ids, ruled);
    const std::int32_t id = sampler.pick(ruled, request.sampling, sequence.key.at(std::ssize(sequence.ids)));
    sequence.ids.push_back(id);
    if (request.logprobs) sequence.reply.logprobs.push_back(sampler.logprobs(logits, id, *request.logprobs));
  }

  Sampler sampler;
  std::vector<float> copy;
};

Batcher::Batcher(Decoder& decoder, const text::Tokenizer& tokenizer, Rates& rates, OnText on_text)
    : decoder_(decoder),
      capacity_(decoder.capacity()),
      tokenizer_(tokenizer),
      rates_(rates),
      on_text_(std::move(on_text)),
      prefixes_(capacity_),
      pickers_(std::min<Index>(ops::thread_count(), capacity_.slots),
               {Sampler(capacity_.vocabulary, ids_without_token(tokenizer, capacity_.vocabulary))}) {
  for (Index slot = capacity_.slots; slot > 0; --slot)
    free_slots_.push_back(static_cast<std::int32_t>(slot - 1));
}

Batcher::~Batcher() = default;

Index Batcher::unfinished() const { return std::ssize(queue_) + std::ssize(sequences_); }

// Every reply gets a token in every pass, and the prompts fill the rest, the oldest first. So nobody starves,
// and replies end about in the order of their requests.
std::vector<Batcher::Finished> Batcher::step() {
  const Stopwatch watch;
  admit();
  tokens_.clear();
  newest_.clear();
  extended_.clear();
  for (Sequence& sequence : sequences_) {
    if (sequence.decodes()) gather(sequence);
  }
  const Index decoded = std::ssize(newest_);
  for (Sequence& sequence : sequences_) {
    if (sequence.prefills()) gather(sequence);
  }
  tokens_.insert(tokens_.end(), newest_.begin(), newest_.end());
  pick(decoder_.run(tokens_, std::ssize(newest_), copies_));

  std::vector<Finished> finished;
  for (Sequence* const sequence : extended_) {
    if (const std::optional<Ending> ending = extend(*sequence))
      finished.push_back(finish(*sequence, *ending));
  }
  const double seconds_per_token = watch.seconds() / static_cast<double>(tokens_.size());
  for (const auto& [rate, tokens] :
       {std::pair{&rates_.decode, decoded}, {&rates_.prompt, std::ssize(tokens_) - decoded}})
    *rate = {rate->tokens + tokens, rate->seconds + seconds_per_token * static_cast<double>(tokens)};
  return finished;
}

std::vector<Batcher::Finished> Batcher::interrupt() {
  std::vector<Finished> finished;
  while (!sequences_.empty()) finished.push_back(finish(sequences_.front(), Ending::interrupted));
  return finished;
}

// Gives out the free slots, and starts as many sequences as the pass has room for. The later one starts, the
// more it finds in the cache.
void Batcher::admit() {
  for (; !queue_.empty() && !free_slots_.empty(); queue_.pop_front(), free_slots_.pop_back()) {
    Sequence& sequence =
        sequences_.emplace_back(queue_.front().first, std::move(queue_.front().second), free_slots_.back());
    for (const std::int32_t id : sequence.ids) completes_last_text(sequence, id);
  }
  copies_.clear();
  Index room = capacity_.tokens;
  for (Sequence& sequence : sequences_) {
    room -= sequence.has_started ? sequence.uncached() : 0;
    take_snapshot_if_due(sequence);
  }
  for (Sequence& sequence : sequences_) {
    if (room > 0 && !sequence.has_started && start(sequence)) room -= sequence.uncached();
  }
}

// Unless it had better wait for an older one to compute what they have in common.
bool Batcher::start(Sequence& sequence) {
  const model::PrefixCopy copy = prefixes_.find(sequence.ids, sequence.slot);
  for (const Sequence& other : sequences_) {
    if (!other.prefills()) continue;
    Index coming = prefixes_.in_common(sequence.ids, other.ids);
    if (capacity_.is_recurrent) coming = coming < other.snapshot_at ? 0 : other.snapshot_at;
    if (coming <= std::max<Index>(other.cached, copy.positions)) continue;
    if (coming >= std::min(copy.positions + kWorthSharing, std::ssize(sequence.ids) - 1)) return false;
  }
  if (capacity_.is_recurrent) plan_snapshot(sequence, copy.positions);
  prefixes_.begin(sequence.ids, copy);
  if (copy.from != copy.to) copies_.push_back(copy);
  sequence.has_started = true;
  sequence.cached = copy.positions;
  rates_.reused += copy.positions;
  take_snapshot_if_due(sequence);
  return true;
}

void Batcher::plan_snapshot(Sequence& sequence, Index reused) const {
  std::vector<PrefixCache::IdSpan> waiting;
  for (const Sequence& other : sequences_) {
    if (!other.has_started && &other != &sequence) waiting.emplace_back(other.ids);
  }
  if (!queue_.empty()) waiting.emplace_back(queue_.front().second.prompt);
  const Index best = prefixes_.best_snapshot(sequence.ids, reused, waiting);
  sequence.snapshot_at = best > 0 ? best : -1;
}

void Batcher::take_snapshot_if_due(Sequence& sequence) {
  if (sequence.cached != sequence.snapshot_at) return;
  copies_.push_back(prefixes_.take_snapshot(sequence.slot));
  sequence.snapshot_at = -1;
}

// Adds as many of its tokens to the pass as that takes. A snapshot is taken between two passes.
void Batcher::gather(Sequence& sequence) {
  while (sequence.uncached() > 0 && sequence.cached != sequence.snapshot_at &&
         std::ssize(tokens_) + std::ssize(newest_) < capacity_.tokens) {
    const auto position = static_cast<std::int32_t>(sequence.cached++);
    const Token token{sequence.ids[position], sequence.slot, position,
                      static_cast<std::int32_t>(sequence.ids.size())};
    prefixes_.add(token);
    (sequence.uncached() > 0 ? tokens_ : newest_).push_back(token);
    if (sequence.uncached() == 0) extended_.push_back(&sequence);
  }
}

// Adds an id to each sequence that has logits.
void Batcher::pick(std::span<float> logits) {
  const Index rows = std::ssize(extended_);
  std::atomic<Index> taken = 0;
  ops::run_on_host_threads("infer::pick", std::min(std::ssize(pickers_), rows), [&](Index thread) {
    for (Index row = taken++; row < rows; row = taken++)
      pickers_[thread].pick(*extended_[row],
                            logits.subspan(row * capacity_.vocabulary, capacity_.vocabulary));
  });
}

// Adds the newest id's text, and tells whether that was the last.
std::optional<Ending> Batcher::extend(Sequence& sequence) {
  const Request& request = sequence.request;
  const std::int32_t id = sequence.ids.back();
  if (std::ranges::count(request.stop_ids, id) > 0) return Ending::stop;
  show(sequence, sequence.stream.add(newest_bytes(sequence)));
  if (sequence.stream.stopped() || completes_last_text(sequence, id)) return Ending::stop;
  if (std::ssize(sequence.ids) - std::ssize(request.prompt) == request.tokens) return Ending::length;
  if (sequence.cached == capacity_.positions) return Ending::context;
  if (sequence.cached == capacity_.longest_short && !capacity_.is_dynamic) sequence.has_started = false;
  return std::nullopt;
}

Batcher::Finished Batcher::finish(Sequence& sequence, Ending ending) {
  show(sequence, sequence.stream.finish());
  sequence.reply.ids.assign(sequence.ids.begin() + std::ssize(sequence.request.prompt), sequence.ids.end());
  sequence.reply.ending = ending;
  Finished finished{sequence.number, std::move(sequence.request), std::move(sequence.reply)};
  const std::int32_t slot = free_slots_.emplace_back(sequence.slot);
  sequences_.remove_if([&](const Sequence& each) { return each.slot == slot; });
  return finished;
}

// A reply to a prompt that ends with a special token begins a text. Any other continues the prompt's.
std::string Batcher::newest_bytes(const Sequence& sequence) const {
  const std::vector<std::int32_t>& prompt = sequence.request.prompt;
  const bool is_first = sequence.ids.size() == prompt.size() + 1 && tokenizer_.is_special(prompt.back());
  const std::int32_t id = sequence.ids.back();
  return is_first ? tokenizer_.decode_first(id) : std::string(tokenizer_.decode(id));
}

// Appends the id's bytes.
bool Batcher::completes_last_text(Sequence& sequence, std::int32_t id) const {
  if (sequence.request.last_texts.empty()) return false;
  const std::size_t before = sequence.bytes.size();
  sequence.bytes += tokenizer_.decode(id);
  return std::ranges::any_of(sequence.request.last_texts, [&](const std::string& last) {
    return sequence.bytes.find(last, before - std::min(before, last.size() - 1)) != std::string::npos;
  });
}

void Batcher::show(Sequence& sequence, const std::string& piece) const {
  sequence.reply.text += piece;
  if (on_text_ && !piece.empty()) on_text_(piece);
}

}  // namespace lockstep::infer
