#include "text/normalizer.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "text/encoding.hpp"

namespace lockstep::text {
namespace {

constexpr std::int32_t kUnknownCode = -1;
// NFKD can make a character 11 times as long. Without a limit, steps could double a text again and again.
constexpr std::size_t kMostGrowth = 64;

Segment normalized(Form form, const Segment& segment, Rewriter& rewriter) {
  const std::string_view text = segment.text;
  std::string storage;
  const std::string_view whole = to_form(form, text, storage);
  if (whole.data() == text.data()) return segment;
  rewriter.start(segment);
  // As far as the origin matters, each character with its marks is done on its own.
  std::string part;
  std::size_t begin = 0;
  while (begin < text.size() && (segment.marks != nullptr || begin < segment.lead)) {
    std::size_t end = begin + character_at(text, begin).bytes;
    while (end < text.size() && !has_boundary_before(form, character_at(text, end).code))
      take_code(text, end);
    const std::string_view normal = to_form(form, text.substr(begin, end - begin), part);
    if (normal == text.substr(begin, end - begin)) {
      rewriter.keep(begin, end);
    } else {
      rewriter.put(normal, begin);
    }
    begin = end;
  }
  if (begin < text.size())
    rewriter.put(whole.substr(std::min(whole.size(), rewriter.result().text.size())), begin);
  return rewriter.result();
}

Segment normalized(Lowercase /*step*/, const Segment& segment, Rewriter& rewriter) {
  rewriter.start(segment);
  std::size_t kept = 0;
  for (std::size_t at = 0; at < segment.text.size();) {
    const std::size_t begin = at;
    const std::int32_t code = take_code(segment.text, at);
    if (code < 'A' || (code > 'Z' && code < 128)) continue;
    rewriter.keep(kept, begin);
    rewriter.put(lower_case_of(code), begin);
    kept = at;
  }
  rewriter.keep(kept, segment.text.size());
  return rewriter.result();
}

Segment normalized(StripSpaces step, const Segment& segment, Rewriter& /*rewriter*/) {
  const std::size_t end =
      step.right ? skip_spaces_back(segment.text, segment.text.size()) : segment.text.size();
  return segment.slice(step.left && !segment.continues ? skip_spaces(segment.text.substr(0, end), 0) : 0,
                       end);
}

Segment normalized(const Prepend& step, const Segment& segment, Rewriter& rewriter) {
  if (segment.continues) return segment;
  rewriter.start(segment);
  rewriter.put(step.prefix, 0);
  rewriter.keep(0, segment.text.size());
  return rewriter.result();
}

Segment normalized(const Replace& step, const Segment& segment, Rewriter& rewriter) {
  return replaced(step, segment, rewriter);
}

bool is_space_code(std::int32_t code) {
  std::string text;
  append_character(text, code);
  return character_at(text, 0).kind == Kind::space;
}

template <class Change>
bool change_each(Cut& cut, Change change) {
  cut = {change(cut.before), change(cut.after), cut.next < 0 ? kUnknownCode : change(cut.next)};
  return cut.before >= 0 && cut.after >= 0;
}

bool carried(Form form, Cut& cut) {
  const bool keeps =
      is_starter(form, cut.before) && is_starter(form, cut.after) && is_starter(form, cut.next);
  if (form == Form::nfc || form == Form::nfkc) cut.next = kUnknownCode;  // a mark may yet join it
  return keeps;
}

bool carried(Lowercase /*step*/, Cut& cut) {
  return change_each(cut, [](std::int32_t code) { return only_code_of(lower_case_of(code)); });
}

bool carried(StripSpaces /*step*/, Cut& cut) { return !is_space_code(cut.before); }

bool carried(const Prepend& /*step*/, Cut& /*cut*/) { return true; }

bool carried(const Replace& step, Cut& cut) {
  const std::int32_t content = step.pattern.is_class() ? only_code_of(step.content) : kUnknownCode;
  return change_each(cut, [&](std::int32_t code) { return step.pattern.may_hold(code) ? content : code; });
}

}  // namespace

Segment replaced(const Replace& step, const Segment& segment, Rewriter& rewriter) {
  Search search(step.pattern);
  search.start(segment.text);
  std::optional<Match> match = search.next();
  if (!match) return segment;
  rewriter.start(segment);
  if (const std::optional<char> byte = step.pattern.only_byte()) {
    rewriter.keep_replacing(*byte, step.content);
    return rewriter.result();
  }
  std::size_t kept = 0;
  for (; match; match = search.next()) {
    rewriter.keep(kept, match->begin);
    rewriter.put(step.content, std::max<std::size_t>(match->end, 1) - 1);
    kept = match->end;
  }
  rewriter.keep(kept, segment.text.size());
  return rewriter.result();
}

Segment Normalizer::apply(Segment segment) {
  const std::size_t longest = kMostGrowth * (segment.text.size() + 1);
  for (std::size_t at = 0; at < steps_.size() && !segment.text.empty(); ++at) {
    segment =
        std::visit([&](const auto& step) { return normalized(step, segment, rewriters_[at]); }, steps_[at]);
    if (segment.text.size() > longest)
      throw InputError(
          fmt::format("the tokenizer's normalizer makes a text over {} times as long", kMostGrowth));
  }
  return segment;
}

bool carry_cut(std::span<const Normalization> steps, Cut& cut) {
  return std::ranges::all_of(steps, [&](const Normalization& any) {
    return std::visit([&](const auto& step) { return carried(step, cut); }, any);
  });
}

bool changes_starts(std::span<const Normalization> steps) {
  return std::ranges::any_of(steps, [](const Normalization& step) {
    return std::holds_alternative<StripSpaces>(step) || std::holds_alternative<Prepend>(step);
  });
}

}  // namespace lockstep::text
