#include "records/csv.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "records/arrow_module.hpp"
#include "records/json_string.hpp"
#include "records/row_source.hpp"

namespace lockstep::records {
namespace {

// Whether each quoted cell ends at its closing quote. Arrow would read `"No," she said` without its quotes.
bool is_well_quoted(std::string_view row, const std::vector<Cell>& cells, char separator) {
  std::size_t at = 0;
  for (const Cell& cell : cells) {
    if (cell.is_quoted) {
      do {
        at = row.find('"', at + 1) + 1;
      } while (row[at] == '"');
      if (row[at] != separator && row[at] != '\n') return false;
    } else {
      at += cell.text.size();
    }
    ++at;
  }
  return true;
}

bool has_padding(const Cell& cell) { return !cell.is_quoted && cell.text.starts_with(' '); }

// Spreadsheets and pandas quote the cells of a TSV file as in CSV. Other programs do not quote at all, and
// keep tabs and line ends out of the cells. `text` begins with a row, and `parser` is one for quoted cells.
bool has_literal_quotes(std::string_view text, bool is_whole, std::size_t columns, CsvParser& parser) {
  text = text.substr(0, text.rfind('\n') + 1);
  for (std::size_t at = 0; at < text.size(); at = text.find('\n', at) + 1) {
    const std::string_view line = text.substr(at, text.find('\n', at) - at);
    if (!line.empty() && std::cmp_not_equal(std::ranges::count(line, '\t') + 1, columns)) return false;
  }
  bool has_bare_quote = false;
  bool has_doubled_quote = false;
  std::vector<Cell> cells;
  for (std::size_t length = 0; !text.empty(); text.remove_prefix(length)) {
    length = parser.split_row(text, cells);
    if (length == 0 && !is_whole && text.size() < kBatchBytes) break;
    if (length == 0 || (length > 1 && cells.size() != columns) || !is_well_quoted(text, cells, '\t'))
      return true;
    for (const Cell& cell : cells)
      (cell.is_quoted ? has_doubled_quote : has_bare_quote) |= cell.text.find('"') != kNone;
  }
  return has_bare_quote && !has_doubled_quote;
}

class Csv : public RowSource {
 public:
  Csv(Window text, const CsvLayout& layout)
      : RowSource(std::move(text), layout.container(), layout.rows_above + 1),
        arrow_(load_arrow(window().path(), container())),
        separator_(layout.separator),
        parser_(arrow_.make_csv_parser(separator_, /*has_quoting=*/true)),
        is_quoting_known_(separator_ != '\t') {
    window().skip(layout.header);
    columns_ = layout.columns.size();
    for (const std::string& name : layout.columns) append_json_string(keys_.emplace_back(), name);
    if (columns_ > 0) return;
    header_ = next_row();
    read_header();
    pass_row();
  }

  std::vector<std::string> unread_columns() const override {
    std::vector<std::string> names;
    names.reserve(filled_without_name_.size());
    for (const std::size_t column : filled_without_name_)
      names.push_back(fmt::format("unnamed column {}", column + 1));
    return names;
  }

 private:
  static constexpr std::size_t kLeastShown = 4096;

  void read_header() {
    if (header_.find(text::kInvalidByte) != kNone) fail(window().invalid_text());
    columns_ = cells_.size();
    is_padded_ = columns_ > 1 && std::all_of(cells_.begin() + 1, cells_.end(), has_padding);
    std::set<std::string_view> names;
    for (const Cell& cell : cells_) {
      std::string_view name = trim_name(cell.text);
      // After a space, as in `"a", "b"`, the quotes stay.
      if (name.size() > 2 && name.starts_with('"') && name.ends_with('"'))
        name = name.substr(1, name.size() - 2);
      keys_.emplace_back();
      if (name.empty()) continue;
      append_json_string(keys_.back(), name);
      if (!names.insert(name).second)
        fail(fmt::format("two columns are named {:.100}; rename or remove one", keys_.back()));
    }
    while (!keys_.empty() && keys_.back().empty()) keys_.pop_back();
  }

