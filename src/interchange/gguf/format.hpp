#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/precision.hpp"

// Version 3 of GGUF: typed values by key, a list of the tensors, and then their data.
namespace lockstep::interchange::gguf {

inline constexpr std::string_view kMagic = "GGUF";

class Metadata {
 public:
  // llama.cpp insists on each key's type: a count is 32 bits without a sign, and a real is a float.
  void count(std::string_view key, Index value);
  void real(std::string_view key, double value);
  void flag(std::string_view key, bool value);
  void text(std::string_view key, std::string_view value);
  // Of bool, std::int32_t, float or std::string.
  template <class Item>
  void list(std::string_view key, const std::vector<Item>& items);

  Index size() const { return size_; }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class Value>
  void add(std::string_view key, const Value& value);

  Index size_ = 0;
  std::string bytes_;
};

struct Entry {
  std::string name;
  std::vector<Index> shape;  // as ours, with the rows first
  Precision type{};
  Range bytes;  // in the file
};

struct Layout {
  std::string header;
  Index file_bytes = 0;
};

// Sets each entry's `bytes`. What lies between them must be zeros.
Layout lay_out(const Metadata& metadata, std::vector<Entry>& entries);

// general.file_type, for a file most of whose matrices have this type.
Index file_type(Precision type);

}  // namespace lockstep::interchange::gguf
