#include <system_error>

#include "aio/scratch_file.hpp"

namespace lockstep::aio {

std::unique_ptr<Queue> make_uring_queue(const ScratchFile& /*file*/, const Settings& /*settings*/) {
  throw std::system_error(std::make_error_code(std::errc::function_not_supported),
                          "this program was built without liburing");
}

}  // namespace lockstep::aio
