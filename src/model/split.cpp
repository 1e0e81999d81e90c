#include "model/split.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "comm/collectives.hpp"
#include "core/error.hpp"

namespace lockstep::model {
namespace {

constexpr std::string_view kAwaitedParts = "the other parts of a layer";

// The gaps between the rows travel too, which saves packing them. Nothing reads them.
Tensor as_one_row(Tensor matrix) {
  return dense_tensor(matrix.data, matrix.precision, 1, (matrix.rows - 1) * matrix.stride + matrix.cols);
}

// Rounded up to equal shares, so that it is enough for any shorter message too.
Index scratch_for(const comm::ProcessGroup& line, const BatchShape& batch, Index hidden) {
  if (line.ranks() == 1) return 0;
  const Index elements = as_one_row(Arena(batch).per_token(hidden)).cols;
  return comm::scratch_bytes(line.topology, line.rank, round_up(elements, Index{64} * line.ranks()),
                             batch.precision);
}

}  // namespace

// Products like widths that are multiples of 64, so shares are cut there unless that unbalances them.
Shares Split::shares(Index width) const {
  constexpr Index kFewestGrains = 16;
  const int parts = line.ranks();
  Index grain = 64;
  while (grain > 1 && width % (grain * parts) != 0 && width < kFewestGrains * grain * parts) grain /= 2;
  return {width, parts, grain};
}

Shares Split::head_shares(const Settings& settings) const {
  const Index together = only_decodes ? 1 : settings.heads / settings.kv_heads;
  return {settings.query_width(), line.ranks(), together * settings.head_size};
}

Heads Split::heads(const Settings& settings) const {
  const Index group = settings.heads / settings.kv_heads;
  const Range cols = head_shares(settings).of(line.rank);
  const Range queries{cols.begin / settings.head_size, cols.end / settings.head_size};
  return {queries, {queries.begin / group, ceil_div(queries.end, group)}, group};
}

Index most_parts(const Settings& settings, bool only_decodes) {
  if (settings.takes_images()) return 1;
  const Index of_attention = only_decodes ? std::min(settings.heads, settings.hidden) : settings.kv_heads;
  return std::min({of_attention, settings.ffn_hidden, settings.vocabulary});
}

void check_split(const Settings& settings, const Split& split) {
  const Index most = most_parts(settings, split.only_decodes);
  if (split.is_whole() || split.line.ranks() <= most) return;
  const char* const key = most == settings.heads        ? "heads"
                          : most == settings.kv_heads   ? "kv_heads"
                          : most == settings.ffn_hidden ? "ffn_hidden"
                                                        : "vocabulary";
  throw SettingError(
      "parallel.tensor",
      fmt::format("is more than model.{0} = {1}, and each rank needs at least one of those; use "
                  "at most {1}, and parallel.pipeline or zero.stage = 3 to save more memory",
                  key, most));
}

Exchange::Exchange(const Split& split, const BatchShape& batch, Index hidden)
    : part_(split.line.rank),
      parts_(split.line.ranks()),
      scratch_bytes_(scratch_for(split.line, batch, hidden)) {}

void Exchange::add_up(const Pass& pass, Tensor term, Memory scratch) const {
  if (parts_ == 1) return;
  pass.peers->wait(pass.peers->start(comm::Allreduce{as_one_row(term), scratch}), kAwaitedParts);
}

void Exchange::gather_columns(const Pass& pass, const Shares& shares, ConstTensor mine, Tensor whole,
                              Memory packed) const {
  if (parts_ == 1) return;
  if (whole.rows == 1 || packed.empty()) {
    comm::Request last;
    for (Index row = 0; row < whole.rows; ++row) {
      last =
          pass.peers->start(comm::AllGather{mine.slice_rows({row, row + 1}), whole.slice_rows({row, row + 1}),
                                            [&shares](int part) { return shares.of(part); }});
    }
    pass.peers->wait(last, kAwaitedParts);
    return pass.peers->finish();
  }

  // One part's columns after another's, each a dense matrix.
  const Tensor all = dense_tensor(packed.data, whole.precision, 1, whole.rows * whole.cols);
  const auto place = [&shares, rows = whole.rows](int part) {
    return Range{rows * shares.of(part).begin, rows * shares.of(part).end};
  };
  const auto matrix_of = [&](int part) {
    return dense_tensor(all.slice_cols(place(part)).data, whole.precision, whole.rows,
                        shares.of(part).size());
  };
  pass.kernels.convert(mine, matrix_of(part_));
  pass.peers->wait(pass.peers->start(comm::AllGather{all.slice_cols(place(part_)), all, place}),
                   kAwaitedParts);
  for (int part = 0; part < parts_; ++part) {
    const Tensor to = whole.slice_cols(shares.of(part));
    if (to.data != mine.data) pass.kernels.convert(matrix_of(part), to);
  }
}

void Exchange::gather_rows(const Pass& pass, Tensor matrix) const {
  const Tensor all = as_one_row(matrix);
  const Shares rows{all.cols, parts_, matrix.cols};
  gather_columns(pass, rows, all.slice_cols(rows.of(part_)), all, {});
}

}  // namespace lockstep::model
