#include "text/unicode.hpp"

#include <fmt/core.h>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "text/encoding.hpp"

namespace lockstep::text {
namespace {

// ICU puts a run of marks in order by insertion, in quadratic time.
constexpr int kMostMarks = 1024;

void check(UErrorCode status) {
  if (U_FAILURE(status) != 0) throw std::runtime_error(fmt::format("ICU failed: {}", u_errorName(status)));
}

// Hugging Face's tokenizers normalise by the tables of Unicode 9, and models have learned what that gives.
class Forms {
 public:
  Forms()
      : known_(u"[:age=9.0:]", status_),
        current_{icu::Normalizer2::getNFCInstance(status_), icu::Normalizer2::getNFDInstance(status_),
                 icu::Normalizer2::getNFKCInstance(status_), icu::Normalizer2::getNFKDInstance(status_)} {
    check(status_);
    known_.freeze();
  }

  const icu::Normalizer2& current(Form form) const { return *current_[static_cast<int>(form)]; }
  icu::FilteredNormalizer2 of_unicode_9(Form form) const { return {current(form), known_}; }

 private:
  UErrorCode status_ = U_ZERO_ERROR;
  icu::UnicodeSet known_;
  std::array<const icu::Normalizer2*, 4> current_;
};

const Forms& forms() {
  static const Forms instance;
  return instance;
}

void limit_marks(Form form, std::string_view text) {
  int marks = 0;
  for (std::size_t at = 0; at < text.size();) {
    marks = has_boundary_before(form, take_code(text, at)) ? 0 : marks + 1;
    if (marks > kMostMarks) {
      throw InputError(fmt::format("over {} combining marks follow one another; remove them", kMostMarks));
    }
  }
}

// A negative code comes with the length of the longest run that could begin a character, or 1.
std::pair<UChar32, std::size_t> decode_first(std::string_view text) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(text.data());
  const auto available = static_cast<std::int32_t>(std::min<std::size_t>(text.size(), U8_MAX_LENGTH));
  std::int32_t length = 0;
  UChar32 code = 0;
  U8_NEXT(bytes, length, available, code);  // NOLINT(bugprone-inc-dec-in-conditions): ICU's macro
  return {code, length};
}

Kind kind_of(UChar32 code) {
  const std::uint32_t category = U_GET_GC_MASK(code);
  if ((category & U_GC_L_MASK) != 0) return Kind::letter;
  if ((category & U_GC_N_MASK) != 0) return Kind::number;
  return u_isUWhiteSpace(code) != 0 ? Kind::space : Kind::other;
}

}  // namespace

std::string take_characters(std::string_view& bytes, bool more) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, length] = decode_first(bytes);
    if (code < 0 && more && length == bytes.size() && U8_IS_LEAD(bytes.front())) break;
    text += code < 0 ? "\uFFFD" : bytes.substr(0, length);
    bytes.remove_prefix(length);
  }
  return text;
}

Character wide_character_at(std::string_view text, std::size_t at) {
  std::size_t end = at;
  const std::int32_t code = take_code(text, end);
  if (code < 0) return {code, 1, Kind::other};
  static const std::vector<Kind> kKinds = [] {
    std::vector<Kind> kinds(1 << 16);
    for (UChar32 each = 0; each < std::ssize(kinds); ++each) kinds[each] = kind_of(each);
    return kinds;
  }();
  return {code, static_cast<std::uint8_t>(end - at),
          code < std::ssize(kKinds) ? kKinds[code] : kind_of(code)};
}

bool is_utf8(std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size();) {
    if (take_code(bytes, at) < 0) return false;
  }
  return true;
}

std::pair<std::int32_t, std::int32_t> wide_code_at(std::string_view text, std::size_t at) {
  const auto [code, length] = decode_first(text.substr(at));
  return {code, code < 0 ? 1 : static_cast<std::int32_t>(length)};
}

Character character_before(std::string_view text, std::size_t end) {
  std::size_t at = end - 1;
  while (at > 0 && end - at < U8_MAX_LENGTH && is_continuation(text[at])) --at;
  const Character character = character_at(text.substr(0, end), at);
  return at + character.bytes == end ? character : Character{U_SENTINEL, 1, Kind::other};
}

std::int32_t only_code_of(std::string_view text) {
  std::size_t end = 0;
  const std::int32_t code = text.empty() ? U_SENTINEL : take_code(text, end);
  return end == text.size() ? code : U_SENTINEL;
}

std::size_t skip_spaces(std::string_view text, std::size_t at) {
  while (at < text.size() && character_at(text, at).kind == Kind::space) at += character_at(text, at).bytes;
  return at;
}

std::size_t skip_spaces_back(std::string_view text, std::size_t at) {
  while (at > 0 && character_before(text, at).kind == Kind::space) at -= character_before(text, at).bytes;
  return at;
}

bool is_word_character(std::int32_t code) {
  return code >= 0 && (u_isUAlphabetic(code) != 0 || u_hasBinaryProperty(code, UCHAR_JOIN_CONTROL) != 0 ||
                       (U_GET_GC_MASK(code) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0);
}

bool is_mark(std::int32_t code) { return code >= 128 && (U_GET_GC_MASK(code) & U_GC_M_MASK) != 0; }

Case case_of(std::int32_t code) {
  if (code < 128) return code >= 'a' ? Case::lower : Case::upper;
  const std::uint32_t category = U_GET_GC_MASK(code);
  if ((category & U_GC_LC_MASK) == 0) return Case::neither;
  return category == U_GC_LL_MASK ? Case::lower : Case::upper;
}

std::string lower_case_of(std::int32_t code) {
  if (code == 0x130) return "i\u0307";  // the only one that becomes two
  std::string lower;
  append_character(lower, u_tolower(code));
  return lower;
}

std::string_view to_form(Form form, std::string_view text, std::string& storage) {
  const icu::StringPiece piece(text.data(), static_cast<std::int32_t>(text.size()));
  UErrorCode status = U_ZERO_ERROR;
  if (forms().current(form).isNormalizedUTF8(piece, status) != 0) return text;
  limit_marks(form, text);
  storage.clear();
  icu::StringByteSink<std::string> sink(&storage);
  forms().of_unicode_9(form).normalizeUTF8(0, piece, sink, nullptr, status);
  check(status);
  return storage;
}

bool has_boundary_before(Form form, std::int32_t code) {
  return code < 128 || forms().current(form).hasBoundaryBefore(code) != 0;
}

bool is_starter(Form form, std::int32_t code) {
  constexpr std::array kQuickChecks = {UCHAR_NFC_QUICK_CHECK, UCHAR_NFD_QUICK_CHECK, UCHAR_NFKC_QUICK_CHECK,
                                       UCHAR_NFKD_QUICK_CHECK};
  return code >= 0 && u_getCombiningClass(code) == 0 &&
         u_getIntPropertyValue(code, kQuickChecks[static_cast<int>(form)]) == UNORM_YES;
}

}  // namespace lockstep::text
