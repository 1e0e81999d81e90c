// A team takes one task of DeltaChunks after another, in its own part of the workspace.
#include <algorithm>

#include "portable/delta_chunks.hpp"
#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// Narrow enough for a few heads to occupy a GPU.
constexpr Index kDeltaStripWidth = 32;

struct TeamThreads {
  static constexpr int kRows = 4;  // of a lane's piece of a product, which is a pack wide

  const Team& team;

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void each(Index rows, Index cols, const Body& body) const {
    const int width = static_cast<int>(cols);
    team_for(team, rows * cols, [&](int at) { body(at / width, at % width); });
    team.team_barrier();
  }

  template <class Use>
  KOKKOS_FORCEINLINE_FUNCTION void dots(Block a, Block b, const Use& use) const {
    each(1, a.rows, [&](Index /*row*/, Index i) {
      Pack sums{};
      for (Index j = 0; j < a.cols; j += kPack)
        sums = sums + load(&a(i, j), width_at(a.cols, j)) * load(&b(i, j), width_at(a.cols, j));
      use(i, sum_of(sums));
    });
  }

  KOKKOS_FUNCTION void multiply(Block a, Block b, Block c, Transposed which, bool adds) const {
    const Index depth = which == Transposed::a ? a.rows : a.cols;
    each(ceil_div(c.rows, kRows), ceil_div(c.cols, kPack), [&](Index piece, Index pack) {
      const Index col = pack * kPack;
      const int width = width_at(c.cols, col);
      Pack sums[kRows] = {};
      for (Index k = 0; k < depth; ++k) {
        const Pack right = which == Transposed::b
                               ? pack_of([&](int j) { return j < width ? b(col + j, k) : 0.0F; })
                               : load(&b(k, col), width);
        for (int r = 0; r < kRows; ++r) {
          const Index row = piece * kRows + r;
          if (row < c.rows) sums[r] = sums[r] + (which == Transposed::a ? a(k, row) : a(row, k)) * right;
        }
      }
      for (int r = 0; r < kRows; ++r) {
        float* const to = c.row(piece * kRows + r) + col;
        if (piece * kRows + r < c.rows) store(to, width, adds ? sums[r] + load(to, width) : sums[r]);
      }
    });
  }

  template <class Byte>
  KOKKOS_FUNCTION void read(const BasicTensor<Byte>& from, Index row, Index col, Block to) const {
    each(to.rows, ceil_div(to.cols, kPack), [&](Index i, Index pack) {
      const int width = width_at(to.cols, pack * kPack);
      store(&to(i, pack * kPack), width, load(from, row + i, col + pack * kPack, width));
    });
  }

  KOKKOS_FUNCTION void write(Block from, const Tensor& to, Index row, Index col) const {
    each(from.rows, ceil_div(from.cols, kPack), [&](Index i, Index pack) {
      const int width = width_at(from.cols, pack * kPack);
      store(to, row + i, col + pack * kPack, width, load(&from(i, pack * kPack), width));
    });
  }
};

using TeamChunks = DeltaChunks<TeamThreads>;

template <class Task>
struct EachDeltaTask {
  ops::DeltaRule rule;
  Index tasks;
  Task task;

  KOKKOS_FUNCTION void operator()(const Team& team) const {
    const TeamThreads threads{team};
    TeamChunks chunks(threads, rule, &rule.workspace[team.league_rank() * rule.shape.team_workspace()]);
    for (Index number = team.league_rank(); number < tasks; number += team.league_size())
      task(chunks, number);
  }
};

// task(chunks, number) for each number below `tasks`.
template <class Task>
void for_each_delta_task(ops::Target target, const char* label, const ops::DeltaRule& rule, Index tasks,
                         const Task& task) {
  const Index teams = std::min(tasks, rule.workspace.size / rule.shape.team_workspace());
  for_each_team(target, label, {teams}, EachDeltaTask<Task>{rule, tasks, task});
}

}  // namespace

void Kernels::delta_rule_forward(const ops::DeltaRule& rule) const {
  const ops::DeltaShape shape = rule.shape;
  for_each_delta_task(
      target(), "ops::delta_rule::forward", rule, DeltaStrip::count(shape, kDeltaStripWidth, rule.samples()),
      KOKKOS_LAMBDA(TeamChunks & chunks, Index task) {
        chunks.forward(DeltaStrip::of(shape, kDeltaStripWidth, task));
      });
}

void Kernels::delta_rule_backward(const ops::DeltaRule& rule, ConstTensor d_out,
                                  const ops::DeltaInputs<Tensor>& d, Vector<float> scratch) const {
  const ops::DeltaShape shape = rule.shape;
  const DeltaBackward backward(rule, d_out, d, scratch);
  for_each_delta_task(
      target(), "ops::delta_rule::backward_states", rule,
      DeltaStrip::count(shape, kDeltaStripWidth, rule.samples()),
      KOKKOS_LAMBDA(TeamChunks & chunks, Index task) {
        chunks.backward_states(DeltaStrip::of(shape, kDeltaStripWidth, task), backward);
      });
  for_each_delta_task(
      target(), "ops::delta_rule::backward_inputs", rule, rule.samples() * rule.chunks() * shape.key_heads,
      KOKKOS_LAMBDA(TeamChunks & chunks, Index task) { chunks.backward_inputs(task, backward); });
  backward.add_up_terms(target());
}

void Kernels::cached_delta_rule(const ops::DeltaRule& rule, const ops::Continuation& next) const {
  const ops::DeltaShape shape = rule.shape;
  for_each_delta_task(
      target(), "ops::cached_delta_rule", rule, DeltaStrip::count(shape, kDeltaStripWidth, next.states.rows),
      KOKKOS_LAMBDA(TeamChunks & chunks, Index task) {
        chunks.decode(DeltaStrip::of(shape, kDeltaStripWidth, task), next);
      });
}

}  // namespace lockstep::portable
