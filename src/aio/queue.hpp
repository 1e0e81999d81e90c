#pragma once

#include <memory>
#include <string_view>

#include "aio/scratch_file.hpp"
#include "aio/settings.hpp"

namespace lockstep::aio {

// Carries out requests on one file while its owner, one thread, does other work. They may finish in any
// order. Destruction waits for those that the disk has begun.
class Queue {
 public:
  // Requests in flight are known by their slots, from 0 to this.
  static constexpr Index kSlots = 32;

  virtual ~Queue() = default;

  virtual std::string_view name() const = 0;

  // The slot must be free. It, the memory and that part of the file belong to the queue until `wait`.
  virtual void start(Index slot, const Request& request) = 0;
  // Frees the slot, if it is not. Throws std::system_error if its request has failed.
  virtual void wait(Index slot) = 0;
};

// `file` must outlive the result. Throws std::system_error if the settings insist on an engine that cannot
// be had.
std::unique_ptr<Queue> make_queue(const ScratchFile& file, const Settings& settings);

// What it chooses from, for a block size of whole pages. The first throws std::system_error if the build
// lacks it, or the site has switched it off.
std::unique_ptr<Queue> make_uring_queue(const ScratchFile& file, const Settings& settings);
std::unique_ptr<Queue> make_thread_queue(const ScratchFile& file, const Settings& settings);

}  // namespace lockstep::aio
