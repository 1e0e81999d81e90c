#pragma once

#include "core/view.hpp"
#include "ops/kernels.hpp"

namespace lockstep::model {

// The sizes of a micro-batch that every layer needs.
struct BatchShape {
  Index samples;
  Index sequence;
  Precision precision;
  ops::Target target;  // which decides how rows are padded

  Index tokens() const { return samples * sequence; }
  BatchShape with_tokens(Index count) const { return {1, count, precision, target}; }
};

// Hands out borrowed memory as activations. Without memory it only counts, so the code that lays a unit's
// buffers out is also the code that plans their size.
class Arena {
 public:
  explicit Arena(const BatchShape& shape, Memory memory = {}) : shape_(shape), memory_(memory) {}

  // [tokens, cols]
  Tensor per_token(Index cols) { return tensor(shape_.tokens(), cols); }

  // On a CPU rows are an odd number of cache lines apart: at a power of two, a column would fall into a few
  // cache sets. A GPU hashes its addresses, and only wants whole lines.
  Tensor tensor(Index rows, Index cols) { return tensor(rows, cols, shape_.precision); }
  Tensor tensor(Index rows, Index cols, Precision precision) {
    const Index element = bytes_per_element(precision);
    const Index row_bytes = (ceil_div(cols * element, line()) | (is_on_cpu() ? 1 : 0)) * line();
    return {take(rows * row_bytes), precision, rows, cols, row_bytes / element};
  }

  Vector<float> floats(Index count) { return vector<float>(count); }
  Vector<std::int32_t> integers(Index count) { return vector<std::int32_t>(count); }

  Memory bytes(Index count) { return {take(round_up(count, line())), count}; }

  const BatchShape& shape() const { return shape_; }
  Index used() const { return used_; }

 private:
  bool is_on_cpu() const { return shape_.target == ops::Target::cpu; }
  Index line() const { return is_on_cpu() ? 64 : 128; }

  template <class T>
  Vector<T> vector(Index count) {
    return {reinterpret_cast<T*>(take(round_up(count * Index{sizeof(T)}, line()))), count};
  }

  std::byte* take(Index bytes) {
    std::byte* const start = memory_.empty() ? nullptr : memory_.data + used_;
    used_ += bytes;
    return start;
  }

  BatchShape shape_;
  Memory memory_;
  Index used_ = 0;
};

// [the batch's tokens, width]: what passes between two units.
struct Activations {
  BatchShape batch;
  Index width;

  // Empty if `memory` is.
  Tensor in(Memory memory) const { return memory.empty() ? Tensor{} : Arena(batch, memory).per_token(width); }
  Index bytes() const {
    Arena counter(batch);
    counter.per_token(width);
    return counter.used();
  }
};

// The bytes that allocate(Arena&) takes.
template <class Allocate>
Index measure(const BatchShape& shape, const Allocate& allocate) {
  Arena counter(shape);
  allocate(counter);
  return counter.used();
}

}  // namespace lockstep::model
