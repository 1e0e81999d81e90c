#include "zero/storage.hpp"

#include <fmt/core.h>

#include <algorithm>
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

void Extent::read_bytes(std::byte* to) const {
  if (bytes.empty()) return;
  if (tier == Tier::disk) return file->read(bytes.begin, {to, to + bytes.size()});
  if (tier == Tier::device) return ops::copy_bytes_to_host(memory().data, to, bytes.size());
  std::copy_n(memory().data, bytes.size(), to);
}

void Extent::write_bytes(const std::byte* from) const {
  if (bytes.empty()) return;
  if (tier == Tier::disk) return file->write(bytes.begin, {from, from + bytes.size()});
  if (tier == Tier::device) return ops::copy_bytes_to_device(from, memory().data, bytes.size());
  std::copy_n(from, bytes.size(), memory().data);
}

void Extent::read(Index first, std::span<float> to) const {
  if (precision == Precision::fp32)
    return slice(first, std::ssize(to)).read_bytes(std::as_writable_bytes(to).data());
  with_storage_type(precision, [&]<class Real>(Real /*zero*/) {
    std::vector<Real> narrow(to.size());
    slice(first, std::ssize(to)).read_bytes(std::as_writable_bytes(std::span(narrow)).data());
    std::ranges::copy(narrow, to.begin());
  });
}

void Extent::write(Index first, std::span<const float> from) const {
  if (precision == Precision::fp32)
    return slice(first, std::ssize(from)).write_bytes(std::as_bytes(from).data());
  with_storage_type(precision, [&]<class Real>(Real /*zero*/) {
    const std::vector<Real> narrow(from.begin(), from.end());
    slice(first, std::ssize(from)).write_bytes(std::as_bytes(std::span(narrow)).data());
  });
}

Memory whole_pages(Memory memory) {
  if (memory.empty()) return memory;
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory.data));
  return memory.slice({round_up(address, aio::kPage) - address, memory.size});
}

Storage::Storage(const comm::Communicator& ranks, const Sharding& sharding) {
  if (!sharding.uses(Tier::disk)) return;
  const Offload& settings = sharding.settings().offload;
  unused_ = {0, sharding.bytes_in(Tier::disk).total()};
  ranks.agree("the others to reserve their disk space", [&] {
    file_.emplace(settings.path, unused_.size(), settings.io.direct);
    queue_ = aio::make_queue(*file_, settings.io);
  });
  for (Index number = 0; number < settings.buffers && sharding.bounce_bytes() > 0; ++number)
    bounces_.push_back({allocate("zero::bounce", Tier::host, sharding.bounce_bytes()).memory()});
}

Extent Storage::allocate(const char* label, Tier tier, Index bytes) {
  if (bytes == 0) return {tier};
  if (tier == Tier::device) return on_device(on_device_.emplace_back(label, bytes).memory());
  if (tier == Tier::host) {
    ops::PinnedVector<std::byte>& memory = on_host_.emplace_back(bytes + aio::kPage);
    return {tier, {0, bytes}, whole_pages({memory.data(), std::ssize(memory)}).data};
  }
  if (!file_ || bytes > unused_.size())
    throw std::logic_error(fmt::format("{} is not in the memory plan", label));
  unused_.begin += bytes;
  return {tier, {unused_.begin - bytes, unused_.begin}, nullptr, &*file_};
}

Memory Storage::take_bounce_buffer(Index bytes) {
  BounceBuffer& bounce = bounces_[bounces_taken_++ % std::ssize(bounces_)];
  wait(std::exchange(bounce.user, {in_flight_.end}));
  return bounce.memory.slice({0, bytes});
}

void Storage::start_copy(Move& move, Memory from, Memory to, Tier destination) {
  destination == Tier::host ? stream_.copy_to_host(from, host_span(to))
                            : stream_.copy_to_device(host_span(from), to);
  move.copied.record(stream_);
}

Storage::Request Storage::start(const Extent& from, const Extent& to) {
  if (from.bytes.empty()) return {};
  wait({in_flight_.end - aio::Queue::kSlots});
  const Index slot = in_flight_.end % aio::Queue::kSlots;
  Move& move = moves_[slot];
  const bool touches_device = from.tier == Tier::device || to.tier == Tier::device;
  if (touches_device) {
    kernels_launched_.record(ops::Stream::of_kernels());
    stream_.wait(kernels_launched_);
  }

  const bool bounces = touches_device && !bounces_.empty();
  if (from.tier == Tier::disk) {
    const Memory memory = bounces ? take_bounce_buffer(to.bytes.size()) : to.memory();
    move.bounced = bounces ? memory : Memory{};
    move.destination = to.memory();
    queue_->start(slot, {Direction::read, from.bytes.begin, host_span(memory)});
  } else if (to.tier == Tier::disk) {
    const Memory memory = bounces ? take_bounce_buffer(from.bytes.size()) : from.memory();
    if (bounces) {
      start_copy(move, from.memory(), memory, Tier::host);
      wait_for_copy(move.copied);
    }
    queue_->start(slot, {Direction::write, to.bytes.begin, host_span(memory)});
  } else {
    start_copy(move, from.memory(), to.memory(), to.tier);
  }
  return {in_flight_.end++};
}

void Storage::wait(Request request) {
  for (; in_flight_.begin <= request.number; ++in_flight_.begin) {
    const Index slot = in_flight_.begin % aio::Queue::kSlots;
    Move& move = moves_[slot];
    if (queue_) queue_->wait(slot);
    if (!move.bounced.empty())
      start_copy(move, std::exchange(move.bounced, {}), move.destination, Tier::device);
    wait_for_copy(move.copied);
  }
}

void Storage::flush() const {
  if (file_) file_->flush();
}

}  // namespace lockstep::zero
