#include "data/tokens/manifest.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/mapped_file.hpp"
#include "data/tokens/index_file.hpp"
#include "text/json_cursor.hpp"
#include "text/unicode.hpp"

namespace lockstep::data {
namespace {

// Only pairs have the second, since a program that knows the first would learn their rejected replies.
constexpr int kFormatVersion = 1;
constexpr int kPairsVersion = 2;
constexpr Index kLargestManifest = Index{256} << 20;

Index count_at(const nlohmann::json& object, const char* key, Index least, Index most) {
  const auto value = object.find(key);
  if (value == object.end() || !value->is_number_unsigned() || *value < least || *value > most) {
    throw InputError(fmt::format(R"("{}" is not a whole number from {} to {})", key, least, most));
  }
  return *value;
}

std::uint64_t checksum_at(const nlohmann::json& object) {
  const auto value = object.find("checksum");
  const std::string digits = value != object.end() && value->is_string() ? value->get<std::string>() : "";
  if (digits.size() != 16 || digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw InputError(R"("checksum" is not 16 hexadecimal digits)");
  }
  return std::stoull(digits, nullptr, 16);
}

}  // namespace

bool is_manifest(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  return MappedFile(path).bytes().substr(0, 256).find(R"("lockstep_dataset")") != std::string_view::npos;
}

std::optional<Manifest> read_manifest(const std::string& path) {
  if (!is_manifest(path)) return std::nullopt;
  const MappedFile file(path);
  try {
    if (file.size() > kLargestManifest) throw InputError("it is over " + format_bytes(kLargestManifest));
    nlohmann::json object;
    std::string_view tokenizer;  // megabytes, which are left to the tokenizer to parse
    // An editor may have put a byte-order mark first.
    const std::string_view content = file.bytes().substr(file.bytes().starts_with("\ufeff") ? 3 : 0);
    text::JsonCursor cursor(content);
    if (!text::is_utf8(content)) cursor.refuse();
    cursor.for_each_member([&](std::string_view key) {
      if (key == "tokenizer") {
        tokenizer = cursor.skip_value();
      } else {
        object[std::string(key)] = cursor.take_value();
      }
    });
    cursor.expect_end();
    if (const Index version = count_at(object, "lockstep_dataset", 1, 1000); version > kPairsVersion) {
      throw InputError(fmt::format("a newer Lockstep wrote it, in format {}", version));
    }
    if (tokenizer.empty()) throw InputError(R"(it has no "tokenizer")");
    std::optional<Index> left_out;
    if (object.contains("left_out"))
      left_out = count_at(object, "left_out", 0, std::numeric_limits<Index>::max());
    return Manifest{.tokens = count_at(object, "tokens", 0, std::numeric_limits<Index>::max()),
                    .checksum = checksum_at(object),
                    .vocabulary = count_at(object, "vocabulary", 1, std::numeric_limits<std::int32_t>::max()),
                    .tokenizer = std::string(tokenizer),
                    .loss_mask = object.contains("loss_mask") && object.at("loss_mask") == true,
                    .pairs = object.contains("pairs") && object.at("pairs") == true,
                    .left_out = left_out};
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} cannot be read: {}; {}", path, error.what(), kRestore));
  }
}

std::string to_json(const Manifest& manifest) {
  return fmt::format(R"({{
  "lockstep_dataset": {},
  "tokens": {},
  "checksum": "{:016x}",
  "vocabulary": {},{}{}{}
  "tokenizer": {}
}}
)",
                     manifest.pairs ? kPairsVersion : kFormatVersion, manifest.tokens, manifest.checksum,
                     manifest.vocabulary, manifest.loss_mask ? "\n  \"loss_mask\": true," : "",
                     manifest.pairs ? "\n  \"pairs\": true," : "",
                     manifest.left_out ? fmt::format("\n  \"left_out\": {},", *manifest.left_out) : "",
                     manifest.tokenizer);
}

}  // namespace lockstep::data
