#pragma once

#include <vector>

#include "model/parameter.hpp"
#include "ops/one_bit.hpp"

namespace lockstep::zero {

// For a rule that compresses: all tensors' packets of signs end to end, in one share a rank. A rank averages
// its share for all. For any other rule it is empty.
class SignLayout {
 public:
  static constexpr Index kPacketBytes = sizeof(ops::SignPacket);

  SignLayout(const model::ParameterList& parameters, bool compresses, int ranks) : ranks_(ranks) {
    for (model::ParameterId id = 0; compresses && id < parameters.count(); ++id)
      firsts_.push_back(packets() + ops::packets_for(parameters[id].size()));
  }

  bool empty() const { return packets() == 0; }
  Index packets() const { return firsts_.back(); }
  Range packets_of(model::ParameterId id) const { return {firsts_[id], firsts_[id + 1]}; }
  Range share(int rank) const { return share_of(packets(), ranks_, rank); }

  Index sign_bytes() const { return packets() * kPacketBytes; }
  Index inbox_bytes(int rank) const { return ranks_ * share(rank).size() * kPacketBytes; }
  static Index error_bytes(Index packets) {
    return packets * ops::SignPacket::kElements * Index{sizeof(float)};
  }
  // Signs and inbox have a copy on the host.
  Index bytes(int rank) const {
    return error_bytes(packets() + share(rank).size()) + 2 * (sign_bytes() + inbox_bytes(rank));
  }

 private:
  int ranks_;
  std::vector<Index> firsts_ = {0};  // of each tensor, and then the number of packets
};

}  // namespace lockstep::zero
