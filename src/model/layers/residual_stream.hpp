#pragma once

#include <array>
#include <vector>

#include "model/layers/basic.hpp"

namespace lockstep::model {

// What passes between a transformer's branches and units: [tokens, hidden].
//
// In training, tensor ranks divide it by tokens (sequence parallelism: Korthikanti et al., 2022). A
// column-parallel product all-gathers its input, and a row-parallel one reduce-scatters its output. The
// tokens are cut into chunks, and each rank has some rows of every chunk, so that one chunk can travel while
// another is multiplied. One rank has all rows, and so has each of several that decode. They send nothing
// here.
class ResidualStream {
 public:
  static constexpr Index kMostChunks = 4;

  // For the messages. All are empty unless the stream is divided.
  struct Buffers {
    Tensor sent, received;  // this rank's rows
    Memory inboxes;         // and, where terms or sums have another type than the stream, those
  };

  // Those of one collective for each chunk.
  using Requests = std::array<comm::Request, kMostChunks>;

  // It must be waited for, in one way or the other, before either of its tensors changes.
  struct AllGather {
    const ResidualStream& stream;
    const Pass& pass;
    ConstTensor whole;
    Requests requests;

    // Calls use(Range of rows) for all rows in turn.
    template <class Use>
    void as_rows_arrive(const Use& use) const {
      stream.for_each_product(whole.rows, [&](Range chunks, Range rows) {
        stream.wait(pass, requests, chunks);
        use(rows);
      });
    }
    ConstTensor wait() const {
      as_rows_arrive([](Range /*rows*/) {});
      return whole;
    }
  };

  struct ReduceScatter {
    const ResidualStream& stream;
    const Pass& pass;
    Tensor mine;
    Memory inboxes;
    Requests requests;

    Tensor wait() const;
    // In its place, for one more operation before they are rounded.
    ConstTensor wait_for_sums() const;
  };

  explicit ResidualStream(const Builder& builder);

  bool is_divided() const { return ranks_ > 1; }
  Index width() const { return width_; }
  Precision term_precision() const { return term_precision_; }
  const BatchShape& batch() const { return batch_; }
  // With only as many tokens as a pass that decodes has.
  BatchShape batch(const Pass& pass) const;
  Index own_tokens() const { return chunks_.back().mine.end; }

  // This rank's rows, of which there may be none. Without memory it has no columns either.
  Tensor in(const Pass& pass, Memory memory) const;
  Tensor take(Arena& arena) const;
  Index bytes() const;

  Buffers buffers(Arena& arena) const;
  // For all ranks' rows, if it is divided.
  Tensor take_whole(Arena& arena) const { return is_divided() ? arena.per_token(width_) : Tensor{}; }
  // For this rank's rows: one of the Buffers, or else a tensor for all rows.
  Tensor either(Tensor buffer, Tensor spare) const { return is_divided() ? buffer : spare; }

  // Calls visit(some of this rank's rows, the same among all `tokens`).
  template <class Visit>
  void for_own_rows(Index tokens, const Visit& visit) const {
    if (!is_divided()) return visit(Range{0, tokens}, Range{0, tokens});
    for (const Chunk& chunk : chunks_) {
      if (!chunk.own.empty()) visit(chunk.mine, chunk.own);
    }
  }
  // On this rank's rows, with the mask of all.    y = residual + dropout(x)
  void dropout(const Pass& pass, const ops::Dropout& mask, ConstTensor x, ConstTensor residual,
               Tensor y) const;
  void keep_own_rows(const Pass& pass, ConstTensor whole, Tensor mine) const;
  // Norm::backward on this rank's rows, with the gradient of all, in so many floats of scratch memory.
  void norm_backward(const Pass& pass, const Norm& norm, ConstTensor x, ConstTensor d_y,
                     ConstTensor d_residual, Tensor d_x, Vector<float> scratch) const;
  Index norm_floats() const;

  // In these two, `spare` lends the memory of a [tokens, hidden], and is used only if the stream is divided.
  AllGather all_gather(const Pass& pass, ConstTensor mine, Tensor spare) const;
  // fill(terms, Range of rows) computes those rows of this rank's term, which is [tokens, hidden]. It has
  // term_precision().
  template <class Fill>
  ReduceScatter reduce_scatter(const Pass& pass, Tensor spare, Tensor mine, Memory inboxes,
                               const Fill& fill) const {
    ReduceScatter sum{*this, pass, mine, inboxes};
    const Tensor terms = is_divided() ? terms_in(spare, inboxes) : mine;
    for_each_product(terms.rows, [&](Range chunks, Range rows) {
      fill(terms, rows);
      start(sum, terms, chunks);
    });
    return sum;
  }

 private:
  struct Chunk {
    Range rows;   // of the whole
    Range own;    // this rank's among those
    Range mine;   // the same, counted within all that this rank has
    Range inbox;  // bytes
  };
  // Some of this rank's rows, and the terms of a norm's gradient that the ranks form from theirs.
  struct NormTerms {
    Range mine, terms;
  };

  // Calls visit(some chunks, their rows).
  template <class Visit>
  void for_each_product(Index rows, const Visit& visit) const {
    if (!overlaps_) return visit(Range{0, std::ssize(chunks_)}, Range{0, rows});
    for (Index chunk = 0; chunk < std::ssize(chunks_); ++chunk)
      visit(Range{chunk, chunk + 1}, chunks_[chunk].rows);
  }

  Tensor with_own_stride(Tensor spare) const {
    return {spare.data, batch_.precision, batch_.tokens(), width_, stride_};
  }
  Index sum_bytes() const;
  Tensor terms_in(Tensor spare, Memory inboxes) const;
  comm::Partition parts_of(Index rows) const;
  Matrix<float> sums_of(const ReduceScatter& sum) const;
  void start(ReduceScatter& sum, Tensor terms, Range chunks) const;
  void wait(const Pass& pass, const Requests& requests, Range chunks) const;

  BatchShape batch_;
  Index width_;
  Index stride_;
  int ranks_, rank_;
  Index grain_;  // of the rows that a rank has
  Precision term_precision_;
  bool overlaps_;
  std::vector<Chunk> chunks_;
  std::vector<NormTerms> norm_terms_;
};

// Whether a branch is to fill y. A recomputation wants only what the branch saves.
inline bool is_wanted(ConstTensor y) { return y.cols > 0; }

}  // namespace lockstep::model
