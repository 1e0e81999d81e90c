#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "records/feed.hpp"
#include "records/source.hpp"

// All that uses Apache Arrow is in a module, records/arrow, which is loaded when a file needs it. So a job on
// thousands of ranks does not open Arrow's large libraries, and a build may be without them.
namespace lockstep::records {

struct Cell {
  std::string_view text;
  bool is_quoted = false;
};

class CsvParser {
 public:
  static constexpr std::size_t kMostCells = 1 << 16;

  virtual ~CsvParser() = default;

  // Splits the first row, and returns its length with its line end, or 0 if `text` ends within it. The cells
  // are valid until the next call. Of more than kMostCells, one more is given.
  virtual std::size_t split_row(std::string_view text, std::vector<Cell>& cells) = 0;
};

class ArrowModule {
 public:
  virtual ~ArrowModule() = default;

  virtual std::unique_ptr<CsvParser> make_csv_parser(char separator, bool has_quoting) const = 0;
  // The used columns of a Parquet or Arrow file, as JSON Lines.
  virtual std::unique_ptr<Feed> open_table(const std::string& path, Container container,
                                           const Options& options) const = 0;
};

// Throws InputError, saying what is missing for this file, if the module cannot be loaded.
const ArrowModule& load_arrow(const std::string& path, Container container);

}  // namespace lockstep::records

extern "C" [[gnu::visibility("default")]] const lockstep::records::ArrowModule* lockstep_arrow_module();
