#pragma once

#include <string>
#include <string_view>

namespace lockstep::text {

// Throws InputError, naming the kind of file and the remedy, if one that begins with these unpacked bytes is
// known to be something else than text.
void refuse_other_kinds(std::string_view start, const std::string& path);

// Throws InputError if there is a zero at the start of the converted text. Text may hold a stray one
// somewhere, but other files, and UTF-16 without its mark, have them from the start.
void refuse_zeros(std::string_view start, const std::string& path, std::string_view remedy_for_utf16);

}  // namespace lockstep::text
