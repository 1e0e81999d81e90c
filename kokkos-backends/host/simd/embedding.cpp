#include <algorithm>

#include "host/simd/kernels.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

void Kernels::embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const {
  if (is_quantised(tokens.table.precision)) return portable::Kernels::embed_forward(tokens, positions, x);
  workers_.run_pieces("host::embed::forward", x.rows, ops::kNormChunkRows, [&](Range rows) HWY_ATTR {
    for (Index t = rows.begin; t < rows.end; ++t) {
      const Index row = tokens.ids[t] - tokens.first_id;
      const ConstRow token = row >= 0 && row < tokens.table.rows ? row_in(tokens.table, row) : ConstRow{};
      const ConstRow position =
          positions.table.empty() ? ConstRow{} : row_in(positions.table, positions.ids[t]);
      const Row to = row_in(x, t);
      const Floats scale = splat(tokens.scale);
      for_each_vector(x.cols, [&](auto at) HWY_ATTR {
        const Floats value = token.data != nullptr ? scale * at.load(token) : zeros();
        at.store(position.data != nullptr ? value + at.load(position) : value, to);
      });
    }
  });
}

// Each part of a row belongs to one task, which adds its terms in the order of the tokens. Rows are cut so
// that a frequent token is not one thread's work.
void Kernels::embed_backward(const ops::Lookup& lookup, ConstTensor d_x, Tensor d_table,
                             bool accumulate) const {
  const Matrix<float> table = d_table.as<float>();
  if (!accumulate) {
    workers_.run_pieces("host::embed::clear", table.rows, 64, [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) std::fill_n(table.row(row), table.cols, 0.0F);
    });
  }
  constexpr Index kCols = 256;
  constexpr Index kBuckets = 16;
  const Index tasks = ceil_div(d_x.cols, kCols) * kBuckets;
  workers_.run("host::embed::backward", tasks, [&](Index task, float* /*scratch*/) HWY_ATTR {
    const Range cols = piece_of(d_x.cols, kCols, task / kBuckets);
    const Floats scale = splat(lookup.scale);
    for (Index t = 0; t < lookup.ids.size; ++t) {
      const Index row = lookup.ids[t] - lookup.first_id;
      if (row % kBuckets != task % kBuckets || row < 0 || row >= table.rows) continue;
      if (lookup.ids[t] == lookup.padding_id) continue;
      float* const sum = &table(row, cols.begin);
      const ConstRow term = row_in(d_x, t, cols.begin);
      const bool replaces = lookup.replaces;
      for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
        at.store((replaces ? zeros() : at.load(sum)) + scale * at.load(term), sum);
      });
    }
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
