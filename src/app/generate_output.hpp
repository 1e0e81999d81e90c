#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <string_view>
#include <system_error>

#include "core/quantity.hpp"
#include "infer/batcher.hpp"

namespace lockstep::app {

// Unlike a log, this is the result: failing to write it fails the command.
inline void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

inline void print_rates(const infer::Rates& rates) {
  const auto describe = [](const infer::Rate& rate) -> std::string {
    if (rate.tokens == 0) return "0 tokens";
    return fmt::format("{} at {:.1f} tokens/s", counted(rate.tokens, "token"), rate.tokens / rate.seconds);
  };
  fmt::print(stderr, "Prompt: {}. Decode: {}.\n", describe(rates.prompt), describe(rates.decode));
}

}  // namespace lockstep::app
