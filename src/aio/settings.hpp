#pragma once

#include "core/index.hpp"

namespace lockstep::aio {

// Direct I/O takes whole pages, from and to addresses that are multiples of this.
constexpr Index kPage = 4096;

// `automatic` is io_uring where it works, and threads elsewhere.
enum class Engine { automatic, io_uring, threads };

struct Settings {
  static constexpr Index kMostDepth = 64;

  Engine engine = Engine::automatic;
  bool direct = true;                  // past the page cache, if the file system allows it
  Index block_bytes = Index{4} << 20;  // what the disk is asked for at once
  Index depth = 16;                    // the blocks of a request that are in flight together
};

}  // namespace lockstep::aio
