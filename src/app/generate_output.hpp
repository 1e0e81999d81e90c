#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <string_view>
#include <system_error>

#include "core/log.hpp"
#include "core/quantity.hpp"
#include "infer/teams.hpp"

namespace lockstep::app {

// Unlike a log, this is the result: failing to write it fails the command.
inline void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

inline void print_rates(const infer::Rates& rates) {
  const auto describe = [](const infer::Rate& rate) -> std::string {
    if (rate.tokens == 0) return "0 tokens";
    return fmt::format("{} at {:.1f} tokens/s", counted(rate.tokens, "token"), rate.per_second());
  };
  fmt::print(stderr, "Prompt: {}{}. Decode: {}.\n", describe(rates.prompt),
             rates.reused > 0 ? fmt::format(", and {} from the cache", rates.reused) : "",
             describe(rates.decode));
}

inline void print_tally(const infer::Tally& tally, Index context, const Log& log) {
  if (tally.cut_short > 0) {
    log.warning("{} reached the end of the model's context of {}", counted(tally.cut_short, "text"),
                counted(context, "token"));
  }
  print_rates(tally.rates);
}

}  // namespace lockstep::app
