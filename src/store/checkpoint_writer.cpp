#include "store/checkpoint_writer.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <string_view>
#include <system_error>

#include "core/background.hpp"
#include "core/file.hpp"
#include "core/stopwatch.hpp"
#include "store/checkpoint_format.hpp"
#include "store/element_file.hpp"
#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

constexpr std::string_view kAwaitedWrite = "a checkpoint to be written";

// Sets a flag and wakes those who wait for it, however the scope is left.
class SetOnExit {
 public:
  explicit SetOnExit(std::atomic<bool>& flag) : flag_(flag) {}
  SetOnExit(const SetOnExit&) = delete;
  SetOnExit& operator=(const SetOnExit&) = delete;
  ~SetOnExit() {
    flag_ = true;
    flag_.notify_all();
  }

 private:
  std::atomic<bool>& flag_;
};

}  // namespace

CheckpointWriter::CheckpointWriter(const comm::Communicator& ranks, std::filesystem::path path,
                                   const CheckpointHeader* header, ShardedState state,
                                   std::function<void()> on_durable)
    : ranks_(ranks),
      path_(std::move(path)),
      partial_(path_.string().append(kPartialSuffix)),
      state_(std::move(state)),
      on_durable_(std::move(on_durable)),
      offsets_(state_.size() + 2),
      checksums_(state_.size()) {
  const Stopwatch creation;
  try {
    ranks_.on_root(kAwaitedWrite, [&] { offsets_ = create_skeleton(partial_, header, state_); });
  } catch (const std::exception&) {
    remove_partial();
    throw;
  }
  ranks_.broadcast(std::as_writable_bytes(std::span(offsets_)), 0, kAwaitedWrite);
  seconds_ = creation.seconds();
  start_phase(&CheckpointWriter::write_elements);
}

CheckpointWriter::~CheckpointWriter() {
  is_abandoned_ = true;
  if (thread_.valid()) thread_.wait();
  if (phase_ != Phase::complete) remove_partial();
}

bool CheckpointWriter::poll() {
  const bool busy = thread_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (!ranks_.any(busy, kAwaitedWrite)) end_phase();
  return phase_ == Phase::complete;
}

void CheckpointWriter::finish() {
  while (phase_ != Phase::complete) end_phase();
}

void CheckpointWriter::start_phase(void (CheckpointWriter::*work)()) {
  thread_ = in_background([this, work] {
    const Stopwatch phase;
    (this->*work)();
    return phase.seconds();
  });
}

void CheckpointWriter::end_phase() {
  ranks_.agree(kAwaitedWrite, [&] { seconds_ += thread_.get(); });
  if (phase_ == Phase::writing) {
    checksums_ = combine(ranks_, checksums_);
    microseconds_to_write_ = ranks_.max(static_cast<Index>(1e6 * seconds_), kAwaitedWrite);
    phase_ = Phase::publishing;
    start_phase(&CheckpointWriter::publish);
  } else {
    phase_ = Phase::complete;
  }
}

void CheckpointWriter::write_elements() {
  std::optional<SetOnExit> reading(is_read_);
  ElementFile file(partial_);
  for (std::size_t t = 0; t < state_.size(); ++t) {
    const ShardedTensor& tensor = state_[t];
    if (tensor.is_copy) continue;
    if (tensor.held.is_striped()) {
      write_stripes(file, t);
    } else {
      tensor.held.for_each_run(tensor.owned, [&](Range run, Index first) { write_run(file, t, run, first); });
    }
    if (is_abandoned_) return;
  }
  reading.reset();
  file.sync();
}

std::span<const float> CheckpointWriter::fill(std::span<std::byte> room, const ShardedTensor& tensor,
                                              Index first) {
  return with_storage_type(tensor.precision, [&]<class Real>(Real /*zero*/) -> std::span<const float> {
    const std::span elements(reinterpret_cast<Real*>(room.data()), room.size() / sizeof(Real));
    if constexpr (std::is_same_v<Real, float>) {
      tensor.read(first, elements);
      return elements;
    } else {
      widened_.resize(elements.size());
      tensor.read(first, widened_);
      for (std::size_t i = 0; i < elements.size(); ++i) widened_[i] = elements[i] = Real(widened_[i]);
      return widened_;
    }
  });
}

void CheckpointWriter::write_run(ElementFile& file, std::size_t t, Range run, Index first_in_file) {
  const Index each = bytes_per_element(state_[t].precision);
  for (Index first = run.begin; first < run.end && !is_abandoned_;) {
    const Index in_file = first_in_file + first - run.begin;
    const Index offset = offsets_[t] + in_file * each;
    const std::span<std::byte> room = file.room_at(offset, run.end - first, each);
    const Index count = std::ssize(room) / each;
    // In pieces that are still in cache for their checksum.
    for (Index done = 0; done < count; done += kBufferElements) {
      const auto piece = room.subspan(done * each, std::min(kBufferElements, count - done) * each);
      checksums_[t] += checksum(in_file + done, fill(piece, state_[t], first + done));
    }
    file.write(offset, room, /*hurry=*/is_awaited_);
    first += count;
  }
}

// Stripes are short, so many are fetched at once. They meet the other ranks' in the page cache.
void CheckpointWriter::write_stripes(ElementFile& file, std::size_t t) {
  const ShardedTensor& tensor = state_[t];
  const Index each = bytes_per_element(tensor.precision);
  for (Index first = tensor.owned.begin; first < tensor.owned.end && !is_abandoned_;) {
    const auto room = file.room_at(0, std::min(kBufferElements, tensor.owned.end - first), each);
    const std::span<const float> values = fill(room, tensor, first);
    tensor.held.for_each_run({first, first + std::ssize(values)}, [&](Range run, Index in_file) {
      checksums_[t] += checksum(in_file, values.subspan(run.begin - first, run.size()));
      file.write(offsets_[t] + in_file * each, room.subspan((run.begin - first) * each, run.size() * each),
                 /*hurry=*/true);
    });
    first += std::ssize(values);
  }
}

void CheckpointWriter::publish() {
  if (!ranks_.is_root()) return;
  ElementFile file(partial_);
  const SaveTime time{static_cast<std::uint64_t>(microseconds_to_write_)};
  file.write(offsets_[state_.size()], std::as_bytes(std::span(checksums_)), /*hurry=*/true);
  file.write(offsets_.back(), std::as_bytes(std::span(&time, 1)), /*hurry=*/true);
  file.sync();
  rename_durably(partial_, path_);
  on_durable_();
}

void CheckpointWriter::remove_partial() const noexcept {
  std::error_code ignored;
  if (ranks_.is_root()) std::filesystem::remove(partial_, ignored);
}

}  // namespace lockstep::store
