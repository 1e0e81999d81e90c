#include "records/names.hpp"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <filesystem>
#include <string_view>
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
  const bool is_compressed =
      std::ranges::count(kCompressions, boost::to_lower_copy(name.extension().string())) > 0;
  if (is_compressed) name = name.stem();
  FileName parsed{.stem = name.stem(),
                  .extension = boost::to_lower_copy(name.extension().string()),
                  .is_compressed = is_compressed};
  for (const auto& [extension, container] : kExtensions) {
    if (extension == parsed.extension) parsed.container = container;
  }
  return parsed;
}

}  // namespace lockstep::records
