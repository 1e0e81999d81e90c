#pragma once

#include <string>

#include "plan/job.hpp"
#include "store/checkpoint_header.hpp"

// Going back from a loss spike. The checkpoint to go back to, the return point, follows from the steps and
// their losses, and never from the clock or a pause. So a job that is killed before it has saved its decision
// comes to the same one again.
namespace lockstep::train {

enum class SpikeVerdict { go_on, save, roll_back };

// After the step that `position` has just counted, whose loss this is. It moves the return point.
SpikeVerdict watch_for_spike(const TrainSettings& train, store::CheckpointHeader& position, double loss);

// There is no going back past a change of the input. The next sound step becomes the return point.
void forget_return_point(store::DirectoryHistory& directory);

// Gives the header of the return point the past of the run that has `spiked`, and with it that run's place in
// the data.
void go_back(store::CheckpointHeader& header, const store::CheckpointHeader& spiked);

}  // namespace lockstep::train
