#pragma once

#include <string>
#include <string_view>

#include "core/index.hpp"

// Quantities as people read them.
namespace lockstep {

std::string format_bytes(Index bytes);                    // 512 B, 1.46 GiB
std::string format_count(double count);                   // 980, 12.3 k, 124 M
std::string format_duration(double seconds);              // 0.25 s, 42 s, 3 min 20 s, 11 h 55 min, 3 d 4 h
std::string counted(Index count, std::string_view noun);  // 1 rank, 4 ranks

}  // namespace lockstep
