#include "records/arrow/json_writer.hpp"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "records/json_string.hpp"

namespace lockstep::records {

JsonWriter::JsonWriter(std::shared_ptr<arrow::Array> array) : array_(std::move(array)) {
  while (array_->type_id() == arrow::Type::EXTENSION) {
    const auto& extended = static_cast<const arrow::ExtensionArray&>(*array_);
    holds_json_ = extended.extension_type()->extension_name() == "arrow.json";
    array_ = std::shared_ptr(extended.storage());
  }
  if (array_->type_id() == arrow::Type::DICTIONARY) {
    children_.emplace_back(static_cast<const arrow::DictionaryArray&>(*array_).dictionary());
  } else if (array_->type_id() == arrow::Type::MAP) {
    children_.emplace_back(static_cast<const arrow::MapArray&>(*array_).keys());
    children_.emplace_back(static_cast<const arrow::MapArray&>(*array_).items());
  } else if (array_->type_id() == arrow::Type::STRUCT) {
    for (int field = 0; field < array_->num_fields(); ++field) {
      children_.emplace_back(static_cast<const arrow::StructArray&>(*array_).field(field));
      append_json_string(keys_.emplace_back(), array_->type()->field(field)->name());
      keys_.back() += ':';
    }
  } else if (array_->num_fields() == 1) {  // one of the kinds of list
    children_.emplace_back(arrow::MakeArray(array_->data()->child_data.front()));
  }
}

void JsonWriter::append(Index element, std::string& json) const {
  using arrow::Type;
  if (array_->IsNull(element)) {
    json += "null";
    return;
  }
  switch (array_->type_id()) {
    case Type::STRING:
    case Type::BINARY: return append_string<arrow::BinaryArray>(element, json);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY: return append_string<arrow::LargeBinaryArray>(element, json);
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW: return append_string<arrow::BinaryViewArray>(element, json);
    case Type::STRUCT: return append_struct(element, json);
    case Type::MAP: return append_map(element, json);
    case Type::LIST: return append_list<arrow::ListArray>(element, json);
    case Type::LARGE_LIST: return append_list<arrow::LargeListArray>(element, json);
    case Type::LIST_VIEW: return append_list<arrow::ListViewArray>(element, json);
    case Type::LARGE_LIST_VIEW: return append_list<arrow::LargeListViewArray>(element, json);
    case Type::FIXED_SIZE_LIST: return append_list<arrow::FixedSizeListArray>(element, json);
    case Type::INT8: return append_number<arrow::Int8Array>(element, json);
    case Type::INT16: return append_number<arrow::Int16Array>(element, json);
    case Type::INT32: return append_number<arrow::Int32Array>(element, json);
    case Type::INT64: return append_number<arrow::Int64Array>(element, json);
    case Type::UINT8: return append_number<arrow::UInt8Array>(element, json);
    case Type::UINT16: return append_number<arrow::UInt16Array>(element, json);
    case Type::UINT32: return append_number<arrow::UInt32Array>(element, json);
    case Type::UINT64: return append_number<arrow::UInt64Array>(element, json);
    case Type::FLOAT: return append_number<arrow::FloatArray>(element, json);
    case Type::DOUBLE: return append_number<arrow::DoubleArray>(element, json);
    case Type::DICTIONARY:
      return children_[0].append(static_cast<const arrow::DictionaryArray&>(*array_).GetValueIndex(element),
                                 json);
    case Type::BOOL:
      json += static_cast<const arrow::BooleanArray&>(*array_).Value(element) ? "true" : "false";
      return;
    default: append_json_string(json, array_->GetScalar(element).ValueOrDie()->ToString());
  }
}

void JsonWriter::append_struct(Index element, std::string& json) const {
  json += '{';
  for (std::size_t field = 0; field < children_.size(); ++field) {
    if (children_[field].array_->IsNull(element)) continue;
    if (json.back() != '{') json += ',';
    json += keys_[field];
    children_[field].append(element, json);
  }
  json += '}';
}

void JsonWriter::append_map(Index element, std::string& json) const {
  const auto& maps = static_cast<const arrow::MapArray&>(*array_);
  const Index begin = maps.value_offset(element);
  json += '{';
  for (Index entry = begin; entry < begin + maps.value_length(element); ++entry) {
    if (entry > begin) json += ',';
    std::string key;
    children_[0].append(entry, key);
    if (key.starts_with('"')) {
      json += key;
    } else {
      append_json_string(json, key);
    }
    json += ':';
    children_[1].append(entry, json);
  }
  json += '}';
}

template <typename List>
void JsonWriter::append_list(Index element, std::string& json) const {
  const auto& lists = static_cast<const List&>(*array_);
  const Index begin = lists.value_offset(element);
  json += '[';
  for (Index item = begin; item < begin + lists.value_length(element); ++item) {
    if (item > begin) json += ',';
    children_[0].append(item, json);
  }
  json += ']';
}

template <typename Strings>
void JsonWriter::append_string(Index element, std::string& json) const {
  const std::string_view text = static_cast<const Strings&>(*array_).GetView(element);
  if (!holds_json_) return append_json_string(json, text);
  // A tab is white space too, and is as wrong within a string as a line end.
  json += text;
  std::replace_if(
      json.end() - std::ssize(text), json.end(), [](char letter) { return letter == '\n' || letter == '\r'; },
      '\t');
}

template <typename Numbers>
void JsonWriter::append_number(Index element, std::string& json) const {
  const auto value = static_cast<const Numbers&>(*array_).Value(element);
  if (!std::isfinite(value)) {
    json += std::isnan(value) ? "null" : value > 0 ? "1e308" : "-1e308";
    return;
  }
  std::array<char, 32> digits{};
  const std::string_view number(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  json += number;
  // A template prints 2.0 otherwise than 2.
  if (std::is_floating_point_v<decltype(value)> && number.find_first_of(".e") == std::string_view::npos)
    json += ".0";
}

}  // namespace lockstep::records
