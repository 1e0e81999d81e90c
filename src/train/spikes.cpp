#include "train/spikes.hpp"

#include <utility>

#include "train/health.hpp"

namespace lockstep::train {

SpikeVerdict watch_for_spike(const TrainSettings& train, store::CheckpointHeader& position, double loss) {
  if (!train.rollback_every) return SpikeVerdict::go_on;
  const Index step = position.step;
  store::LossRecord& record = position.history.loss;
  store::DirectoryHistory& directory = position.history.directory;
  store::Retention& retention = directory.retention;

  store::LossRecord of_training = record;
  of_training.validation_is_lost = false;  // train.eval_every must not change the result
  if (health_of(of_training, train.precision) != Health::sound) {
    retention.next_return_point = 0;
    // One hard batch keeps the mean up for a while, but not the losses after it.
    if (is_sound_loss(record, loss)) return SpikeVerdict::go_on;
    const bool lasts = ++record.spike_steps >= train.spike_steps || train.is_finished(step, position.tokens);
    return lasts && retention.return_point > 0 ? SpikeVerdict::roll_back : SpikeVerdict::go_on;
  }
  record.spike_steps = 0;
  if (record.skipped_in_a_row > 0) return SpikeVerdict::go_on;

  // The mean lags, so a checkpoint counts as healthy only once that has seen its weights at work.
  if (retention.next_return_point > 0 && step >= retention.next_return_point + kRecentSteps) {
    retention.return_point = std::exchange(retention.next_return_point, 0);
    if (directory.rollbacks_in_a_row > 0 && retention.return_point >= directory.rollbacks.back().from)
      directory.rollbacks_in_a_row = 0;
  }
  if (retention.return_point == 0) {
    retention.return_point = step;
  } else if (retention.next_return_point == 0 && step % *train.rollback_every == 0) {
    retention.next_return_point = step;
  } else {
    return SpikeVerdict::go_on;
  }
  return SpikeVerdict::save;
}

void forget_return_point(store::DirectoryHistory& directory) {
  directory.retention.return_point = directory.retention.next_return_point = 0;
  directory.rollbacks_in_a_row = 0;
}

void go_back(store::CheckpointHeader& header, const store::CheckpointHeader& spiked) {
  store::History& history = header.history;
  // The run counts its samples anew, and its datasets go on where they are.
  const Index skipped = spiked.samples - header.samples;
  history.data = spiked.history.data;
  history.data.samples -= skipped;
  history.data.blend_start -= skipped;

  const store::Retention then = std::exchange(history.directory, spiked.history.directory).retention;
  history.directory.retention.go_back(then);
  history.directory.rollbacks.push_back({spiked.step, header.step, skipped, spiked.history.loss.recent});
  ++history.directory.rollbacks_in_a_row;
}

}  // namespace lockstep::train
