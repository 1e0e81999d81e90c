#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "records/source.hpp"

// Tells from a file's beginning whether it is a table, how its cells are separated, and where its header is.
// That takes no Arrow, so plain text never loads it.
namespace lockstep::records {

// Whether a file that does not say so by its name is a table with a used column, and not prose with commas.
bool looks_like_table(std::string_view start, const Options& options);

struct CsvLayout {
  char separator = ',';
  std::size_t header = 0;            // its place in the text
  Index rows_above = 0;              // titles and blank rows
  std::vector<std::string> columns;  // of a file without a header

  Container container() const { return separator == '\t' ? Container::tsv : Container::csv; }
};

// `usual` is the separator that the name or the option suggests.
CsvLayout find_csv_layout(std::string_view start, char usual, const Options& options);

// Without the spaces around it.
std::string_view trim_name(std::string_view name);

}  // namespace lockstep::records
