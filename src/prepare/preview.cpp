#include "prepare/preview.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "core/quantity.hpp"
#include "text/unicode.hpp"

namespace lockstep::prepare {
namespace {

constexpr std::size_t kShownAtEachEnd = 300;  // bytes of a span
constexpr int kMostSpans = 13;

std::string escaped(std::string_view text) {
  std::string shown;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const bool is_c1 =
        byte == 0xc2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xa0;
    if (byte == '\n') {
      shown += "\n  | ";
    } else if (is_c1 || (byte < ' ' && byte != '\t') || byte == 0x7f) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[is_c1 ? ++at : at]));
    } else {
      shown += text[at];
    }
  }
  return shown;
}

std::string shortened(std::string_view text) {
  if (text.size() < 3 * kShownAtEachEnd) return escaped(text);
  std::size_t head = kShownAtEachEnd;
  std::size_t tail = text.size() - kShownAtEachEnd;
  while (head < tail && text::is_continuation(text[head])) ++head;
  while (tail < text.size() && text::is_continuation(text[tail])) ++tail;
  return fmt::format("{} [... {} ...] {}", escaped(text.substr(0, head)),
                     format_bytes(static_cast<Index>(tail - head)), escaped(text.substr(tail)));
}

}  // namespace

std::string preview(const text::Tokenizer& tokenizer, std::span<const std::int32_t> ids,
                    std::span<const std::uint8_t> mask) {
  if (ids.empty()) return "";
  std::string shown = "  | ";
  std::size_t at = 0;
  for (int span = 0; span < kMostSpans && at < ids.size(); ++span) {
    const bool is_learned = !mask.empty() && mask[at] == 1;
    std::string text;
    for (; at < ids.size() && (mask.empty() || (mask[at] == 1) == is_learned); ++at)
      text += tokenizer.decode(ids[at]);
    shown += is_learned ? "⟦" + shortened(text) + "⟧" : shortened(text);
  }
  if (at < ids.size())
    shown += fmt::format(" [... {}]", counted(static_cast<Index>(ids.size() - at), "more token"));
  if (shown.ends_with("\n  | ")) shown.resize(shown.size() - 5);
  return shown;
}

}  // namespace lockstep::prepare
