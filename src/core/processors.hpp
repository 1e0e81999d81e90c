#pragma once

#include <sys/types.h>

#include <bitset>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Hardware threads, by their numbers.
using Processors = std::bitset<8192>;

Processors union_of(std::span<const Processors> sets);

// Linux's notation: 0-3,8
Processors parse_processors(std::string_view list);
std::string format_processors(const Processors& processors);

// Of a process's first thread, or by default of the calling thread. None if the system does not tell.
Processors affinity_of(pid_t process = 0);
// The system drops those that the control group forbids, and changes nothing if none is left.
void bind_this_thread(const Processors& processors);

// The rank's, once it has taken its share of the node. A thread that works beside OpenMP's binds itself to
// these, or else it would inherit the one core of the thread that started it.
inline Processors own_processors;

}  // namespace lockstep
