#pragma once

#include <memory>

#include "records/csv_layout.hpp"
#include "records/source.hpp"
#include "records/window.hpp"

namespace lockstep::records {

// Each row below the header becomes an object of strings.
std::unique_ptr<Source> read_csv(Window window, const CsvLayout& layout);

}  // namespace lockstep::records
