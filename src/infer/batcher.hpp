#pragma once

#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "infer/decoder.hpp"
#include "infer/prefix_cache.hpp"
#include "infer/request.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::infer {

// Tokens that went through the model, and the time for them and for the choices that followed.
struct Rate {
  Index tokens = 0;
  double seconds = 0;

  double per_second() const { return tokens == 0 ? 0 : static_cast<double>(tokens) / seconds; }
};

// A pass that has tokens of both kinds divides its time as they do.
struct Rates {
  Rate prompt;
  Rate decode;
  Index reused = 0;  // tokens of prompts that came from the cache
};

// Continuous batching: answers as many requests at once as the decoder has slots, and when one ends, the next
// takes its slot. What a prompt has in common with the text in any slot is not computed again.
class Batcher {
 public:
  struct Finished {
    Index number;
    Request request;
    Reply reply;
  };
  // Gets whole characters, as soon as they are certain. Several requests' pieces come mixed.
  using OnText = std::function<void(std::string_view)>;

  // Keeps references, and adds to `rates`. Nothing else may run on the decoder.
  Batcher(Decoder& decoder, const text::Tokenizer& tokenizer, Rates& rates, OnText on_text = {});
  Batcher(const Batcher&) = delete;
  ~Batcher();

  // `number` is the caller's name for it.
  void add(Index number, Request request) { queue_.emplace_back(number, std::move(request)); }
  Index unfinished() const;

  // Makes one pass, for which there must be a request.
  std::vector<Finished> step();
  // Ends the replies that have begun, where they are.
  std::vector<Finished> interrupt();

 private:
  struct Sequence;
  struct Picker;

  void admit();
  bool start(Sequence& sequence);
  void plan_snapshot(Sequence& sequence, Index reused) const;
  void take_snapshot_if_due(Sequence& sequence);
  void gather(Sequence& sequence);
  void pick(std::span<float> logits);
  std::optional<Ending> extend(Sequence& sequence);
  Finished finish(Sequence& sequence, Ending ending);
  std::string newest_bytes(const Sequence& sequence) const;
  bool completes_last_text(Sequence& sequence, std::int32_t id) const;
  void show(Sequence& sequence, const std::string& piece) const;

  Decoder& decoder_;
  Capacity capacity_;
  const text::Tokenizer& tokenizer_;
  Rates& rates_;
  OnText on_text_;
  PrefixCache prefixes_;
  std::vector<Picker> pickers_;  // for each thread
  std::deque<std::pair<Index, Request>> queue_;
  std::list<Sequence> sequences_;  // the oldest first
  std::vector<std::int32_t> free_slots_;

  // Of one pass. Logits are made for its last tokens, so those that end a sequence are kept apart.
  std::vector<model::PrefixCopy> copies_;
  std::vector<Token> tokens_, newest_;
  std::vector<Sequence*> extended_;  // by newest_
};

}  // namespace lockstep::infer
