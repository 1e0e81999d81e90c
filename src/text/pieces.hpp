#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// Scanners for the regular expressions by which the usual models cut a text into the pieces within which
// tokens are merged. They are several times as fast as a library, take linear time, and accept any bytes.
namespace lockstep::text {

inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string llama3_pattern();
std::string qwen2_pattern();
std::string qwen35_pattern();
std::string o200k_pattern();   // of gpt-oss
std::string tekken_pattern();  // of Mistral's later models

// Returns the end of the match that begins at `at`. There always is one.
using Scanner = std::size_t (*)(std::string_view text, std::size_t at);

// Null for an expression that has none.
Scanner scanner_for(std::string_view expression);

}  // namespace lockstep::text
