#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "comm/mesh.hpp"
#include "core/index.hpp"
#include "core/view.hpp"
#include "ops/integer_sum.hpp"

// Tensors in this file have one row. Those marked "shared" must come from Transport::allocate or ::common.
namespace lockstep::comm {

// The most elements in one message between nodes.
struct Buckets {
  Index reduce = Index{1} << 18;
  Index gather = Index{1} << 18;
};

// Of a dense tensor.
template <class Byte>
Vector<Byte> bytes_of(BasicTensor<Byte> tensor) {
  return {tensor.data, tensor.rows * tensor.cols * bytes_per_element(tensor.precision)};
}

// The elements of a message that each rank owns. They follow each other in the order of the ranks.
using Partition = std::function<Range(int rank)>;

// For the ranks of one node: each is shown the terms of the first `contributors`, where they lie.
struct ReadTerms {
  ConstTensor term;  // shared
  int contributors;
  std::function<void(std::span<const std::byte* const> terms)> read;
};

// A group has at most this many collectives between nodes at once, so that the oldest is done first.
constexpr Index kMostOnNetwork = 2;

// In place, and in any order: the owner of each part gets its sum, and the other parts are spoilt.
struct ExactReduceScatter {
  Tensor values;  // as fp32, so a double is two elements
  ops::Summand type;
  Partition parts;
  // The same for all these collectives of a group. Its size is the same on all ranks, and any multiple of 64.
  Memory inbox;
};

// The owner of each part adds every rank's term of it: in fp32, and as an ops::OrderedSum of each eight ranks
// in turn.
struct ReduceScatter {
  ConstTensor term;  // shared
  Partition parts;
  Vector<float> sum;  // this rank's part
  Memory inbox;       // inbox_bytes of it
};

// Every rank's part reaches every rank. Nothing is copied onto itself, so `mine` may lie in `whole`, and
// where a node's ranks have one `whole` in common, they only wait for each other.
struct AllGather {
  ConstTensor mine;  // shared
  Tensor whole;      // shared
  Partition parts;
};

// In place: summed likewise, and rounded once, to nearest even.
struct Allreduce {
  Tensor values;   // shared
  Memory scratch;  // scratch_bytes of it
};

struct Broadcast {
  Tensor values;  // shared
  int root;
};

// Messages to and from some of the other ranks. Those between two ranks meet in their order, and none is
// empty. The last members of the two structs are for ranks of one node, which read them in place.
struct SendReceive {
  struct Part {
    int peer;
    Tensor values;
    Index first_in_source = 0;  // of a receive: the element of the sender's `source` at which it begins
  };

  std::span<const Part> sends;     // in the order of (peer - rank) mod ranks
  std::span<const Part> receives;  // in the order of (rank - peer) mod ranks
  ConstTensor source;              // shared; all sends lie in it
};

// Between nodes an allreduce is this, the rounding of its sum into `values`, and an all-gather of its parts.
ReduceScatter first_half(const Allreduce& operands, int rank, int ranks);

// The memory that collectives work in.
struct MessageMemory {
  Index own = 0;     // the most that this rank will allocate
  Index common = 0;  // of which a node has one copy for all its ranks that give the same `part`
  Index part = 0;    // of the model
};

// What one rank has to lend. These need no job, so that memory can be planned.
Index inbox_bytes(const Topology& topology, int rank, const Partition& parts, Precision precision);
Index scratch_bytes(const Topology& topology, int rank, Index elements, Precision precision);

// Stands for a collective that has been started. The default one is finished.
struct Request {
  Index number = -1;
};

// Asynchronous collectives over one group of ranks, which all start the same ones in the same order. The
// buffers belong to a collective until this rank has waited for it.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual const Topology& topology() const = 0;

  virtual Request start(const ReadTerms& operands) = 0;
  virtual Request start(const ExactReduceScatter& operands) = 0;
  virtual Request start(const ReduceScatter& operands) = 0;
  virtual Request start(const AllGather& operands) = 0;
  virtual Request start(const Allreduce& operands) = 0;
  virtual Request start(const Broadcast& operands) = 0;
  virtual Request start(const SendReceive& operands) = 0;

  // Does what can be done without waiting.
  virtual void progress() = 0;
  // The part of that which launches no kernel.
  virtual void move_bytes() {}
  // `awaited` completes "waiting for ...", in the report of a rank that hangs.
  virtual void wait(Request request, std::string_view awaited) = 0;
  // Until an AllGather's `whole` can be read. That can be a message's time before the others confirm theirs.
  virtual void wait_to_read(Request request, std::string_view awaited) { wait(request, awaited); }
  // Waits for all that has been started. During an error it soon gives up, since the others may never come.
  virtual void finish() = 0;
};

}  // namespace lockstep::comm
