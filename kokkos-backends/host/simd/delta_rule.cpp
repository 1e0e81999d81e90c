// A thread takes a task of portable::DeltaChunks by itself, in its scratch memory.
#include "portable/delta_chunks.hpp"
// That is compiled for any processor, and its elementwise steps become vector code where they are inlined
// here.
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

using portable::Block;
using portable::DeltaStrip;
using portable::Transposed;

struct OneThread {
  float* packed;  // a transposed right factor

  template <class Body>
  HWY_NOINLINE static void each(Index rows, Index cols, const Body body) {
    for (Index i = 0; i < rows; ++i) {
#pragma omp simd
      for (Index j = 0; j < cols; ++j) body(i, j);
    }
  }

  template <class Use>
  HWY_NOINLINE static void dots(Block a, Block b, const Use use) {
    for (Index i = 0; i < a.rows; ++i) {
      use(i, sum_along(a.cols, [&](auto at, Floats& sums) HWY_ATTR {
            sums = hn::MulAdd(at.load(a.row(i)), at.load(b.row(i)), sums);
          }));
    }
  }

  void multiply(Block a, Block b, Block c, Transposed which, bool adds) const {
    if (which == Transposed::b) {
      const Block turned{packed, b.cols, b.rows, padded_stride(b.rows)};
      pack_floats(tensor_of(b), Depth::across, true, {turned.data, turned.stride, kTileCols});
      b = turned;
    }
    kFloatMultiplier.multiply({.a = a.data,
                               .a_stride = a.stride,
                               .a_transposed = which == Transposed::a,
                               .b = b.data,
                               .b_stride = b.stride,
                               .depth = b.rows,
                               .c = c,
                               .addend = adds ? c.data : nullptr,
                               .addend_stride = c.stride,
                               .b_panel_stride = kTileCols});
  }

  static void read(ConstTensor from, Index row, Index col, Block to) {
    copy_rows(from.slice_rows({row, row + to.rows}).slice_cols({col, col + to.cols}), tensor_of(to));
  }
  static void write(Block from, Tensor to, Index row, Index col) {
    copy_rows(tensor_of(from), to.slice_rows({row, row + from.rows}).slice_cols({col, col + from.cols}));
  }
};

using ThreadChunks = portable::DeltaChunks<OneThread>;

template <class Work>
void run_delta_tasks(const Workers& workers, const char* label, const ops::DeltaRule& rule, Index tasks,
                     const Work& work) {
  workers.run(label, tasks, [&](Index task, float* scratch) {
    Buffers buffers(scratch);
    float* const memory = buffers.take(rule.shape.team_workspace());
    const OneThread thread{buffers.take(ops::kWidestDeltaHead * padded_stride(ops::kWidestDeltaHead))};
    ThreadChunks chunks(thread, rule, memory);
    work(chunks, task);
  });
}

// work(chunks, strip). A head is cut only if threads would otherwise idle: each strip prepares the chunks
// again.
template <class Work>
void run_delta_strips(const Workers& workers, const char* label, const ops::DeltaRule& rule, Index sequences,
                      const Work& work) {
  const Index width = rule.shape.strip_width(sequences, workers.count());
  run_delta_tasks(
      workers, label, rule, DeltaStrip::count(rule.shape, width, sequences),
      [&](ThreadChunks& chunks, Index task) { work(chunks, DeltaStrip::of(rule.shape, width, task)); });
}

}  // namespace

void Kernels::delta_rule_forward(const ops::DeltaRule& rule) const {
  run_delta_strips(workers_, "host::delta_rule::forward", rule, rule.samples(),
                   [](ThreadChunks& chunks, const DeltaStrip& strip) { chunks.forward(strip); });
}

void Kernels::delta_rule_backward(const ops::DeltaRule& rule, ConstTensor d_out,
                                  const ops::DeltaInputs<Tensor>& d, Vector<float> scratch) const {
  const portable::DeltaBackward backward(rule, d_out, d, scratch);
  run_delta_strips(
      workers_, "host::delta_rule::backward_states", rule, rule.samples(),
      [&](ThreadChunks& chunks, const DeltaStrip& strip) { chunks.backward_states(strip, backward); });
  run_delta_tasks(workers_, "host::delta_rule::backward_inputs", rule,
                  rule.samples() * rule.chunks() * rule.shape.key_heads,
                  [&](ThreadChunks& chunks, Index task) { chunks.backward_inputs(task, backward); });
  backward.add_up_terms(target());
}

void Kernels::cached_delta_rule(const ops::DeltaRule& rule, const ops::Continuation& next) const {
  run_delta_strips(workers_, "host::cached_delta_rule", rule, next.states.rows,
                   [&](ThreadChunks& chunks, const DeltaStrip& strip) { chunks.decode(strip, next); });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
