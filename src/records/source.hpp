#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

// From files as people have them to rows of JSON or pieces of text. See docs/file-formats.md.
namespace lockstep::records {

// json_objects: one after another, but not a line each. arrow: Arrow's IPC formats.
enum class Container { text, json_lines, json_array, csv, tsv, parquet, json_objects, arrow };

std::string_view name_of(Container container);  // "JSON Lines"

constexpr std::size_t kBatchBytes = 1 << 18;
constexpr std::size_t kLongestRow = std::size_t{256} << 20;

struct Options {
  // From --format; else by content and name. json_lines stands for any kind of JSON, csv for any separator,
  // and parquet for Arrow's formats too.
  std::optional<Container> container;
  // From --encoding; empty for UTF-8. A byte-order mark overrules it.
  std::string encoding;
  // Parquet reads only these columns, or all without it. It also tells a table without a telling name from
  // text.
  std::function<bool(std::string_view column)> is_used;
  // The columns of a CSV file whose first row has so many cells, and fewer than two used names.
  std::vector<std::string> headerless_columns;
};

// About kBatchBytes, cut at places that depend on nothing but the file.
struct Batch {
  // As a user counts: the line of a text file or of JSON Lines, the spreadsheet's row, or else the record
  // from 1.
  Index first_row = 1;
  // Valid UTF-8. For Container::text the next piece, with LF line ends. Otherwise whole rows, numbered
  // consecutively, each a line of JSON that ends in \n and has not been validated. A blank line counts as a
  // row and holds nothing. A row of CSV is an object of strings.
  std::string text;
  // In place of text: what is wrong with this one row, and the remedy, without the place. Reading can go on.
  std::string problem;
};

// One file or pipe, opened once. Errors that spoil the whole file are thrown as InputError, with the place.
class Source {
 public:
  virtual ~Source() = default;

  virtual Container container() const = 0;
  // An empty file has no batch.
  virtual std::optional<Batch> next() = 0;
  virtual Index stored_bytes_read() const = 0;
  // What the file holds and the rows lack. It is complete once next() has reached the end.
  virtual std::vector<std::string> unread_columns() const = 0;
};

std::unique_ptr<Source> open_source(const std::string& path, const Options& options);

std::string place_of(const std::string& path, Container container,
                     Index row);  // "a.jsonl:12", "a.csv, row 12"

struct Listing {
  std::vector<std::string> files;
  std::vector<std::string> left_out;
};

// A directory becomes its shards. Throws InputError for an input that is missing or unreadable, and for a
// directory that holds several splits, the same data in two forms, or an unfinished download.
Listing list_files(const std::vector<std::string>& inputs);

}  // namespace lockstep::records
