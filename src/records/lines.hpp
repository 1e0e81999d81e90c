#pragma once

#include <memory>

#include "records/source.hpp"
#include "records/window.hpp"

namespace lockstep::records {

std::unique_ptr<Source> read_plain_text(Window window);

// Each line is a row. `container` is what the lines were made from.
std::unique_ptr<Source> read_json_lines(Window window, Container container);

}  // namespace lockstep::records
