#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "records/source.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {

using Rows = std::vector<nlohmann::ordered_json>;

constexpr std::array<std::string_view, 4> kCompressions = {"gzip", "zstd", "xz", "bzip2"};

std::string compressed(std::string_view bytes, std::string_view compression);

// Whether this build reads CSV, TSV, Parquet and Arrow, and can write the last two.
bool has_arrow();

// All that this build can write rows as.
std::vector<records::Container> row_containers();

// The bytes of a file. In CSV and TSV a cell that is no string is written as JSON, and one that a row lacks
// is empty. In Parquet and Arrow a field must have one type in all rows.
std::string rows_as(const Rows& rows, records::Container container);

// Adds the usual extensions to `stem`, and returns the path. Parquet and Arrow take no compression.
std::string write_rows(const Scratch& scratch, const std::string& stem, const Rows& rows,
                       records::Container container, std::string_view compression = "");

}  // namespace lockstep::testing
