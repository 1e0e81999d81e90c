#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "text/tokenizer.hpp"

namespace lockstep::prepare {

// An example's text for a terminal: short, indented, without control characters, and with the spans that
// `mask` marks between ⟦ and ⟧. A document has no mask.
std::string preview(const text::Tokenizer& tokenizer, std::span<const std::int32_t> ids,
                    std::span<const std::uint8_t> mask);

}  // namespace lockstep::prepare
