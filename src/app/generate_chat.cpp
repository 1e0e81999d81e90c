#include "app/generate_chat.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "app/generate_output.hpp"
#include "batch/launcher.hpp"
#include "batch/signals.hpp"
#include "comm/waiting.hpp"
#include "core/error.hpp"
#include "infer/chat.hpp"
#include "infer/reply_line.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kAwaitedTurn = "the user's next message";
// A whole context's cache may take many gigabytes, so it starts at this length, and doubles.
constexpr Index kFirstPositions = 8192;

// The user's messages: lines of the standard input, each of which goes on after a final backslash.
class Messages {
 public:
  explicit Messages(bool is_terminal) : is_terminal_(is_terminal) {}

  // Nothing at the end of the input.
  std::optional<std::string> next() {
    for (message_.clear();;) {
      const bool has_ended = !read_line();
      if (message_.ends_with('\r')) message_.pop_back();
      if (!has_ended && message_.ends_with('\\')) {
        message_.back() = '\n';
      } else if (message_.find_first_not_of(" \t\n") != std::string::npos) {
        return message_;
      } else if (has_ended) {
        return std::nullopt;
      } else {
        message_.clear();
      }
    }
  }

 private:
  // Appends it to the message, and returns whether it had a line end.
  bool read_line() {
    if (!has_ended_) show(message_.empty() ? "> " : "  ");
    for (;;) {
      const std::size_t end = unread_.find('\n');
      message_.append(unread_, 0, end);
      unread_.erase(0, end == std::string::npos ? end : end + 1);
      if (std::ssize(message_) > infer::kLongestPrompt) {
        throw InputError(
            fmt::format("a message is longer than {}; shorten it", format_bytes(infer::kLongestPrompt)));
      }
      if (end != std::string::npos) return true;
      if (has_ended_) return false;
      read_more();
    }
  }

  void read_more() {
    constexpr int kMillisecondsBetweenLooks = 100;
    for (pollfd input{STDIN_FILENO, POLLIN}; ::poll(&input, 1, kMillisecondsBetweenLooks) <= 0;) {
      if (!batch::take_interrupt()) continue;
      message_.clear();
      show("\nCtrl-D ends the chat.\n> ");
    }
    std::array<char, 4096> bytes{};
    const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size());
    if (count < 0) throw std::system_error(errno, std::generic_category(), "cannot read the standard input");
    unread_.append(bytes.data(), count);
    has_ended_ = count == 0;
    if (has_ended_) show("\n");
  }

  void show(const char* text) const {
    if (is_terminal_) std::fputs(text, stderr);
  }

  bool is_terminal_;
  bool has_ended_ = false;
  std::string unread_, message_;
};

// Rank 0's side of the chat.
class Dialogue {
 public:
  Dialogue(const infer::Prompting& prompting, bool as_json, bool is_terminal, const Log& log)
      : prompting_(prompting),
        chat_(prompting),
        messages_(is_terminal),
        as_json_(as_json),
        is_terminal_(is_terminal),
        log_(log) {}

  // Returns the positions that the reply may take, or 0 at the end. A person can try again after a message
  // that is refused, whereas a script's later ones would rest on it.
  Index listen() {
    while (const std::optional<std::string> message = messages_.next()) {
      ++turns_;
      try {
        if (const Index forgotten = chat_.say(*message); forgotten > 0) {
          log_.warning("the context of {} is full, so the chat goes on without its oldest {}",
                       counted(context_, "token"), counted(forgotten, "exchange"));
        }
        return chat_.request().positions(context_);
      } catch (const InputError& error) {
        if (!is_terminal_) throw InputError(fmt::format("message {}: {}", turns_, error.what()));
        log_.warning("{}", error.what());
      }
    }
    if (turns_ == 0 && !is_terminal_)
      throw InputError("the standard input has no message; give --prompt, or chat at a terminal");
    print_rates(rates_);
    return 0;
  }

  void answer(infer::Decoder& decoder, bool is_new_decoder) {
    if (is_new_decoder)
      batcher_.emplace(decoder, prompting_.tokenizer, rates_, as_json_ ? nullptr : print_result);
    batch::take_interrupt();
    const infer::Reply reply = chat_.answer(batcher_.value(), batch::take_interrupt);
    print_result(as_json_ ? infer::reply_line(prompting_, chat_.request(), reply) : "\n");
    if (reply.ending == infer::Ending::context)
      log_.warning("the reply reached the end of the context of {}", counted(context_, "token"));
    if (reply.ending == infer::Ending::length && is_terminal_)
      log_.warning("the reply reached its limit of {}, which --tokens raises",
                   counted(chat_.request().tokens, "token"));
  }

 private:
  const infer::Prompting& prompting_;
  Index context_ = prompting_.context;
  infer::Chat chat_;
  Messages messages_;
  bool as_json_;
  bool is_terminal_;
  const Log& log_;
  Index turns_ = 0;
  infer::Rates rates_;
  std::optional<infer::Batcher> batcher_;  // whose cache has the chat so far
};

// The other ranks sleep while the user thinks.
Index await_message(const comm::Communicator& ranks, Dialogue& dialogue) {
  Index positions = 0;
  auto usual =
      std::exchange(comm::while_waiting, [] { std::this_thread::sleep_for(std::chrono::milliseconds(5)); });
  ranks.on_root(kAwaitedTurn, [&] { positions = dialogue.listen(); });
  comm::while_waiting = std::move(usual);
  return ranks.max(positions, kAwaitedTurn);
}

}  // namespace

void chat(const GenerateJob& job, infer::Prompting prompting) {
  const comm::Communicator& ranks = job.ranks;
  const Replica replica(job, /*teams=*/1, infer::capacity_for_chat(job.model.settings()));
  prompting.context = replica.capacity().positions;
  const bool is_terminal = ranks.any(ranks.is_root() && batch::reads_terminal(), kAwaitedTurn);
  if (is_terminal) batch::catch_interrupts();
  if (is_terminal && ranks.is_root()) std::fputs("Ctrl-C stops a reply, and Ctrl-D ends the chat.\n", stderr);
  Dialogue dialogue(prompting, job.options.json, is_terminal, job.log);
  std::unique_ptr<infer::Decoder> decoder;
  Index held = 0;
  while (const Index positions = await_message(ranks, dialogue)) {
    const bool grows = positions > held;
    if (grows) {
      held = std::min(std::max({positions, 2 * held, kFirstPositions}), prompting.context);
      decoder.reset();
      decoder = replica.make_decoder(held);
    }
    if (ranks.is_root()) {
      dialogue.answer(*decoder, grows);
      decoder->dismiss();
    } else {
      decoder->follow();
    }
  }
}

}  // namespace lockstep::app
