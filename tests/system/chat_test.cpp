// `generate --chat` without a prompt.
#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/file.hpp"
#include "support/endless_run.hpp"
#include "support/model_files.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr const char* kTemplate =
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content + eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}";

std::string digits(std::size_t count) {
  std::string text;
  for (int number = 0; text.size() < count; ++number) text += std::to_string(number * number);
  return text.substr(0, count);
}

// A recorded model that reads bytes, and writes only letters, so that a reply's text has the reply's ids.
class Chat : public ::testing::Test {
 protected:
  void use(const std::string& name, const json& config, const std::string& chat_template = kTemplate) const {
    std::filesystem::remove_all(scratch_ / "model");
    std::filesystem::copy(recorded_model(name), scratch_ / "model");
    for (const auto& [file, content] :
         text::open_tokenizer("bytes")->with_chat_template(chat_template)->hugging_face_files())
      scratch_.write("model/" + file, content);
    patch_json(scratch_ / "model/config.json", config.dump());
    json suppressed = json::array();
    for (int id = 0; id < 257; ++id) {
      if (id < 'a' || id > 'z') suppressed.push_back(id);
    }
    scratch_.write("model/generation_config.json",
                   json{{"suppress_tokens", suppressed}, {"do_sample", true}, {"max_new_tokens", 6}}.dump());
  }

  // `words` are a shell's.
  Process start(const std::string& words, int ranks = 1) const {
    const std::string launcher = ranks > 1 ? fmt::format("{} -n {}", LOCKSTEP_MPIEXEC, ranks) : "";
    return {{"sh", "-c", fmt::format(R"(exec {} "$0" generate model {})", launcher, words), LOCKSTEP_PROGRAM},
            {.directory = scratch_.path()}};
  }
  Outcome chat(const std::string& input, const std::string& options = "--json", int ranks = 1) const {
    scratch_.write("input", input);
    return start("--chat <input " + options, ranks).wait();
  }
  static std::vector<json> lines_of(const std::string& text) {
    std::istringstream stream(text);
    std::vector<json> lines;
    for (std::string line; std::getline(stream, line);) lines.push_back(json::parse(line));
    return lines;
  }
  // What --prompts gives for each of the user's messages, with the `replies` before it.
  std::vector<json> afresh(const Words& said, const std::vector<json>& replies,
                           const std::string& options = "") const {
    json messages = json::array();
    std::string file;
    for (std::size_t turn = 0; turn < said.size(); ++turn) {
      if (turn > 0) messages.push_back({{"role", "assistant"}, {"content", replies.at(turn - 1).at("text")}});
      messages.push_back({{"role", "user"}, {"content", said[turn]}});
      file += json{{"messages", messages}}.dump() + '\n';
    }
    scratch_.write("prompts.jsonl", file);
    return lines_of(start("--prompts prompts.jsonl " + options).wait().out);
  }

  Scratch scratch_;
};

TEST_F(Chat, GivesTheRepliesOfPromptsAndComputesEachTokenOnce) {
  use("llama", {{"max_position_embeddings", 100}});
  const std::string input = "one\r\n\ntwo\\\nlines\nthree";
  const Outcome outcome = chat(input, "--json --system=Be");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<json> replies = lines_of(outcome.out);
  EXPECT_EQ(replies, afresh({"one", "two\nlines", "three"}, replies, "--system=Be"));
  // Five tokens of each earlier reply were decoded.
  EXPECT_THAT(outcome.err,
              HasSubstr(fmt::format("Prompt: {} tokens", replies.at(2).at("prompt_tokens").get<int>() - 10)));
  std::string texts;
  for (const json& reply : replies) texts += reply.at("text").get<std::string>() + '\n';
  EXPECT_EQ(chat(input, "--system=Be", 2).out, texts);
}

