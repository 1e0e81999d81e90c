#include "text/encoding.hpp"

#include <fmt/core.h>
#include <unicode/ucnv.h>
#include <unicode/ucnv_cb.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "core/error.hpp"

namespace lockstep::text {
namespace {

std::string encoding_of(std::string_view start, const std::string& given) {
  UErrorCode status = U_ZERO_ERROR;
  const std::string first(start.substr(0, 8));
  const char* marked =
      ucnv_detectUnicodeSignature(first.data(), static_cast<std::int32_t>(first.size()), nullptr, &status);
  return marked != nullptr ? marked : given.empty() ? "UTF-8" : given;
}

UConverter* open_converter(const std::string& encoding) {
  UErrorCode status = U_ZERO_ERROR;
  UConverter* converter = ucnv_open(encoding.c_str(), &status);
  if (U_FAILURE(status)) {
    throw InputError(fmt::format(
        "{} is not a known encoding; use a name such as UTF-8, UTF-16LE, windows-1252, GB18030 or Shift_JIS",
        encoding));
  }
  return converter;
}

// Half a surrogate pair, which UTF-8 cannot hold, so that the other converter puts its substitute there. A
// character follows, since that converter holds back a half that comes last, and may then lose it.
void mark_invalid(const void* /*context*/, UConverterToUnicodeArgs* arguments, const char* /*bytes*/,
                  std::int32_t /*count*/, UConverterCallbackReason reason, UErrorCode* status) {
  if (reason > UCNV_IRREGULAR) return;
  constexpr std::array<UChar, 2> kMark = {0xdfff, 0xfffd};
  *status = U_ZERO_ERROR;
  ucnv_cbToUWriteUChars(arguments, kMark.data(), kMark.size(), 0, status);
}

}  // namespace

Transcoder::Transcoder(std::string_view start, const std::string& encoding)
    : encoding_(encoding_of(start, encoding)),
      from_(open_converter(encoding_), ucnv_close),
      to_(open_converter("UTF-8"), ucnv_close) {
  UErrorCode status = U_ZERO_ERROR;
  ucnv_setToUCallBack(from_.get(), mark_invalid, nullptr, nullptr, nullptr, &status);
  ucnv_setSubstChars(to_.get(), &kInvalidByte, 1, &status);
}

void Transcoder::append(std::string_view bytes, bool is_last, std::string& text) {
  const std::size_t old_size = text.size();
  const char* source = bytes.empty() ? "" : bytes.data();
  const char* const source_end = source + bytes.size();
  UChar* pivot_source = pivot_.data() + in_pivot_.begin;
  UChar* pivot_target = pivot_.data() + in_pivot_.end;
  for (UErrorCode status = U_BUFFER_OVERFLOW_ERROR; U_FAILURE(status);) {
    if (status != U_BUFFER_OVERFLOW_ERROR)
      throw std::runtime_error(fmt::format("ICU: {}", u_errorName(status)));
    const std::size_t written = text.size();
    text.resize(written + (source_end - source) + pivot_.size());
    char* target = text.data() + written;
    status = U_ZERO_ERROR;
    ucnv_convertEx(to_.get(), from_.get(), &target, text.data() + text.size(), &source, source_end,
                   pivot_.data(), &pivot_source, &pivot_target, pivot_.data() + pivot_.size(), /*reset=*/0,
                   static_cast<UBool>(is_last), &status);
    text.resize(target - text.data());
  }
  in_pivot_ = {pivot_source - pivot_.data(), pivot_target - pivot_.data()};

  if (at_start_ && text.size() > old_size) {
    at_start_ = false;
    if (text.compare(old_size, 3, "\ufeff") == 0) text.erase(old_size, 3);
  }
  unify_line_ends(text, old_size);
}

void Transcoder::unify_line_ends(std::string& text, std::size_t from) {
  std::size_t kept = from;
  for (std::size_t at = from; at < text.size();) {
    if (after_carriage_return_ && text[at] == '\n') ++at;
    const std::size_t end = std::min(text.find('\r', at), text.size());
    if (kept < at) std::memmove(&text[kept], &text[at], end - at);
    kept += end - at;
    after_carriage_return_ = end < text.size();
    if (after_carriage_return_) text[kept++] = '\n';
    at = end + 1;
  }
  text.resize(kept);
}

std::string to_text(std::string_view bytes, const std::string& file_name) {
  Transcoder transcoder(bytes, "");
  std::string text;
  transcoder.append(bytes, /*is_last=*/true, text);
  require_valid(text, file_name, 1, transcoder.encoding());
  return text;
}

void require_valid(std::string_view text, const std::string& file_name, Index first_line,
                   const std::string& encoding, std::string_view remedy) {
  const std::size_t invalid = text.find(kInvalidByte);
  if (invalid == std::string_view::npos) return;
  throw InputError(fmt::format("{}:{}: the text is not valid {}; {}", file_name,
                               first_line + count_line_ends(text.substr(0, invalid)), encoding, remedy));
}

Index count_line_ends(std::string_view text) {
  Index count = 0;
  for (std::size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1)) ++count;
  return count;
}

std::size_t length_of_first_character(std::string_view text) {
  if (text.empty()) return 0;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(text.data());
  const auto available = static_cast<std::int32_t>(std::min<std::size_t>(text.size(), U8_MAX_LENGTH));
  std::int32_t length = 0;
  UChar32 code = 0;
  U8_NEXT(bytes, length, available, code);
  return code < 0 ? 0 : length;
}

void append_character(std::string& text, char32_t code) {
  std::array<char, U8_MAX_LENGTH> bytes{};
  std::size_t length = 0;
  U8_APPEND_UNSAFE(bytes, length, code);
  text.append(bytes.data(), length);
}

}  // namespace lockstep::text
