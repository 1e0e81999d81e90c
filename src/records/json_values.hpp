#pragma once

#include <memory>

#include "records/json_layout.hpp"
#include "records/source.hpp"
#include "records/window.hpp"

namespace lockstep::records {

// The rows are the elements of an array, or values that follow each other, however their lines are broken.
std::unique_ptr<Source> read_json_values(Window window, JsonLayout layout, const Options& options);

}  // namespace lockstep::records
