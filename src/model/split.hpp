#pragma once

#include "comm/mesh.hpp"
#include "model/arena.hpp"
#include "model/settings.hpp"
#include "model/unit.hpp"

// Tensor parallelism. Each part of a model has some of the heads, of the MLPs' width and of the vocabulary,
// and the whole residual stream. Shares differ in size where a number does not divide.
namespace lockstep::model {

// How the parts divide some columns.
struct Shares {
  Index width;
  int parts;
  Index grain;

  Range of(int part) const { return share_of(width, parts, part, grain); }
};

// Consecutive heads, by their numbers in the whole layer.
struct Heads {
  Range queries;
  Range kv;     // those that the queries read
  Index group;  // queries for each key/value head of the whole layer
};

// Which part this rank has. By default there is only one.
struct Split {
  comm::ProcessGroup line{0, comm::Topology(1, 1)};
  // A model without a backward pass is split in another way. Every matrix is cut by its outputs, so no sum is
  // cut and the bits are those of one rank; and two parts may hold the same key/value head.
  bool only_decodes = false;

  bool is_whole() const { return line.ranks() == 1; }
  Shares shares(Index width) const;
  Range share(Index width) const { return shares(width).of(line.rank); }
  // Of the queries' columns.
  Shares head_shares(const Settings& settings) const;
  Heads heads(const Settings& settings) const;
};

// Into which a model can be split, if each is to have something of everything.
Index most_parts(const Settings& settings, bool only_decodes);
// Throws SettingError for more.
void check_split(const Settings& settings, const Split& split);

// What the parts send each other through Pass::peers. With one part it does nothing.
class Exchange {
 public:
  // For terms of up to [tokens, hidden].
  Exchange(const Split& split, const BatchShape& batch, Index hidden);

  int part() const { return part_; }
  int parts() const { return parts_; }
  // The first part adds what a sum must have only once: a bias, the residual, the positions.
  bool is_first() const { return part_ == 0; }

  // For add_up.
  Index scratch_bytes() const { return scratch_bytes_; }
  // Replaces each part's term, which has a Arena's stride, with the sum of them all.
  void add_up(const Pass& pass, Tensor term, Memory scratch) const;
  // Fills `whole` with every part's columns. This part's are `mine`, which may lie in their place already.
  // All rows travel together through `packed`, which is as large as `whole`, or one by one if it is empty.
  void gather_columns(const Pass& pass, const Shares& shares, ConstTensor mine, Tensor whole,
                      Memory packed) const;
  // Each part has filled its row of a dense [parts, any], and gets the others.
  void gather_rows(const Pass& pass, Tensor matrix) const;

 private:
  int part_;
  int parts_;
  Index scratch_bytes_;
};

}  // namespace lockstep::model
