#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/communicator.hpp"

namespace lockstep::comm {

// Messages of any length between two ranks that take turns, and that look for them only between long pieces
// of work. Neither ever waits for the other.
class Mailbox {
 public:
  // `ranks` must outlive it, and carry no other messages between these two.
  Mailbox(const Communicator& ranks, int peer);
  Mailbox(const Mailbox&) = delete;
  // Waits until the last message is on its way. None may be awaited.
  ~Mailbox();

  // The one before must have been answered.
  void send(std::string message);
  // The peer's next message, once all of it is here.
  std::optional<std::string> poll();

 private:
  struct Buffers;

  const Communicator& ranks_;
  int peer_;
  std::unique_ptr<Buffers> buffers_;
};

}  // namespace lockstep::comm
