#include "infer/text_stream.hpp"

#include <algorithm>

#include "text/unicode.hpp"

namespace lockstep::infer {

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
  std::string_view rest = std::string_view(held_).substr(0, count);
  std::string text = text::take_characters(rest, more);
  held_.erase(0, count - rest.size());
  return text;
}

}  // namespace lockstep::infer
