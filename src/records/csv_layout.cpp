#include "records/csv_layout.hpp"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/predicate.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "records/window.hpp"

namespace lockstep::records {
namespace {

constexpr std::string_view kSeparators = ",;\t|";
// A header is short, whatever the file's first line is.
constexpr std::size_t kLongestHeader = 1 << 16;

std::string_view line_at(std::string_view text, std::size_t at) {
  return text.substr(at, text.find('\n', at) - at);
}

// A row as far as it matters here: cut at the separators outside quotes.
struct Sketch {
  std::vector<std::string_view> cells;  // with their quotes
  std::size_t end = 0;                  // behind the line end
};

Sketch sketch_row(std::string_view text, std::size_t begin, char separator) {
  Sketch row;
  bool in_quotes = false;
  for (row.end = begin;; ++row.end) {
    const bool is_over = row.end >= text.size();
    const char letter = is_over ? '\n' : text[row.end];
    if (letter == '"' && text[begin] == '"') in_quotes = !in_quotes;
    if (!is_over && (in_quotes || (letter != separator && letter != '\n'))) continue;
    row.cells.push_back(text.substr(begin, row.end - begin));
    begin = row.end + 1;
    if (letter == '\n') break;
  }
  row.end = std::min(begin, text.size());
  return row;
}

std::string_view name_in(std::string_view cell) {
  cell = trim_name(cell);
  const bool is_quoted = cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"');
  return is_quoted ? trim_name(cell.substr(1, cell.size() - 2)) : cell;
}

Index count_filled(const Sketch& row) {
  return std::ranges::count_if(row.cells, [](std::string_view cell) { return !name_in(cell).empty(); });
}

Index count_used(const Sketch& row, const Options& options) {
  return std::ranges::count_if(row.cells, [&](std::string_view cell) {
    const std::string name(name_in(cell));
    return options.is_used && (options.is_used(name) || options.is_used(boost::to_lower_copy(name)));
  });
}

// The one that gives the most used columns, or else the most columns.
char best_separator(std::string_view text, std::size_t at, char usual, const Options& options) {
  const auto merit = [&](char separator) {
    const Sketch row = sketch_row(text.substr(0, at + kLongestHeader), at, separator);
    return std::tuple(count_used(row, options), row.cells.size(), separator == usual);
  };
  return std::ranges::max(kSeparators, {}, merit);
}

// A sentence may list the word "text" too, but it has spaces after its commas, and the next has other commas.
bool is_header(std::string_view text, std::size_t at, char separator, const Options& options) {
  const Sketch row = sketch_row(text.substr(0, at + kLongestHeader), at, separator);
  const Index used = count_used(row, options);
  if (used == 0 || row.cells.size() < 2) return false;
  const auto is_phrase = [](std::string_view cell) { return name_in(cell).find(' ') != kNone; };
  const auto is_padded = [](std::string_view cell) { return cell.starts_with(' '); };
  const bool has_phrases = std::ranges::any_of(row.cells, is_phrase);
  const bool has_padding = std::ranges::any_of(row.cells, is_padded);
  if (used >= 2 && !has_phrases && (!has_padding || used == count_filled(row))) return true;
  if (has_padding && (has_phrases || used < 2)) return false;
  const std::size_t next = text.find_first_not_of('\n', row.end);
  if (next == kNone) return false;
  const Sketch below = sketch_row(text, next, separator);
  return below.cells.size() == row.cells.size() ||
         (below.end == text.size() && !text.ends_with('\n') && !has_phrases);
}

// Excel's line `sep=;`, which it does not show as a row.
std::optional<CsvLayout> declared_layout(std::string_view text) {
  const std::string_view line = line_at(text, 0);
  const std::string_view word = line.starts_with('"') && line.size() == 7 ? line.substr(1, 5) : line;
  if (word.size() != 5 || !boost::istarts_with(word, "sep=") || word[4] == '"' || word[4] < '\t')
    return std::nullopt;
  return CsvLayout{.separator = word[4], .header = std::min(line.size() + 1, text.size())};
}

// Rows of empty cells are blank too.
void skip_blank_rows(std::string_view text, CsvLayout& layout) {
  while (layout.header < text.size()) {
    const std::string_view line = line_at(text, layout.header);
    if (line.find_first_not_of(" \",;\t|") != kNone) return;
    layout.header = std::min(layout.header + line.size() + 1, text.size());
    ++layout.rows_above;
  }
}

}  // namespace

bool looks_like_table(std::string_view start, const Options& options) {
  if (declared_layout(start)) return true;
  CsvLayout layout;
  skip_blank_rows(start, layout);
  return is_header(start, layout.header, best_separator(start, layout.header, ',', options), options);
}

CsvLayout find_csv_layout(std::string_view start, char usual, const Options& options) {
  const std::optional<CsvLayout> declared = declared_layout(start);
  const auto separator_at = [&](std::size_t at) {
    if (declared) return declared->separator;
    return options.container == Container::tsv ? '\t' : best_separator(start, at, usual, options);
  };
  CsvLayout first = declared.value_or(CsvLayout{});
  skip_blank_rows(start, first);
  const auto row_at = [&](std::size_t at, char separator) {
    return sketch_row(start.substr(0, at + kLongestHeader), at, separator);
  };
  if (const Sketch row = row_at(first.header, usual);
      row.cells.size() == options.headerless_columns.size() && count_used(row, options) < 2) {
    return {usual, first.header, first.rows_above, options.headerless_columns};
  }
  first.separator = separator_at(first.header);
  if (count_used(row_at(first.header, first.separator), options) > 0) return first;

  // Titles and comments may stand above the header. A title fills one cell, and so is no record.
  constexpr int kMostTitles = 10;
  std::vector<std::size_t> titles;
  for (CsvLayout layout = first; titles.size() < kMostTitles && layout.header < start.size();) {
    titles.push_back(layout.header);
    layout.header = std::min(layout.header + line_at(start, layout.header).size() + 1, start.size());
    ++layout.rows_above;
    skip_blank_rows(start, layout);
    layout.separator = separator_at(layout.header);
    const auto is_title = [&](std::size_t at) {
      return start[at] == '#' || count_filled(row_at(at, layout.separator)) == 1;
    };
    if (is_header(start, layout.header, layout.separator, options) && std::ranges::all_of(titles, is_title))
      return layout;
  }
  return first;
}

std::string_view trim_name(std::string_view name) {
  constexpr std::array<std::string_view, 5> kSpaces = {" ", "\t", "\n", "\u00a0", "\ufeff"};
  for (std::size_t size = 0; std::exchange(size, name.size()) != name.size();) {
    for (const std::string_view space : kSpaces) {
      if (name.starts_with(space)) name.remove_prefix(space.size());
      if (name.ends_with(space)) name.remove_suffix(space.size());
    }
  }
  return name;
}

}  // namespace lockstep::records
