#include "infer/batcher.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/stopwatch.hpp"
#include "infer/text_stream.hpp"

namespace lockstep::infer {
namespace {

// A request that has a slot.
struct Sequence {
  Sequence(Index request_number, const Request& asked)
      : number(request_number),
        request(asked),
        key(key_of_prompt(asked.sampling.seed, asked.prompt)),
        ids(asked.prompt),
        cached(asked.cached),
        stream(asked.stop_texts) {}

  bool in_prompt() const { return cached < std::ssize(request.prompt); }

  Index number;
  const Request& request;
  RandomKey key;
  std::vector<std::int32_t> ids;  // the prompt's and the reply's
  Index cached;                   // of them
  TextStream stream;
  std::string text;
  std::string bytes;  // of all the ids, if the request has last texts
};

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

class Batcher {
 public:
  Batcher(Decoder& decoder, const text::Tokenizer& tokenizer, std::span<const Request> requests,
          const Listener& listener)
      : decoder_(decoder),
        capacity_(decoder.capacity()),
        tokenizer_(tokenizer),
        requests_(requests),
        listener_(listener),
        sampler_(capacity_.vocabulary, ids_without_token(tokenizer, capacity_.vocabulary)),
        slots_(capacity_.slots) {}

  // Prompts go first, so that the passes that decode are as full as they can be.
  Rates run() {
    Rates rates;
    while (reported_ < std::ssize(requests_)) {
      const Stopwatch watch;
      fill_slots();
      const bool prompts =
          std::ranges::any_of(slots_, [](const auto& sequence) { return sequence && sequence->in_prompt(); });
      gather(prompts);
      const std::span<float> logits = decoder_.run(tokens_, std::ssize(newest_));
      for (Index row = 0; row < std::ssize(newest_); ++row) {
        extend(slots_[newest_[row].slot], logits.subspan(row * capacity_.vocabulary, capacity_.vocabulary));
      }
      Rate& rate = prompts ? rates.prompt : rates.decode;
      rate.tokens += std::ssize(tokens_);
      rate.seconds += watch.seconds();
      if (listener_.interrupts && listener_.interrupts()) {
        for (std::optional<Sequence>& slot : slots_) {
          if (slot) finish(slot, Ending::interrupted);
        }
      }
      report_in_order();
    }
    return rates;
  }

 private:
  void fill_slots() {
    for (std::optional<Sequence>& sequence : slots_) {
      if (sequence || started_ == std::ssize(requests_)) continue;
      sequence.emplace(started_, requests_[started_]);
      ++started_;
      for (const std::int32_t id : sequence->ids) completes_last_text(*sequence, id);
    }
  }

  // As many waiting tokens as a pass takes. Those that end their sequence come last, where logits are made.
  void gather(bool prompts) {
    tokens_.clear();
    newest_.clear();
    Index room = capacity_.tokens;
    for (std::int32_t slot = 0; slot < capacity_.slots; ++slot) {
      std::optional<Sequence>& sequence = slots_[slot];
      if (!sequence || sequence->in_prompt() != prompts) continue;
      for (; sequence->cached < std::ssize(sequence->ids) && room > 0; --room) {
        const auto position = static_cast<std::int32_t>(sequence->cached++);
        const bool last = sequence->cached == std::ssize(sequence->ids);
        (last ? newest_ : tokens_)
            .push_back(
                {sequence->ids[position], slot, position, static_cast<std::int32_t>(sequence->ids.size())});
      }
    }
    tokens_.insert(tokens_.end(), newest_.begin(), newest_.end());
  }

  // Adds a token to the sequence, and frees the slot if that was its last.
  void extend(std::optional<Sequence>& slot, std::span<float> logits) {
    Sequence& sequence = slot.value();
    const Request& request = sequence.request;
    std::vector<std::int32_t>& ids = sequence.ids;
    apply_rules(request, ids, logits);
    ids.push_back(sampler_.pick(logits, request.sampling, sequence.key.at(std::ssize(ids))));
    const bool stop_id = std::ranges::count(request.stop_ids, ids.back()) > 0;
    if (!stop_id) show(sequence, sequence.stream.add(newest_bytes(sequence)));

    const auto first_new = ids.begin() + std::ssize(request.prompt);
    Ending ending = Ending::stop;
    if (!stop_id && !sequence.stream.stopped() && !completes_last_text(sequence, ids.back())) {
      ending = ids.end() - first_new == request.tokens ? Ending::length : Ending::context;
      if (ending == Ending::context && sequence.cached < capacity_.positions) {
        if (sequence.cached == capacity_.longest_short) sequence.cached = 0;
        return;
      }
    }
    finish(slot, ending);
  }

  void finish(std::optional<Sequence>& slot, Ending ending) {
    Sequence& sequence = slot.value();
    show(sequence, sequence.stream.finish());
    const auto first_new = sequence.ids.begin() + std::ssize(sequence.request.prompt);
    finished_[sequence.number] = {
        {first_new, sequence.ids.end()}, std::move(sequence.text), ending, sequence.cached};
    slot.reset();
  }

  // A reply to a prompt that ends with a special token begins a text. Any other continues the prompt's.
  std::string newest_bytes(const Sequence& sequence) const {
    const std::vector<std::int32_t>& prompt = sequence.request.prompt;
    const bool is_first = sequence.ids.size() == prompt.size() + 1 && tokenizer_.is_special(prompt.back());
    const std::int32_t id = sequence.ids.back();
    return is_first ? tokenizer_.decode_first(id) : std::string(tokenizer_.decode(id));
  }

  // Appends the id's bytes.
  bool completes_last_text(Sequence& sequence, std::int32_t id) const {
    if (sequence.request.last_texts.empty()) return false;
    const std::size_t before = sequence.bytes.size();
    sequence.bytes += tokenizer_.decode(id);
    return std::ranges::any_of(sequence.request.last_texts, [&](const std::string& last) {
      return sequence.bytes.find(last, before - std::min(before, last.size() - 1)) != std::string::npos;
    });
  }

  void show(Sequence& sequence, const std::string& piece) const {
    sequence.text += piece;
    if (listener_.on_text && !piece.empty()) listener_.on_text(piece);
  }

  void report_in_order() {
    while (const auto reply = finished_.extract(reported_)) {
      if (listener_.on_reply) listener_.on_reply(requests_[reported_], reply.mapped());
      ++reported_;
    }
  }

  Decoder& decoder_;
  Capacity capacity_;
  const text::Tokenizer& tokenizer_;
  std::span<const Request> requests_;
  const Listener& listener_;
  Sampler sampler_;
  std::vector<std::optional<Sequence>> slots_;
  std::vector<Token> tokens_;
  std::vector<Token> newest_;
  std::map<Index, Reply> finished_;  // that wait for those before them
  Index started_ = 0;
  Index reported_ = 0;
};

}  // namespace

Rates generate(Decoder& decoder, const text::Tokenizer& tokenizer, std::span<const Request> requests,
               const Listener& listener) {
  return Batcher(decoder, tokenizer, requests, listener).run();
}

}  // namespace lockstep::infer
