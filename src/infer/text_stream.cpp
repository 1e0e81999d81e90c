#include "infer/text_stream.hpp"

#include <algorithm>

namespace lockstep::infer {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  std::size_t length;  // what its first byte announces; 0 if no character begins so
  std::size_t valid;   // how many of its bytes are there and right
};

Character first_character(std::string_view bytes) {
  const auto first = static_cast<unsigned char>(bytes.front());
  if (first < 0x80) return {1, 1};
  if (first < 0xC2 || first > 0xF4) return {0, 1};
  Character character{.length = first < 0xE0 ? 2U : (first < 0xF0 ? 3U : 4U), .valid = 1};
  // The second byte's range rules out overlong forms, surrogates and what lies beyond U+10FFFF.
  unsigned lowest = first == 0xE0 ? 0xA0 : (first == 0xF0 ? 0x90 : 0x80);
  unsigned highest = first == 0xED ? 0x9F : (first == 0xF4 ? 0x8F : 0xBF);
  for (; character.valid < std::min(character.length, bytes.size()); ++character.valid) {
    const auto byte = static_cast<unsigned char>(bytes[character.valid]);
    if (byte < lowest || byte > highest) break;
    lowest = 0x80;
    highest = 0xBF;
  }
  return character;
}

}  // namespace

std::string TextStream::add(std::string_view bytes) {
  // A byte at a time, so that the end does not depend on how tokens divide the text.
  for (const char byte : bytes) {
    held_ += byte;
    std::size_t longest = 0;
    for (const std::string& stop : stops_) {
      if (held_.ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) {
      stopped_ = true;
      held_.resize(held_.size() - longest);
      return finish();
    }
  }
  std::size_t certain = 0;
  const auto begins = [&](const std::string& stop) {
    return stop.starts_with(std::string_view(held_).substr(certain));
  };
  while (certain < held_.size() && std::ranges::none_of(stops_, begins)) ++certain;
  return release(certain, /*more=*/true);
}

std::string TextStream::finish() { return release(held_.size(), /*more=*/false); }

// The whole characters among the first `count` bytes held.
std::string TextStream::release(std::size_t count, bool more) {
  std::string text;
  std::string_view rest = std::string_view(held_).substr(0, count);
  while (!rest.empty()) {
    const auto [length, valid] = first_character(rest);
    if (more && valid < length && valid == rest.size()) break;
    text += valid == length ? rest.substr(0, length) : kReplacement;
    rest.remove_prefix(valid);
  }
  held_.erase(0, count - rest.size());
  return text;
}

}  // namespace lockstep::infer
