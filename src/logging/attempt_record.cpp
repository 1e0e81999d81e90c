#include "logging/attempt_record.hpp"

#include <fmt/chrono.h>

#include <ctime>

#include "core/version.hpp"
#include "store/row_file.hpp"
#include "store/run_files.hpp"

namespace lockstep::logging {

void record_attempt(const std::filesystem::path& run, Index resumed_step, int ranks,
                    const plan::Machine& machine) {
  store::RowFile file(run / store::kAttemptsFile, "first_step,started,ranks,threads,nodes,kernels,commit\n",
                      resumed_step);
  file.append(fmt::format("{},{:%FT%TZ},{},{},{},{},{}\n", resumed_step + 1, fmt::gmtime(std::time(nullptr)),
                          ranks, ops::thread_count(), machine.nodes(), machine.kernels_name(), commit()));
  file.sync();
}

}  // namespace lockstep::logging
