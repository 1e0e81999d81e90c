#include "zero/storage.hpp"

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "comm/waiting.hpp"

namespace lockstep::zero {
namespace {

using Direction = aio::Request::Direction;

std::span<std::byte> host_span(Memory memory) { return {memory.data, static_cast<std::size_t>(memory.size)}; }

void wait_for_copy(const ops::Event& copied) {
  comm::wait_until("a copy between the host and the GPU", [&] { return copied.done(); });
}

}  // namespace

Memory whole_pages(Memory memory) {
  if (memory.empty()) return memory;
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory.data));
  return memory.slice({round_up(address, aio::kPage) - address, memory.size});
}

Storage::Storage(const comm::Communicator& ranks, const Sharding& sharding) {
  if (!sharding.uses(Home::disk)) return;
  const Offload& settings = sharding.settings().offload;
  unused_ = {0, sharding.kept_in(Home::disk).total()};
  ranks.agree("the others to reserve their disk space", [&] {
    file_.emplace(settings.path, unused_.size(), settings.io.direct);
    queue_ = aio::make_queue(*file_, settings.io);
  });
  for (Index number = 0; number < settings.buffers && sharding.staging_bytes() > 0; ++number)
    stagings_.push_back({allocate("zero::staging", Home::host, sharding.staging_bytes()).memory()});
}

Extent Storage::allocate(const char* label, Home home, Index bytes) {
  if (bytes == 0) return {home};
  if (home == Home::device) return on_device(on_device_.emplace_back(label, bytes).memory());
  if (home == Home::host) {
    ops::PinnedVector<std::byte>& memory = on_host_.emplace_back(bytes + aio::kPage);
    return {home, {0, bytes}, whole_pages({memory.data(), std::ssize(memory)}).data};
  }
  if (!file_ || bytes > unused_.size())
    throw std::logic_error(fmt::format("{} is not in the memory plan", label));
  unused_.begin += bytes;
  return {home, {unused_.begin - bytes, unused_.begin}, nullptr, &*file_};
}

Memory Storage::take_staging(Index bytes) {
  Staging& staging = stagings_[stagings_taken_++ % std::ssize(stagings_)];
  wait(std::exchange(staging.user, {in_flight_.end}));
  return staging.memory.slice({0, bytes});
}

void Storage::start_copy(Move& move, Memory from, Memory to, Home destination) {
  destination == Home::host ? stream_.copy_to_host(from, host_span(to))
                            : stream_.copy_to_device(host_span(from), to);
  move.copied.record(stream_);
}

Storage::Ticket Storage::start(const Extent& from, const Extent& to) {
  if (from.bytes.empty()) return {};
  wait({in_flight_.end - aio::Queue::kSlots});
  const Index slot = in_flight_.end % aio::Queue::kSlots;
  Move& move = moves_[slot];
  const bool touches_device = from.home == Home::device || to.home == Home::device;
  if (touches_device) {
    kernels_launched_.record(ops::Stream::of_kernels());
    stream_.wait(kernels_launched_);
  }

  const bool is_staged = touches_device && !stagings_.empty();
  if (from.home == Home::disk) {
    const Memory memory = is_staged ? take_staging(to.bytes.size()) : to.memory();
    move.staged = is_staged ? memory : Memory{};
    move.destination = to.memory();
    queue_->start(slot, {Direction::read, from.bytes.begin, host_span(memory)});
  } else if (to.home == Home::disk) {
    const Memory memory = is_staged ? take_staging(from.bytes.size()) : from.memory();
    if (is_staged) {
      start_copy(move, from.memory(), memory, Home::host);
      wait_for_copy(move.copied);
    }
    queue_->start(slot, {Direction::write, to.bytes.begin, host_span(memory)});
  } else {
    start_copy(move, from.memory(), to.memory(), to.home);
  }
  return {in_flight_.end++};
}

void Storage::wait(Ticket ticket) {
  for (; in_flight_.begin <= ticket.number; ++in_flight_.begin) {
    const Index slot = in_flight_.begin % aio::Queue::kSlots;
    Move& move = moves_[slot];
    if (queue_) queue_->wait(slot);
    if (!move.staged.empty())
      start_copy(move, std::exchange(move.staged, {}), move.destination, Home::device);
    wait_for_copy(move.copied);
  }
}

void Storage::flush() const {
  if (file_) file_->flush();
}

}  // namespace lockstep::zero
