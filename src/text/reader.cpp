#include "text/reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/signatures.hpp"

namespace lockstep::text {

Reader::Reader(std::string path) : file_(std::move(path)) { read_piece(); }

std::string_view Reader::peek() {
  while (consumed_ == piece_.size() && !at_end_) read_piece();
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

void Reader::read_piece() {
  const std::string bytes = file_.read(kPieceBytes);
  at_end_ = bytes.size() < kPieceBytes;
  const bool is_first = !transcoder_;
  if (is_first) {
    refuse_other_kinds(bytes, path());
    transcoder_.emplace(bytes, "");
  }
  first_line_of_piece_ += count_line_ends(piece_);
  piece_.clear();
  consumed_ = 0;
  transcoder_->append(bytes, at_end_, piece_);
  if (is_first) refuse_zeros(piece_, path(), "save it as UTF-8");
  require_valid(piece_, path(), first_line_of_piece_, transcoder_->encoding());
}

std::string read_text(const std::string& path, Index most_bytes) {
  std::string text;
  std::error_code is_no_file;
  if (const std::uintmax_t bytes = std::filesystem::file_size(path, is_no_file); !is_no_file)
    text.reserve(std::min<std::uintmax_t>(bytes, most_bytes));
  for (Reader reader(path); !reader.peek().empty();) {
    text += reader.next_piece();
    if (std::ssize(text) > most_bytes)
      throw InputError(fmt::format("{} is over {}, which no such file is; check the path", path,
                                   format_bytes(most_bytes)));
  }
  return text;
}

}  // namespace lockstep::text
