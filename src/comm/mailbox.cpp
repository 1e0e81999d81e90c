#include "comm/mailbox.hpp"

#include <exception>
#include <tuple>
#include <utility>

namespace lockstep::comm {

// A message travels as its length, and then its bytes.
struct Mailbox::Buffers {
  struct Message {
    std::size_t length = 0;
    std::string bytes;
    Pending pending;
  } out, in;
  enum class Awaited { nothing, length, bytes } awaited = Awaited::nothing;
};

Mailbox::Mailbox(const Communicator& ranks, int peer)
    : ranks_(ranks), peer_(peer), buffers_(std::make_unique<Buffers>()) {}

Mailbox::~Mailbox() {
  // MPI may still write to them while the error is reported.
  if (std::uncaught_exceptions() > 0) std::ignore = buffers_.release();
  if (buffers_) buffers_->out.pending.wait("a rank to take its last message");
}

void Mailbox::send(std::string message) {
  Buffers::Message& out = buffers_->out;
  out.pending.wait("a message to leave");
  out.bytes = std::move(message);
  out.length = out.bytes.size();
  ranks_.send(std::as_bytes(std::span(&out.length, 1)), peer_, /*tag=*/0, out.pending);
  ranks_.send(std::as_bytes(std::span(out.bytes)), peer_, /*tag=*/0, out.pending);
}

std::optional<std::string> Mailbox::poll() {
  using Awaited = Buffers::Awaited;
  auto& [out, in, awaited] = *buffers_;
  out.pending.test();
  if (awaited == Awaited::nothing) {
    ranks_.receive(std::as_writable_bytes(std::span(&in.length, 1)), peer_, /*tag=*/0, in.pending);
    awaited = Awaited::length;
  }
  if (awaited == Awaited::length && in.pending.test()) {
    in.bytes.resize(in.length);
    ranks_.receive(std::as_writable_bytes(std::span(in.bytes)), peer_, /*tag=*/0, in.pending);
    awaited = Awaited::bytes;
  }
  if (awaited != Awaited::bytes || !in.pending.test()) return std::nullopt;
  awaited = Awaited::nothing;
  return std::exchange(in.bytes, {});
}

}  // namespace lockstep::comm
