#pragma once

#include <arrow/type_fwd.h>

#include <memory>
#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep::records {

// Writes the elements of an Arrow array as JSON, each on one line. A struct's null fields are left out, since
// Arrow gives every row the fields of all. What JSON has no type for, such as a date, becomes a string.
class JsonWriter {
 public:
  explicit JsonWriter(std::shared_ptr<arrow::Array> array);

  void append(Index element, std::string& json) const;

 private:
  void append_struct(Index element, std::string& json) const;
  void append_map(Index element, std::string& json) const;
  template <typename List>
  void append_list(Index element, std::string& json) const;
  template <typename Strings>
  void append_string(Index element, std::string& json) const;
  template <typename Numbers>
  void append_number(Index element, std::string& json) const;

  std::shared_ptr<arrow::Array> array_;
  bool holds_json_ = false;  // in its strings
  std::vector<JsonWriter> children_;
  std::vector<std::string> keys_;  // a struct's, with their quotes and colons
};

}  // namespace lockstep::records
