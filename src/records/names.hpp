#pragma once

#include <optional>
#include <string>

#include "records/source.hpp"

namespace lockstep::records {

// What a file's name says. For part-0.JSONL.gz: "part-0", ".jsonl", json_lines and true.
struct FileName {
  std::string stem;
  std::string extension;               // in lower case, without that of a compression
  std::optional<Container> container;  // json_array for .json
  bool is_compressed = false;
};

FileName parse_name(const std::string& path);

}  // namespace lockstep::records
