#pragma once

#include <string>
#include <vector>

#include "data/task.hpp"
#include "plan/job.hpp"

namespace lockstep::train {

// Those of data.tasks, each with a name that a column of metrics.csv can have. `tokenizer` is the run's, as
// JSON. Throws SettingError.
std::vector<data::Task> open_tasks(const Job& job, const std::string& tokenizer, const Log& log);

}  // namespace lockstep::train
