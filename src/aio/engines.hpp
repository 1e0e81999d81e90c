#pragma once

#include "aio/queue.hpp"

// What make_queue chooses from. The block size in `settings` is whole pages.
namespace lockstep::aio {

// Throws std::system_error if the build lacks it, or the site has switched it off.
std::unique_ptr<Queue> make_uring_queue(const ScratchFile& file, const Settings& settings);
std::unique_ptr<Queue> make_thread_queue(const ScratchFile& file, const Settings& settings);

}  // namespace lockstep::aio
