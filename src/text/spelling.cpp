#include <nlohmann/json.hpp>
#include <utility>

#include "text/definition.hpp"
#include "text/encoding.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

// Printable Latin-1 stands for itself, and the other 68 bytes follow it in order.
constexpr std::array<std::int32_t, 256> kCodes = [] {
  std::array<std::int32_t, 256> codes{};
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    codes[byte] = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
  }
  return codes;
}();

constexpr std::array<int, 256 + 68> kBytes = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCodes[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string spelling_of(unsigned char byte) {
  std::string spelling;
  append_character(spelling, kCodes[byte]);
  return spelling;
}

std::optional<std::string> bytes_of(std::string_view spelling) {
  std::string bytes;
  for (std::size_t at = 0; at < spelling.size();) {
    const auto [code, length, kind] = character_at(spelling, at);
    if (code < 0 || code >= std::ssize(kBytes) || kBytes[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytes[code]);
    at += length;
  }
  return bytes;
}

json gpt2_tokenizer_file(json vocabulary, json merges) {
  json file = json::parse(R"({
    "version": "1.0", "added_tokens": [], "model": {"type": "BPE"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}
  })");
  file["decoder"] = file["pre_tokenizer"];
  file["model"]["vocab"] = std::move(vocabulary);
  file["model"]["merges"] = std::move(merges);
  return file;
}

json byte_tokenizer_file() {
  json vocabulary = {{"<|endoftext|>", 256U}};
  for (unsigned byte = 0; byte < 256; ++byte) vocabulary[spelling_of(byte)] = byte;
  return gpt2_tokenizer_file(std::move(vocabulary), json::array());
}

}  // namespace lockstep::text
