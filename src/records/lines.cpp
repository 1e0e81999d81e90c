#include "records/lines.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/quantity.hpp"
#include "records/window_source.hpp"

namespace lockstep::records {
namespace {

class PlainText : public WindowSource {
 public:
  explicit PlainText(Window text) : WindowSource(std::move(text), Container::text) {}

  std::optional<Batch> next() override {
    const std::string_view text = window().fill(kBatchBytes);
    if (text.empty()) return std::nullopt;
    std::size_t cut = std::min(text.size(), kBatchBytes);
    while (cut < text.size() && (text[cut] & 0xc0) == 0x80) ++cut;  // to the end of a character
    Batch batch{.first_row = line_, .text = window().take(cut)};
    text::require_valid(batch.text, window().path(), line_, window().encoding(), window().feed().remedy());
    line_ += text::count_line_ends(batch.text);
    return batch;
  }

 private:
  Index line_ = 1;
};

class JsonLines : public WindowSource {
 public:
  using WindowSource::WindowSource;

  std::optional<Batch> next() override {
    if (std::exchange(is_in_bad_line_, false)) skip_line();
    if (window().fill(kBatchBytes).empty()) return std::nullopt;
    while (window().text().find('\n') == kNone && window().grow()) continue;
    window().end_last_line();

    std::string_view text = window().text();
    const std::size_t first_end = text.find('\n');
    if (first_end > kLongestRow) {
      return bad_line(
          fmt::format("the row is longer than {}; divide it, and give each record a line of its own",
                      format_bytes(kLongestRow)));
    }
    text = text.substr(0, std::max(kBatchBytes, first_end + 1));
    text = text.substr(0, text.find(text::kInvalidByte));
    if (text.size() <= first_end) return bad_line(window().invalid_text());

    Batch batch{.first_row = line_, .text = window().take(text.rfind('\n') + 1)};
    for (std::size_t at = 0; at < batch.text.size(); at = batch.text.find('\n', at) + 1, ++line_) {
      // Files that were joined keep their byte-order marks.
      if (std::string_view(batch.text).substr(at).starts_with("\ufeff")) batch.text.replace(at, 3, 3, ' ');
    }
    return batch;
  }

 private:
  // The line is skipped only if reading goes on, since it may be endless.
  Batch bad_line(std::string problem) {
    is_in_bad_line_ = true;
    return {.first_row = line_++, .problem = std::move(problem)};
  }

  void skip_line() {
    for (std::string_view text; !(text = window().fill(1)).empty();) {
      const std::size_t end = text.find('\n');
      window().skip(end == kNone ? text.size() : end + 1);
      if (end != kNone) return;
    }
  }

  Index line_ = 1;
  bool is_in_bad_line_ = false;
};

}  // namespace

std::unique_ptr<Source> read_plain_text(Window window) {
  return std::make_unique<PlainText>(std::move(window));
}

std::unique_ptr<Source> read_json_lines(Window window, Container container) {
  return std::make_unique<JsonLines>(std::move(window), container);
}

}  // namespace lockstep::records
