#include "text/replies.hpp"

#include <algorithm>
#include <span>

namespace lockstep::text {
namespace {

bool is_given_text(const Transcript::Run& run) { return run.source != jinja::kNone; }

std::string_view common_start(std::string_view one, std::string_view other) {
  return one.substr(0, std::ranges::mismatch(one, other).in1 - one.begin());
}

// What was written for one message. Others' text may lie within, as a tool's result does in some formats.
class Turn {
 public:
  Turn(const Transcript& transcript, std::int32_t message) : transcript_(&transcript), message_(message) {}

  // Takes in the run of that index, which is later than those so far.
  void add(std::size_t index) {
    const Transcript::Run& run = runs_.emplace_back(transcript_->runs[index]);
    next_ = index + 1;
    if (!is_given_text(run) || transcript_->sources[run.source].message != message_) return;
    if (said_end_ == 0) said_begin_ = run.begin;
    said_end_ = run.end;
  }

  static Turn of(const Transcript& transcript, std::int32_t message) {
    Turn turn(transcript, message);
    for (std::size_t index = 0; index < transcript.runs.size(); ++index) {
      if (transcript.runs[index].turn == message) turn.add(index);
    }
    return turn;
  }

  bool empty() const { return runs_.empty(); }
  const std::vector<Transcript::Run>& runs() const { return runs_; }
  std::size_t begin() const { return runs().front().begin; }
  std::size_t end() const { return runs().back().end; }

  // Of the message's own strings, which an empty one has not.
  bool says_something() const { return said_end_ > 0; }
  std::size_t said_begin() const { return said_begin_; }
  std::size_t said_end() const { return said_end_; }

  // The template's text that directly follows the turn, without the spaces before it.
  std::string_view sequel() const {
    for (const Transcript::Run& run : std::span(transcript_->runs).subspan(next_)) {
      if (is_given_text(run)) break;
      if (const auto text = jinja::strip(transcript_->text_of(run), jinja::Ends::left); !text.empty())
        return text;
    }
    return {};
  }

