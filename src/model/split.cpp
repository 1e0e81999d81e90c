#include "model/split.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"

namespace lockstep::model {
namespace {

// Products like widths that are multiples of 64, so shares are cut there unless that unbalances them.
Range share_of_width(Index width, int parts, int part) {
  constexpr Index kFewestGrains = 16;
  Index grain = 64;
  while (grain > 1 && width % (grain * parts) != 0 && width < kFewestGrains * grain * parts) grain /= 2;
  return share_of(width, parts, part, grain);
}

// The gaps between the rows travel too, which saves packing them. Nothing reads them.
Tensor as_one_row(Tensor matrix) {
  return dense_tensor(matrix.data, matrix.precision, 1, (matrix.rows - 1) * matrix.stride + matrix.cols);
}

// Rounded up to equal shares, so that it is enough for any shorter message too.
Index scratch_for(const comm::Line& line, const BatchShape& batch, Index hidden) {
  if (line.ranks() == 1) return 0;
  const Index elements = as_one_row(Carver(batch).per_token(hidden)).cols;
  return comm::scratch_bytes(line.topology, line.rank, round_up(elements, Index{64} * line.ranks()),
                             batch.precision);
}

}  // namespace

Range Split::share(Index width) const { return share_of_width(width, line.ranks(), line.rank); }

Heads Split::heads(const Settings& settings) const {
  const Index group = settings.heads / settings.kv_heads;
  const Range queries = share_of(settings.heads, line.ranks(), line.rank, repeats_kv_heads ? 1 : group);
  return {queries, {queries.begin / group, ceil_div(queries.end, group)}, group};
}

Index most_parts(const Settings& settings, bool repeats_kv_heads) {
  return std::min(
      {repeats_kv_heads ? settings.heads : settings.kv_heads, settings.ffn_hidden, settings.vocabulary});
}

void check_split(const Settings& settings, const Split& split) {
  const Index most = most_parts(settings, split.repeats_kv_heads);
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
  pass.peers->wait(pass.peers->start(comm::Allreduce{as_one_row(term), scratch}),
                   "the other parts of a layer");
}

void Exchange::gather_columns(const Pass& pass, Tensor matrix) const {
  if (parts_ == 1) return;
  const comm::Parts shares = [cols = matrix.cols, parts = parts_](int part) {
    return share_of_width(cols, parts, part);
  };
  for (Index number = 0; number < matrix.rows; ++number) {
    const Tensor row = matrix.slice_rows({number, number + 1});
    pass.peers->start(comm::AllGather{row.slice_cols(shares(part_)), row, shares});
  }
  pass.peers->finish();
}

void Exchange::gather_rows(const Pass& pass, Tensor matrix) const {
  if (parts_ == 1) return;
  const comm::Parts rows = [cols = matrix.cols](int part) { return Range{part * cols, (part + 1) * cols}; };
  const Tensor all = as_one_row(matrix);
  pass.peers->wait(pass.peers->start(comm::AllGather{all.slice_cols(rows(part_)), all, rows}),
                   "the other parts of the vocabulary");
}

}  // namespace lockstep::model
