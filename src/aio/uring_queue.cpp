#include <liburing.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "aio/scratch_file.hpp"

namespace lockstep::aio {
namespace {

// A request's blocks are submitted together, as `depth` chains in which the kernel starts each block when the
// one before it is done. So the disk stays busy while every core computes, and no thread has to be woken.
class UringQueue final : public Queue {
 public:
  UringQueue(const ScratchFile& file, const Settings& settings) : file_(file), settings_(settings) {
    io_uring_params parameters{};
    parameters.flags = IORING_SETUP_CQSIZE;
    parameters.cq_entries = kSlots * kMostBlocks;
    check(io_uring_queue_init_params(kMostBlocks, &ring_, &parameters));
    // This came with Linux 5.6, as did the plain reads and writes.
    if ((parameters.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      check(-ENOSYS);
    }
  }
  UringQueue(const UringQueue&) = delete;
  ~UringQueue() override {
    for (const Slot& slot : slots_) {
      while (slot.in_flight > 0 && reap() == 0) continue;
    }
    io_uring_queue_exit(&ring_);
  }

  std::string_view name() const override { return "io_uring"; }

  void start(Index slot, const Request& request) override {
    slots_[slot] = {.request = request};
    const Index length =
        std::max(settings_.block_bytes, round_up(ceil_div(request.size(), kMostBlocks), kPage));
    const Index blocks = ceil_div(request.size(), length);
    for (Index chain = 0; chain < settings_.depth; ++chain) {
      for (Index block = chain; block < blocks; block += settings_.depth)
        prepare(slot, request.part(piece_of(request.size(), length, block)),
                block + settings_.depth < blocks);
    }
    while (slots_[slot].in_flight < blocks) {
      const int submitted = io_uring_submit(&ring_);
      if (submitted != -EINTR && submitted != -EAGAIN) slots_[slot].in_flight += check(submitted);
    }
  }

  void wait(Index slot) override {
    while (slots_[slot].in_flight > 0) check(reap());
    // A block that fails or falls short cancels its chain. Plain calls then finish the work, or say why not.
    const Slot ended = std::exchange(slots_[slot], {});
    if (ended.bytes_done < ended.request.size()) file_.carry_out(ended.request);
  }

 private:
  // In a request. A larger one has larger blocks.
  static constexpr Index kMostBlocks = Settings::kMostDepth;

  struct Slot {
    Request request;
    Index in_flight = 0;  // blocks
    Index bytes_done = 0;
  };

  static int check(int result) {
    if (result < 0) throw std::system_error(-result, std::generic_category(), "cannot use io_uring");
    return result;
  }

  void prepare(Index slot, const Request& block, bool has_successor) {
    io_uring_sqe* const entry = io_uring_get_sqe(&ring_);
    io_uring_prep_rw(block.direction == Request::Direction::read ? IORING_OP_READ : IORING_OP_WRITE, entry,
                     file_.descriptor(), block.memory.data(), block.size(), block.offset);
    entry->flags = has_successor ? IOSQE_IO_LINK : 0;
    entry->user_data = slot;
  }

  // Waits for one block of any request. Returns 0, or an error's negated number.
  int reap() noexcept {
    io_uring_cqe* completion = nullptr;
    if (const int result = io_uring_wait_cqe(&ring_, &completion); result < 0)
      return result == -EINTR ? 0 : result;
    Slot& slot = slots_[completion->user_data];
    --slot.in_flight;
    slot.bytes_done += std::max(completion->res, 0);
    io_uring_cqe_seen(&ring_, completion);
    return 0;
  }

  const ScratchFile& file_;
  Settings settings_;
  io_uring ring_{};
  std::array<Slot, kSlots> slots_;
};

}  // namespace

std::unique_ptr<Queue> make_uring_queue(const ScratchFile& file, const Settings& settings) {
  return std::make_unique<UringQueue>(file, settings);
}

}  // namespace lockstep::aio
