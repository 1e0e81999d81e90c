#include "interchange/gguf/format.hpp"

#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <type_traits>

#include "core/quantisation.hpp"

namespace lockstep::interchange::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::uint32_t kVersion = 3;
constexpr Index kAlignment = 32;
// By Precision.
constexpr std::array<std::uint32_t, 5> kTensorTypes = {0, 30, 1, 8, 2};
constexpr std::array<Index, 5> kFileTypes = {0, 32, 1, 7, 2};

template <class Value>
constexpr std::uint32_t value_type() {
  if (std::is_same_v<Value, std::uint32_t>) return 4;
  if (std::is_same_v<Value, std::int32_t>) return 5;
  if (std::is_same_v<Value, float>) return 6;
  if (std::is_same_v<Value, bool>) return 7;
  return std::is_convertible_v<Value, std::string_view> ? 8 : 9;
}

template <class Number>
requires std::is_arithmetic_v<Number>
void append(std::string& bytes, Number value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void append(std::string& bytes, std::string_view text) {
  append<std::uint64_t>(bytes, text.size());
  bytes += text;
}

template <class Item>
void append(std::string& bytes, const std::vector<Item>& items) {
  append(bytes, value_type<Item>());
  append<std::uint64_t>(bytes, items.size());
  for (const Item& item : items) append(bytes, item);
}

}  // namespace

template <class Value>
void Metadata::add(std::string_view key, const Value& value) {
  append(bytes_, key);
  append(bytes_, value_type<Value>());
  append(bytes_, value);
  ++size_;
}

void Metadata::count(std::string_view key, Index value) { add(key, static_cast<std::uint32_t>(value)); }
void Metadata::real(std::string_view key, double value) { add(key, static_cast<float>(value)); }
void Metadata::flag(std::string_view key, bool value) { add(key, value); }
void Metadata::text(std::string_view key, std::string_view value) { add(key, value); }

template <class Item>
void Metadata::list(std::string_view key, const std::vector<Item>& items) {
  add(key, items);
}

template void Metadata::list(std::string_view, const std::vector<std::int32_t>&);
template void Metadata::list(std::string_view, const std::vector<float>&);
template void Metadata::list(std::string_view, const std::vector<std::string>&);
template void Metadata::list(std::string_view, const std::vector<bool>&);

Layout lay_out(const Metadata& metadata, std::vector<Entry>& entries) {
  std::string header(kMagic);
  append(header, kVersion);
  append<std::uint64_t>(header, entries.size());
  append<std::uint64_t>(header, metadata.size());
  header += metadata.bytes();

  Index offset = 0;  // from the end of the header
  for (Entry& entry : entries) {
    append(header, entry.name);
    append<std::uint32_t>(header, entry.shape.size());
    for (Index axis = std::ssize(entry.shape) - 1; axis >= 0; --axis)
      append<std::uint64_t>(header, entry.shape[axis]);
    append(header, kTensorTypes[static_cast<int>(entry.type)]);
    append<std::uint64_t>(header, offset);
    const Index elements = std::reduce(entry.shape.begin(), entry.shape.end(), Index{1}, std::multiplies());
    entry.bytes = {offset, offset + bytes_of(entry.type, elements)};
    offset = round_up(entry.bytes.end, kAlignment);
  }
  const Index start = round_up(std::ssize(header), kAlignment);
  header.resize(start);
  for (Entry& entry : entries) entry.bytes = {start + entry.bytes.begin, start + entry.bytes.end};
  return {std::move(header), start + offset};
}

Index file_type(Precision type) { return kFileTypes[static_cast<int>(type)]; }

}  // namespace lockstep::interchange::gguf
