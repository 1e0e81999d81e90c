#include "comm/gpu/link.hpp"

namespace lockstep::comm {

bool has_nccl() { return false; }
std::unique_ptr<Link> make_nccl_link(const Communicator& /*ranks*/) { return nullptr; }

}  // namespace lockstep::comm
