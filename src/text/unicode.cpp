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

#include "core/error.hpp"

namespace lockstep::text {
namespace {

// ICU puts a run of marks in order by insertion, in quadratic time.
constexpr int kMostMarks = 1024;

void check(UErrorCode status) {
  if (U_FAILURE(status) != 0) throw std::runtime_error(fmt::format("ICU failed: {}", u_errorName(status)));
}

// Hugging Face's tokenizers normalise by the tables of Unicode 9, and models have learned what that gives.
class Nfc {
 public:
  Nfc() : known_(u"[:age=9.0:]", status_), current_(icu::Normalizer2::getNFCInstance(status_)) {
    check(status_);
    known_.freeze();
  }

  const icu::Normalizer2& current() const { return *current_; }
  icu::FilteredNormalizer2 of_unicode_9() const { return {*current_, known_}; }

 private:
  UErrorCode status_ = U_ZERO_ERROR;
  icu::UnicodeSet known_;
  const icu::Normalizer2* current_;
};

const Nfc& nfc() {
  static const Nfc instance;
  return instance;
}

void limit_marks(std::string_view text) {
  int marks = 0;
  for (std::size_t at = 0; at < text.size();) {
    const Character character = character_at(text, at);
    at += character.bytes;
    marks = character.code < 0 || nfc().current().hasBoundaryBefore(character.code) != 0 ? 0 : marks + 1;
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
  const auto [code, length] = decode_first(text.substr(at));
  if (code < 0) return {code, 1, Kind::other};

  const std::uint32_t category = U_GET_GC_MASK(code);
  Kind kind = Kind::other;
  if ((category & U_GC_L_MASK) != 0) {
    kind = Kind::letter;
  } else if ((category & U_GC_N_MASK) != 0) {
    kind = Kind::number;
  } else if (u_isUWhiteSpace(code) != 0) {
    kind = Kind::space;
  }
  return {code, static_cast<std::uint8_t>(length), kind};
}

std::string_view to_nfc(std::string_view text, std::string& storage) {
  const icu::StringPiece piece(text.data(), static_cast<std::int32_t>(text.size()));
  UErrorCode status = U_ZERO_ERROR;
  if (nfc().current().isNormalizedUTF8(piece, status) != 0) return text;
  limit_marks(text);
  storage.clear();
  icu::StringByteSink<std::string> sink(&storage);
  nfc().of_unicode_9().normalizeUTF8(0, piece, sink, nullptr, status);
  check(status);
  return storage;
}

bool is_nfc_starter(std::int32_t code) {
  if (code < 128) return true;
  return u_getCombiningClass(code) == 0 && u_getIntPropertyValue(code, UCHAR_NFC_QUICK_CHECK) == UNORM_YES;
}

}  // namespace lockstep::text
