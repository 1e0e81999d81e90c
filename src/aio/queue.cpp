#include "aio/queue.hpp"

#include <system_error>

namespace lockstep::aio {

std::unique_ptr<Queue> make_queue(const ScratchFile& file, const Settings& settings) {
  Settings rounded = settings;
  rounded.block_bytes = round_up(settings.block_bytes, kPage);
  try {
    if (settings.engine != Engine::threads) return make_uring_queue(file, rounded);
  } catch (const std::system_error&) {
    if (settings.engine == Engine::io_uring) throw;
  }
  return make_thread_queue(file, rounded);
}

}  // namespace lockstep::aio