TEST_F(Chat, TheCacheServesOnlyWhereItChangesNothing) {
  // It marks the user's last message, and so rewrites the one before.
  const std::string rewriting =
      "{% for m in messages %}{{ m.role[0] }}:{{ '*' if loop.last and m.role == 'user' }}"
      "{{ m.content + eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}";
  const auto longrope = [](int longest_short) -> json {
    return {{"max_position_embeddings", 1000},
            {"rope_scaling",
             {{"rope_type", "longrope"},
              {"original_max_position_embeddings", longest_short},
              {"short_factor", std::vector(5, 1)},
              {"long_factor", std::vector(5, 7)}}}};
  };
  // The second prompt passes 20 tokens and its reply just 40, and the third makes a window's ring wrap.
  const Words said = {"first", "a second one", digits(700), "the fourth", "and the last"};
  for (const auto& [name, config] : std::vector<std::pair<std::string, json>>{
           {"llama", longrope(20)},
           {"llama", longrope(40)},
           {"mistral",
            {{"max_position_embeddings", 40},
             {"sliding_window", nullptr},
             {"rope_parameters", {{"factor", 40}}}}},
           {"mistral",
            {{"max_position_embeddings", 1000}, {"sliding_window", 40}, {"rope_parameters", nullptr}}}}) {
    SCOPED_TRACE(config.dump());
    use(name, config, rewriting);
    const Outcome outcome = chat(fmt::format("{}", fmt::join(said, "\n")), "--json --precision=fp32");
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const std::vector<json> replies = lines_of(outcome.out);
    EXPECT_EQ(replies, afresh(said, replies, "--precision=fp32"));
  }
  // Once the first exchange is forgotten, the system prompt is as before, but the ring has lost it.
  const std::string system = "--system=" + digits(30);
  EXPECT_EQ(lines_of(chat(digits(955) + "\nagain", "--json " + system).out).at(1),
            afresh({"again"}, {}, system).at(0));
}

TEST_F(Chat, AFullContextForgetsTheOldestExchanges) {
  use("llama", {{"max_position_embeddings", 50}});
  const Outcome outcome = chat("a\nb\nc\ndddd\ne\n" + std::string(50, 'f'), "--json", 2);
  const std::vector<json> replies = lines_of(outcome.out);
  ASSERT_EQ(replies.size(), 5);
  EXPECT_EQ(replies[3].at("ending"), "context");
  EXPECT_EQ(replies[4], afresh({"dddd", "e"}, {replies[3]}).at(1));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("the reply reached the end of the context of 50 tokens"),
                                 HasSubstr("goes on without its oldest 3 exchanges"),
                                 HasSubstr("message 6: the prompt has 55 tokens")));
  EXPECT_THAT(chat("\n").err, HasSubstr("the standard input has no message"));
}

TEST_F(Chat, AtATerminalCtrlCStopsAReplyAndCtrlDEnds) {
  use("llama", {{"max_position_embeddings", 200000}});
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  ASSERT_TRUE(terminal >= 0 && ::grantpt(terminal) == 0 && ::unlockpt(terminal) == 0);
  const auto type = [&](std::string_view keys) {
    EXPECT_EQ(::write(terminal, keys.data(), keys.size()), keys.size());
  };
  const auto printed = [&](const char* file) { return read_file(scratch_ / file); };
  for (const char* file : {"out", "err"}) scratch_.write(file, "");
  // No reply would end within the test's patience.
  Process process = start(fmt::format("--chat --tokens=190000 <{} >out 2>err", ::ptsname(terminal)));
  type("\xff\n");
  for (int turn = 0; turn < 2; ++turn) {
    const std::size_t before = printed("out").size();
    type("hello\n");
    await("a reply to begin", [&] { return printed("out").size() > before; });
    ::kill(process.id(), SIGINT);
    await("it to end", [&] { return printed("out").ends_with('\n'); });
  }
  ::kill(process.id(), SIGINT);
  await("a hint", [&] { return printed("err").ends_with("\nCtrl-D ends the chat.\n> "); });
  type("\x04");
  EXPECT_EQ(process.wait().status, 0);
  EXPECT_THAT(printed("err"), HasSubstr("the message is not UTF-8"));
  ::close(terminal);
}

}  // namespace
}  // namespace lockstep::testing