  bool append_row(std::string& rows) override {
    const std::string_view written = next_row();
    if (written.empty()) return false;
    // Files that were joined repeat their header.
    if (written.ends_with(header_) && trim_name(written.substr(0, written.size() - header_.size())).empty())
      return true;
    const auto is_blank = [](const Cell& cell) { return cell.text.find_first_not_of(" \t") == kNone; };
    if (std::ranges::all_of(cells_, is_blank)) return true;

    if (written.find(text::kInvalidByte) != kNone) {
      refuse_row(window().invalid_text());
    } else if (!is_well_quoted(written, cells_, separator_)) {
      refuse_row(
          "text follows the quote that closes a cell; put the whole cell in quotes, and double those within "
          "it");
    } else if (is_padded_ && !remove_padding()) {
      refuse_row("a space stands between a separator and a quote; remove the spaces after the separators");
    } else if (cells_.size() < keys_.size() ||
               !std::all_of(cells_.begin() + std::ssize(keys_), cells_.end(), is_blank)) {
      refuse_row(fmt::format("the row has {}, and the {} {}; {}", counted(std::ssize(cells_), "cell"),
                             header_.empty() ? "first" : "header", keys_.size(),
                             cells_.size() < keys_.size()
                                 ? "add the missing ones, or put a cell with a line break in quotes"
                                 : "name every column, or put a cell with the separator in quotes"));
    } else {
      append_object(rows);
    }
    return true;
  }

  // Returns false for a cell whose quotes the parser has not seen, because of the space.
  bool remove_padding() {
    for (Cell& cell : std::span(cells_).subspan(1)) {
      if (!has_padding(cell)) continue;
      cell.text.remove_prefix(1);
      if (cell.text.starts_with('"')) return false;
    }
    return true;
  }

  void append_object(std::string& rows) {
    rows += '{';
    for (std::size_t column = 0; column < keys_.size(); ++column) {
      if (keys_[column].empty()) {
        if (!cells_[column].text.empty()) filled_without_name_.insert(column);
        continue;
      }
      if (rows.back() != '{') rows += ',';
      rows.append(keys_[column]) += ':';
      append_json_string(rows, cells_[column].text);
    }
    rows += '}';
  }

  // Fills cells_, and returns the row as it is written. Empty at the end.
  std::string_view next_row() {
    if (window().fill(1).empty()) return {};
    if (!is_quoting_known_) look_for_quotes();
    // The parser takes memory for all that it is shown.
    for (std::size_t shown = first_shown_;; shown = std::min(2 * shown, kLongestRow + 1)) {
      window().fill(shown);
      window().end_last_line();
      const std::string_view text = window().text().substr(0, shown);
      const std::size_t length = parser_->split_row(text, cells_);
      if (cells_.size() > CsvParser::kMostCells)
        fail(fmt::format("the row has over {} cells; check that the file is a table", CsvParser::kMostCells));
      if (length > 0) {
        first_shown_ = std::min(2 * length + kLeastShown, kBatchBytes);
        window().skip(length);
        return text.substr(0, length);
      }
      if (text.size() < shown)
        fail("a quote in this row is never closed; close or double it, or copy the file again");
      if (shown > kLongestRow)
        fail(fmt::format("the row is longer than {}; divide it, or close its quote",
                         format_bytes(kLongestRow)));
    }
  }

  // Until the first quote, both kinds of TSV read alike.
  void look_for_quotes() {
    while (window().text().find('\n') == kNone && window().grow()) continue;
    const std::string_view line = window().text().substr(0, window().text().find('\n'));
    if (line.find('"') == kNone) return;
    is_quoting_known_ = true;
    const std::size_t columns = columns_ > 0 ? columns_ : std::ranges::count(line, '\t') + 1;
    window().fill(kLookahead);
    window().end_last_line();
    if (has_literal_quotes(window().text(), window().is_last(), columns, *parser_))
      parser_ = arrow_.make_csv_parser(separator_, /*has_quoting=*/false);
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError(fmt::format("{}: {}", place_of(window().path(), container(), row()), problem));
  }

  const ArrowModule& arrow_;
  char separator_;
  std::unique_ptr<CsvParser> parser_;
  bool is_quoting_known_;
  std::string header_;
  std::size_t columns_ = 0;
  bool is_padded_ = false;         // a space follows each separator, as people type it
  std::vector<std::string> keys_;  // in JSON, up to the last column with a name; empty for one without
  std::set<std::size_t> filled_without_name_;
  std::vector<Cell> cells_;
  std::size_t first_shown_ = kLeastShown;
};

}  // namespace

std::unique_ptr<Source> read_csv(Window window, const CsvLayout& layout) {
  return std::make_unique<Csv>(std::move(window), layout);
}

}  // namespace lockstep::records
