#include "text/reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"

namespace lockstep::text {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  std::string_view verdict;  // continues "FILE is ..."
};

constexpr std::array kNotText = {
    Signature{"\x1f\x8b"sv, "compressed twice; unpack it with `gunzip`"},
    Signature{"\x28\xb5\x2f\xfd"sv, "compressed; unpack it with `unzstd`"},
    Signature{"\xfd\x37zXZ"sv, "compressed; unpack it with `unxz`"},
    Signature{"BZh91AY&SY"sv, "compressed; unpack it with `bunzip2`"},
    Signature{"PK\x03\x04"sv, "a zip archive or an office document; unpack it, or save it as plain text"},
    Signature{"PAR1\x15"sv, "a Parquet file; export it as JSON Lines"},
    Signature{"%PDF-"sv, "a PDF file; extract its text, for example with `pdftotext`"},
    Signature{"\xff\xfe\0\0"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
    Signature{"\0\0\xfe\xff"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"}};

}  // namespace

Reader::Reader(std::string path) : file_(std::move(path)) {
  std::string bytes = read_bytes();
  for (const auto& [start, verdict] : kNotText) {
    if (bytes.starts_with(start)) throw InputError(fmt::format("{} is {}", file_.path(), verdict));
  }
  if (bytes.starts_with("\xff\xfe")) utf16_.emplace(/*big_endian=*/false);
  if (bytes.starts_with("\xfe\xff")) utf16_.emplace(/*big_endian=*/true);
  decode(std::move(bytes));
  if (piece_.starts_with("\xef\xbb\xbf")) consumed_ = 3;

  // Text may hold a stray zero byte somewhere, but other files have them from the start.
  if (const std::size_t zero = piece_.find('\0'); zero < 4096) {
    throw InputError(fmt::format(
        "{} does not look like text, for byte {} is zero; convert UTF-16 with `iconv -f UTF-16LE -t UTF-8`, "
        "or remove stray zeros with `tr -d '\\0'`",
        file_.path(), zero + 1));
  }
}

std::string_view Reader::peek() {
  while (consumed_ == piece_.size() && !at_end_) decode(read_bytes());
  return std::string_view(piece_).substr(consumed_);
}

std::string_view Reader::next_piece() {
  const std::string_view piece = peek();
  consumed_ += piece.size();
  return piece;
}

bool Reader::next_line(std::string& line) {
  line.clear();
  if (peek().empty()) return false;
  ++line_number_;
  for (std::string_view rest = peek(); !rest.empty(); rest = peek()) {
    const std::string_view part = rest.substr(0, rest.find('\n'));
    if (std::ssize(line) + std::ssize(part) > kLongestLine) {
      throw InputError(fmt::format("{}:{}: the line is longer than {}; give each document a line of its own",
                                   file_.path(), line_number_, format_bytes(kLongestLine)));
    }
    line += part;
    consumed_ += std::min(part.size() + 1, rest.size());
    if (part.size() < rest.size()) break;
  }
  return true;
}

std::string Reader::read_bytes() {
  std::string bytes(kPieceBytes, '\0');
  bytes.resize(file_.read(bytes.data(), kPieceBytes));
  at_end_ = bytes.size() < kPieceBytes;
  return bytes;
}

void Reader::decode(std::string bytes) {
  piece_ = utf16_ ? utf16_->decode(bytes) : std::move(bytes);
  if (utf16_ && utf16_->is_damaged(at_end_))
    throw InputError(
        fmt::format("{} is UTF-16 with half a character in it; save it again, as UTF-8", file_.path()));
  consumed_ = 0;
  unify_line_ends();
}

void Reader::unify_line_ends() {
  if (!after_carriage_return_ && piece_.find('\r') == std::string::npos) return;
  std::size_t kept = 0;
  for (const char letter : piece_) {
    if (letter != '\n' || !after_carriage_return_) piece_[kept++] = letter == '\r' ? '\n' : letter;
    after_carriage_return_ = letter == '\r';
  }
  piece_.resize(kept);
}

}  // namespace lockstep::text
