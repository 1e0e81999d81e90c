#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep::infer {

// Turns the bytes of one token after another into pieces of text that can be shown at once. It holds back an
// unfinished character and what may be the start of a stop text. Bytes that are no UTF-8 become U+FFFD.
class TextStream {
 public:
  // `stops` must outlive it. The text ends before the first of them to be completed.
  explicit TextStream(std::span<const std::string> stops) : stops_(stops) {}

  // Returns the text that has become certain.
  std::string add(std::string_view bytes);
  // Returns what was held back.
  std::string finish();

  bool stopped() const { return stopped_; }

 private:
  std::string release(std::size_t count, bool more);

  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace lockstep::infer