 private:
  const Transcript* transcript_;
  std::int32_t message_;
  std::vector<Transcript::Run> runs_;
  std::size_t next_ = 0;  // the index after the last of them
  std::size_t said_begin_ = 0;
  std::size_t said_end_ = 0;
};

// The longest that `text` begins with. Gemma's white space is among its added tokens.
const AddedToken* token_at_start(std::string_view text, const Definition& definition) {
  const AddedToken* longest = nullptr;
  for (const AddedToken& token : definition.added) {
    if (!text.starts_with(token.content) || jinja::strip(token.content).empty()) continue;
    if (!longest || token.content.size() > longest->content.size()) longest = &token;
  }
  return longest;
}

std::string_view closing_of(const Transcript& transcript, const Turn& turn) {
  if (!turn.says_something()) return {};
  return std::string_view(transcript.text).substr(turn.said_end(), turn.end() - turn.said_end());
}

// `continues`: some formats write no header for a reply that follows a tool's result or another reply.
std::size_t begin_of_reply(const Transcript& transcript, const Turn& turn, const Opening& opening,
                           bool is_first, bool continues) {
  const std::string_view text = std::string_view(transcript.text).substr(0, turn.end());
  const auto past_opening = [&](std::size_t at) {
    return at + (text.substr(at).starts_with(opening.prompt) ? opening.prompt : opening.header).size();
  };
  // The first turn may hold a default system prompt too.
  if (opening.header.empty() && !is_first) return past_opening(turn.begin());
  for (const Transcript::Run& run : turn.runs()) {
    if (opening.header.empty() || (turn.says_something() && run.begin >= turn.said_begin())) break;
    if (is_given_text(run)) continue;
    const std::size_t at = jinja::find_in(transcript.text_of(run), opening.header);
    if (at != jinja::kNowhere) return past_opening(run.begin + at);
  }
  return turn.says_something() && !continues ? turn.said_begin() : turn.begin();
}

// Some templates give no prompt after a tool's result, and yet write the usual header there.
const Opening& opening_of(const Transcript& transcript, const Turn& turn, std::string_view role_before,
                          const ReplyMarkers& markers) {
  const std::string& usual = markers.after_user.header;
  const bool has_usual =
      !usual.empty() && std::string_view(transcript.text).substr(turn.begin()).starts_with(usual);
  return role_before != "tool" || (has_usual && markers.after_tool.header.empty()) ? markers.after_user
                                                                                   : markers.after_tool;
}

// The last of the endings after what the reply says. There may be earlier ones, after its reasoning.
std::optional<std::size_t> end_of_reply(const Transcript& transcript, const Turn& turn, std::size_t begin,
                                        std::span<const std::string_view> endings) {
  std::optional<std::size_t> end;
  for (const Transcript::Run& run : turn.runs()) {
    const std::size_t from = std::max({run.begin, begin, turn.said_end()});
    if (is_given_text(run) || from >= run.end) continue;
    for (const std::string_view ending : endings) {
      const std::size_t at = transcript.text_of(run).substr(from - run.begin).rfind(ending);
      if (at != jinja::kNowhere) end = std::max(end.value_or(0), from + at + ending.size());
    }
  }
  return end;
}

// A template may join replies that follow each other into the turn of the first.
std::vector<std::int32_t> hosts_of(const Transcript& transcript, const std::vector<Turn>& turns) {
  std::vector<std::int32_t> hosts(turns.size(), jinja::kNone);
  for (const Transcript::Run& run : transcript.runs) {
    const std::int32_t message = is_given_text(run) ? transcript.sources[run.source].message : jinja::kNone;
    if (message != jinja::kNone && turns[message].empty()) hosts[message] = run.turn;
  }
  return hosts;
}

}  // namespace

std::string_view tail_of(const Transcript& transcript) {
  const auto last = std::find_if(transcript.runs.rbegin(), transcript.runs.rend(), is_given_text);
  return std::string_view(transcript.text).substr(last == transcript.runs.rend() ? 0 : last->end);
}

std::string_view preamble_of(const Transcript& transcript, std::int32_t reply) {
  const Turn turn = Turn::of(transcript, reply);
  if (!turn.says_something()) return {};
  return std::string_view(transcript.text).substr(turn.begin(), turn.said_begin() - turn.begin());
}

Opening find_opening(const Transcript& prompt, const Transcript& chat, std::int32_t reply) {
  const Turn turn = Turn::of(chat, reply);
  if (turn.empty()) return {};
  std::size_t asked = 0;
  for (const Transcript::Run& run : chat.runs) {
    if (is_given_text(run) && run.end <= turn.begin()) asked = run.end;
  }
  const std::string_view between = std::string_view(chat.text).substr(asked, turn.begin() - asked);
  std::string_view opening = tail_of(prompt);
  if (between.starts_with(opening)) return {.lead = std::string(between.substr(opening.size()))};
  opening.remove_prefix(common_start(opening, between).size());
  const std::string_view preamble = preamble_of(chat, reply);
  const std::string_view common = common_start(opening, preamble);
  // The prompt may be the header with something put into it.
  const bool is_within = opening.substr(common.size()).ends_with(preamble.substr(common.size()));
  return {std::string(opening), std::string(is_within ? preamble : common)};
}

const AddedToken* find_ending(const Transcript& transcript, std::int32_t reply, std::string_view inner,
                              const Definition& definition) {
  constexpr std::size_t kLongestClosing = 1024;
  const Turn turn = Turn::of(transcript, reply);
  if (!turn.says_something()) return nullptr;
  const std::string_view of_user = jinja::strip(closing_of(transcript, Turn::of(transcript, reply - 1)));
  const AddedToken* last = nullptr;
  std::string_view rest = jinja::strip(closing_of(transcript, turn)).substr(0, kLongestClosing);
  // Plain text after a reply is a marker that the tokenizer lacks. After a call it may be the call's own.
  const bool may_go_on = rest.empty() || !inner.empty();
  while (!rest.empty()) {
    const AddedToken* token = token_at_start(rest, definition);
    rest.remove_prefix(token ? token->content.size() : 1);
    if (!token || inner.find(token->content) != jinja::kNowhere) continue;
    last = token;
    // What ends the user's turn ends this one too, unless the assistant has a further token of its own.
    const AddedToken* next = token_at_start(rest, definition);
    const bool has_own = next && next->content == rest && next->id != definition.end_of_document;
    if (of_user.ends_with(token->content) && !has_own) break;
  }
  return last || !may_go_on ? last : token_at_start(turn.sequel(), definition);
}

bool is_learned(const Conversation& conversation, std::size_t message) {
  return role_of(conversation, message) == "assistant" &&
         (conversation.is_learned.empty() || conversation.is_learned.at(message));
}

Replies find_replies(const Transcript& transcript, const Conversation& conversation,
                     const ReplyMarkers& markers) {
  std::vector<Turn> turns;
  turns.reserve(conversation.messages.size());
  while (turns.size() < conversation.messages.size())
    turns.emplace_back(transcript, static_cast<std::int32_t>(turns.size()));
  for (std::size_t index = 0; index < transcript.runs.size(); ++index) {
    if (transcript.runs[index].turn != jinja::kNone) turns[transcript.runs[index].turn].add(index);
  }
  const std::vector<std::int32_t> hosts = hosts_of(transcript, turns);

  Replies replies;
  std::vector<Range> ranges;
  const auto mark = [&](std::size_t begin, std::size_t end) {
    if (begin < end) ranges.push_back({static_cast<Index>(begin), static_cast<Index>(end)});
  };
  for (std::size_t message = 0; message < turns.size(); ++message) {
    if (role_of(conversation, message) != "assistant") continue;
    const Turn& turn = turns[message];
    const bool learned = is_learned(conversation, message);
    if (turn.empty() &&
        learned != (hosts[message] != jinja::kNone && is_learned(conversation, hosts[message]))) {
      jinja::fail("the chat template gives message {} no turn of its own; {}", message + 1, kAnotherTemplate);
    }
    if (turn.empty() || !learned) continue;

    const std::string_view before =
        message == 0 ? "system" : std::string_view(role_of(conversation, message - 1));
    const Opening& opening = opening_of(transcript, turn, before, markers);
    if (std::string_view(transcript.text).substr(0, turn.begin()).ends_with(opening.lead))
      mark(turn.begin() - opening.lead.size(), turn.begin());
    const std::size_t begin =
        begin_of_reply(transcript, turn, opening,
                       /*is_first=*/message == 0, /*continues=*/before == "tool" || before == "assistant");
    const std::optional<std::size_t> end = end_of_reply(transcript, turn, begin, markers.endings);
    for (const Transcript::Run& run : turn.runs()) {
      const std::int32_t speaker = is_given_text(run) ? transcript.sources[run.source].message : run.turn;
      if (speaker == jinja::kNone || role_of(conversation, speaker) != "assistant") continue;
      mark(std::max(run.begin, begin), std::min(run.end, end.value_or(run.end)));
    }
    if (end) continue;
    // In some formats, what begins the next turn ends this one.
    const std::string_view sequel = turn.sequel();
    const auto ending =
        std::ranges::find_if(markers.endings, [&](auto each) { return sequel.starts_with(each); });
    if (ending != markers.endings.end()) {
      mark(turn.end(), sequel.data() - transcript.text.data() + ending->size());
    } else if (message + 1 == turns.size() || role_of(conversation, message + 1) != "assistant") {
      replies.all_have_endings = false;
    }
  }

  std::ranges::sort(ranges, {}, &Range::begin);
  for (const Range& range : ranges) {
    if (replies.ranges.empty() || range.begin > replies.ranges.back().end) replies.ranges.push_back(range);
    replies.ranges.back().end = std::max(replies.ranges.back().end, range.end);
  }
  return replies;
}

}  // namespace lockstep::text
