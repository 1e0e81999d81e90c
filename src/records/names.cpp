#include "records/names.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

namespace lockstep::records {
namespace {

constexpr std::array<std::string_view, 7> kCompressions = {".gz", ".gzip", ".zst",  ".zstd",
                                                           ".xz", ".bz2",  ".bzip2"};

constexpr auto kExtensions = std::to_array<std::pair<std::string_view, Container>>({
    {".txt", Container::text},
    {".text", Container::text},
    {".jsonl", Container::json_lines},
    {".ndjson", Container::json_lines},
    {".jsonlines", Container::json_lines},
    {".jl", Container::json_lines},
    {".json", Container::json_array},
    {".csv", Container::csv},
    {".tsv", Container::tsv},
    {".tab", Container::tsv},
    {".parquet", Container::parquet},
    {".pq", Container::parquet},
    {".arrow", Container::arrow},
    {".feather", Container::arrow},
});

}  // namespace

FileName parse_name(const std::string& path) {
  std::filesystem::path name = std::filesystem::path(path).filename();
  const bool is_compressed = std::ranges::count(kCompressions, lower_case(name.extension().string())) > 0;
  if (is_compressed) name = name.stem();
  FileName parsed{.stem = name.stem(),
                  .extension = lower_case(name.extension().string()),
                  .is_compressed = is_compressed};
  for (const auto& [extension, container] : kExtensions) {
    if (extension == parsed.extension) parsed.container = container;
  }
  return parsed;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

}  // namespace lockstep::records
