#include "infer/reply_line.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep::infer {
namespace {

// A token may be a part of a character.
std::string as_json(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

// The fewest digits that give the float back, and always those of a real number, so that a table's reader
// gives the column one type.
std::string as_json(float logprob) {
  std::string digits = fmt::format("{}", logprob);
  if (!std::isfinite(logprob)) return "null";
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string logprob_fields(const text::Tokenizer& tokenizer, const Reply& reply) {
  std::vector<std::string> chosen, tops;
  for (const Logprobs& place : reply.logprobs) {
    chosen.push_back(as_json(place.chosen));
    std::vector<std::string> top;
    top.reserve(place.top.size());
    for (const auto& [id, logprob] : place.top) {
      top.push_back(fmt::format(R"({{"id": {}, "token": {}, "logprob": {}}})", id,
                                as_json(tokenizer.decode(id)), as_json(logprob)));
    }
    tops.push_back(fmt::format("[{}]", fmt::join(top, ", ")));
  }
  return fmt::format(R"(, "logprobs": [{}], "top_logprobs": [{}])", fmt::join(chosen, ", "),
                     fmt::join(tops, ", "));
}

std::string fields_of(const Prompting& prompting, const Request& request, const Reply& reply,
                      Index prompt_tokens) {
  constexpr std::array kEndings = {"stop", "length", "context", "interrupted", "error"};
  return fmt::format(R"({}"text": {}, "ending": "{}", "prompt_tokens": {}, "ids": [{}]{})",
                     prompting.samples ? fmt::format(R"("sample": {}, )", request.sample) : "",
                     as_json(reply.text), kEndings[static_cast<int>(reply.ending)], prompt_tokens,
                     fmt::join(reply.ids, ", "),
                     request.logprobs ? logprob_fields(prompting.tokenizer, reply) : "");
}

}  // namespace

std::string reply_line(const Prompting& prompting, const Request& request, const Reply& reply,
                       std::string_view columns) {
  return fmt::format("{{{}{}}}\n", columns, fields_of(prompting, request, reply, std::ssize(request.prompt)));
}

std::string error_line(const Prompting& prompting, const Prompt& prompt) {
  return fmt::format("{{{}{}, \"error\": {}}}\n", prompt.columns,
                     fields_of(prompting, prompt.request, {.ending = Ending::error}, prompt.tokens),
                     as_json(prompt.error));
}

// Nothing else can spell this: a string escapes its quotes, and a copied object has no spaces.
bool is_error_line(std::string_view line) {
  return line.find(R"(, "ending": "error", )") != std::string_view::npos;
}

bool is_field_of_reply(std::string_view name) {
  constexpr auto kFields = std::to_array<std::string_view>(
      {"sample", "text", "ending", "prompt_tokens", "ids", "logprobs", "top_logprobs", "error"});
  return std::ranges::count(kFields, name) > 0;
}

}  // namespace lockstep::infer
