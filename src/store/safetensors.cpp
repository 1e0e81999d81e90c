#include "store/safetensors.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <system_error>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "store/read_at.hpp"
#include "text/json.hpp"

namespace lockstep::store::safetensors {
namespace {

using nlohmann::json;
using text::excerpt;

static_assert(std::endian::native == std::endian::little);

constexpr Index kLengthBytes = sizeof(std::uint64_t);
// The format allows 100 MB. This is room for 100,000 tensors, and is parsed within a second.
constexpr Index kLongestHeader = Index{16} << 20;
constexpr Index kMostDimensions = 32;

struct Type {
  std::string_view name;
  Index bytes;
};

// The first three are in the order of Precision.
constexpr std::array<Type, 17> kTypes = {{{"F32", 4},
                                          {"BF16", 2},
                                          {"F16", 2},
                                          {"F64", 8},
                                          {"C64", 8},
                                          {"I64", 8},
                                          {"U64", 8},
                                          {"I32", 4},
                                          {"U32", 4},
                                          {"I16", 2},
                                          {"U16", 2},
                                          {"I8", 1},
                                          {"U8", 1},
                                          {"BOOL", 1},
                                          {"F8_E4M3", 1},
                                          {"F8_E5M2", 1},
                                          {"F8_E8M0", 1}}};

std::vector<Index> counts_at(const json& description, const char* key, const std::string& name) {
  const auto is_count = [](const json& value) {
    return value.is_number_unsigned() && value.get<std::uint64_t>() < std::uint64_t{1} << 62;
  };
  const auto list = description.find(key);
  if (list == description.end()) throw Damage(fmt::format("tensor {} has no {}", excerpt(name), key));
  if (!list->is_array() || std::ssize(*list) > kMostDimensions || !std::ranges::all_of(*list, is_count))
    throw Damage(fmt::format("tensor {} has the {} {}", excerpt(name), key, excerpt(*list)));
  return *list;
}

// Nothing if they cannot be counted in an Index.
std::optional<Index> bytes_of(const Entry& tensor) {
  const auto* type = std::ranges::find(kTypes, tensor.type, &Type::name);
  if (type == kTypes.end())
    throw Damage(
        fmt::format("tensor {} has the unknown dtype {}", excerpt(tensor.name), excerpt(tensor.type)));
  Index bytes = type->bytes;
  for (const Index extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  return bytes;
}

Entry read_entry(const std::string& name, const json& description, Index data_begin) {
  if (!description.is_object() || !description.value("dtype", json()).is_string())
    throw Damage(fmt::format("tensor {} has no dtype", excerpt(name)));
  const std::vector<Index> offsets = counts_at(description, "data_offsets", name);
  if (offsets.size() != 2 || offsets[1] < offsets[0])
    throw Damage(fmt::format("tensor {} has the data_offsets {}", excerpt(name), excerpt(offsets)));
  Entry tensor{name,
               description.at("dtype"),
               counts_at(description, "shape", name),
               {data_begin + offsets[0], data_begin + offsets[1]}};
  if (bytes_of(tensor) != tensor.bytes.size()) {
    throw Damage(fmt::format("tensor {} is {} [{}], which is not the {} between its data_offsets",
                             excerpt(name), tensor.type, fmt::join(tensor.shape, ", "),
                             counted(tensor.bytes.size(), "byte")));
  }
  return tensor;
}

std::string read_header(const File& file, Index file_bytes) {
  std::uint64_t length = 0;
  read_at(file, 0, std::as_writable_bytes(std::span(&length, 1)));
  if (std::memcmp(&length, "version ", sizeof length) == 0)
    throw Damage("it is a Git LFS pointer, and the weights were never fetched");
  if (length > static_cast<std::uint64_t>(file_bytes - kLengthBytes)) {
    throw Damage(fmt::format("it has {} and claims a header of {}, so it is truncated or not safetensors",
                             counted(file_bytes, "byte"), length));
  }
  if (length > kLongestHeader) {
    throw Damage(fmt::format("it claims a header of {}, and the limit is {}",
                             format_bytes(static_cast<Index>(length)), format_bytes(kLongestHeader)));
  }
  std::string header(length, ' ');
  read_at(file, kLengthBytes, std::as_writable_bytes(std::span(header)));
  return header;
}

std::vector<Entry> read_entries(const File& file) {
  const auto file_bytes = static_cast<Index>(std::filesystem::file_size(file.path()));
  std::string written = read_header(file, file_bytes);
  const Index data_begin = kLengthBytes + std::ssize(written);
  json header;
  try {
    header = text::parse_json(std::move(written));
  } catch (const InputError& error) {
    throw Damage(fmt::format("its header has {}", error.what()));
  }
  if (!header.is_object()) throw Damage("its header is not a JSON object");
  header.erase("__metadata__");

  std::vector<Entry> tensors;
  for (const auto& [name, description] : header.items())
    tensors.push_back(read_entry(name, description, data_begin));
  std::ranges::sort(tensors, {},
                    [](const Entry& each) { return std::pair(each.bytes.begin, each.bytes.end); });

  Index end = data_begin;
  for (const Entry& tensor : tensors) {
    if (tensor.bytes.begin != end) {
      throw Damage(fmt::format("tensor {} {}", excerpt(tensor.name),
                               tensor.bytes.begin < end ? "overlaps the one before it" : "follows a gap"));
    }
    end = tensor.bytes.end;
  }
  if (end != file_bytes) {
    throw Damage(fmt::format("{}it has {}, and its header describes {}",
                             end > file_bytes ? "it is truncated: " : "", counted(file_bytes, "byte"), end));
  }
  return tensors;
}

}  // namespace

std::optional<Precision> Entry::precision() const {
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    if (type == type_name(precision)) return precision;
  }
  return std::nullopt;
}

std::string_view type_name(Precision precision) { return kTypes[static_cast<std::size_t>(precision)].name; }

Contents open(const std::filesystem::path& path) {
  std::shared_ptr<const File> file;
  try {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    file = std::make_shared<File>(path, O_RDONLY | O_NONBLOCK);
    if (!std::filesystem::is_regular_file(path)) throw Damage("it is not a regular file");
    return {file, read_entries(*file)};
  } catch (const Damage& damage) {
    throw InputError(
        fmt::format("{} is damaged: {}; download or copy it again", path.string(), damage.what()));
  } catch (const std::system_error& error) {
    if (file) throw;
    throw InputError(error.what());
  }
}

std::string lay_out(std::vector<Entry>& tensors) {
  // transformers reads from the metadata which framework wrote the file.
  json header = {{"__metadata__", {{"format", "pt"}}}};
  Index end = 0;
  for (Entry& tensor : tensors) {
    tensor.bytes = {end, end + bytes_of(tensor).value()};
    end = tensor.bytes.end;
    header[tensor.name] = {
        {"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", {tensor.bytes.begin, end}}};
  }
  std::string text = header.dump();
  const Index length =
      round_up(std::ssize(text), kLengthBytes);  // aligns the elements for those who map them
  text.resize(length, ' ');
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (Entry& tensor : tensors)
    tensor.bytes = {tensor.bytes.begin + std::ssize(text), tensor.bytes.end + std::ssize(text)};
  return text;
}

}  // namespace lockstep::store::safetensors
