// For each group of segments a thread packs a block of b, and streams strips of a past it, while the tile's
// loop fetches the next strip and the next block. A strip meets the block in bands that fit the L2 cache.
//
// The segments decide the order of the sums, and depend on the depth alone. Groups, blocks, bands and strips
// do not touch it, so they are free to follow the threads and the caches. A thread that has finished its
// own part takes strips of another's.
//
// Sums are fp32 until the last segment is done. Those that are not in the output wait in the thread's scratch
// memory.
#include "host/simd/gemm.hpp"

#include <unistd.h>

#include <algorithm>

#include "host/simd/epilogue.hpp"
#include "host/simd/hints.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"
#include "host/simd/segments.hpp"
#include "ops/cpu_tasks.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kStripRows = ops::kLongestStrip;
// Rows in one call of the tile's loop: enough to pay for gathering its hints.
constexpr Index kTurnRows = 4 * kTileRows;
constexpr Index kLargestBlock = Index{3} << 17;
constexpr Index kWidestBlock = 2048;
constexpr Index kMostTurnRows = 32;  // with AMX
// The part of an output of which two levels of sums can wait from group to group.
constexpr Index kWaitingRows = 11 * kStripRows;
constexpr Index kWaitingCols = 576;

constexpr Index kStripFloats =
    left_buffer(kStripRows, SegmentGroup::kMostWords + SegmentGroup::kMostSegments * 2 * kLineFloats);
constexpr Index kWaitingFloats = 2 * kWaitingRows * padded_stride(kWaitingCols);
constexpr Index kTurnFloats = kMostLevels * kMostTurnRows * padded_stride(kWidestBlock);
static_assert(kLargestBlock + kWidestBlock + kWaitingRows + kStripFloats + kTurnFloats + kWaitingFloats <=
              kScratchFloats);

// The rest of the cache is for what streams through it.
Index words_per_band() {
  static const Index words = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 / 8 / sizeof(float),
                                               Index{48} << 10, kLargestBlock);
  return words;
}

// Wide vectors read a transposed a in place, unless its rows lie as far apart as a large vocabulary's logits
// do: then each step of the tile's loop would miss the TLB.
bool is_packed_in_panels(const ops::Factor& a, const Multiplier& multiplier) {
  constexpr Index kFarApart = Index{1} << 16;
  return a.transposed && multiplier.precision == Precision::fp32 &&
         (kPacksTransposedA || a.matrix.stride >= kFarApart);
}

// Wide vectors read a narrow b as fast as a packed one, unless its rows fall into a few cache sets.
bool is_read_in_place(const ops::Factor& b) {
  return !kPacksTransposedA && !b.transposed && is_whole_vectors(b.matrix) && b.matrix.stride < 1024 &&
         b.matrix.stride != 512;
}

// A strip in panels, or of integers, is packed again for each block, which costs a tenth of the time if a
// block is one band. Other products gain nothing from a block that outgrows the cache.
Index words_per_block(const ops::Factor& a, const Multiplier& multiplier) {
  return is_packed_in_panels(a, multiplier) || multiplier.run > 0 ? kLargestBlock : words_per_band();
}

// sums += the rows of `matrix`, in order.
template <class Real>
void add_rows(Matrix<const Real> matrix, float* sums) {
  constexpr Index kRows = 8;
  for (Index first = 0; first < matrix.rows; first += kRows) {
    const Index last = std::min(first + kRows, matrix.rows);
    for_each_vector(matrix.cols, [&](auto at) HWY_ATTR {
      Floats sum = at.load(sums);
      for (Index r = first; r < last; ++r) sum += at.load(matrix.row(r));
      at.store(sum, sums);
    });
  }
}

// A thread's scratch memory.
struct Scratch {
  // Of the thread whose block it is.
  float *packed_b, *bias;
  // Likewise if there are several groups, and otherwise of the thread that runs a strip.
  float* row_sums;
  // Of the thread that runs a strip.
  float *packed_a, *of_turn;
  // Of the thread whose block it is. They come last, since most products touch little of them.
  float* waiting;

  explicit Scratch(Buffers buffers)
      : packed_b(buffers.take(kLargestBlock)),
        bias(buffers.take(kWidestBlock)),
        row_sums(buffers.take(kWaitingRows)),
        packed_a(buffers.take(kStripFloats)),
        of_turn(buffers.take(kTurnFloats)),
        waiting(buffers.take(kWaitingFloats)) {}
};

// The most that any of a product's groups needs.
struct Needs {
  Index words = 0;
  Index waiting_levels = 0;  // beside the output
  bool has_one_group = true;

  Needs(const ops::Product& product, const Multiplier& multiplier) {
    SegmentGroups groups(product, multiplier);
    for (SegmentGroup group = groups.next(); group.count > 0; group = groups.next()) {
      words = std::max(words, group.words);
      waiting_levels = std::max<Index>(waiting_levels, group.waiting_levels() - levels_in_output(product));
      has_one_group = group.is_first();
    }
  }
  static int levels_in_output(const ops::Product& product) {
    return product.out.precision == Precision::fp32 ? 1 : 0;
  }
};

// Spreads a factor's part in each of a group's segments over the hints.
class GroupLookahead {
 public:
  GroupLookahead() = default;
  template <class MatrixOf>
  GroupLookahead(const SegmentGroup& group, Index turns, const MatrixOf& matrix_of) {
    for (const Segment& segment : group.segments()) each_[count_++] = {matrix_of(segment), turns};
  }

  HWY_INLINE void issue(Hints& hints) {
    for (Index number = 0; number < count_; ++number) each_[number].issue(hints);
  }

 private:
  std::array<Lookahead, SegmentGroup::kMostSegments> each_;
  Index count_ = 0;
};

class GemmBlock {
 public:
  GemmBlock(const ops::Product& product, const Multiplier& multiplier, const Needs& needs, Range rows,
            Range cols, Worker& worker)
      : product_(product),
        multiplier_(multiplier),
        needs_(needs),
        finish_(product),
        rows_(rows),
        cols_(cols),
        band_cols_(cols_in(words_per_band())),
        blocks_(cols, cols_in(words_per_block(product.a, multiplier)), kTileCols),
        strips_(rows, ops::strip_rows(product), multiplier.tile_rows),
        turn_rows_(is_packed_in_panels(product.a, multiplier) ? kTileRows
                                                              : std::max(kTurnRows, multiplier.tile_rows)),
        worker_(worker),
        shared_(Buffers(worker.scratch())) {}

  void multiply(const Workers& workers) const {
    SegmentGroups groups(product_, multiplier_);
    for (SegmentGroup group = groups.next(); group.count > 0;) {
      const SegmentGroup following = groups.next();
      for (Index block = 0; block < blocks_.count(); ++block) {
        multiply_pass(
            {group, blocks_[block]},
            block + 1 < blocks_.count() ? Pass{group, blocks_[block + 1]} : Pass{following, blocks_[0]},
            workers);
      }
      group = following;
    }
  }

 private:
  struct Pass {
    const SegmentGroup& group;
    Range cols;
  };
  // For each segment of a pass.
  template <class T>
  using Each = std::array<T, SegmentGroup::kMostSegments>;
  // Tile::b, for a block's first column.
  struct RightFactor {
    const float* data;
    Index stride, panel_stride;
  };

  ops::Factor a_of(const Segment& segment, Range rows) const {
    return part_of({product_.term(segment.term).a, product_.a.transposed}, rows, segment.depth);
  }
  // A quantised one has no address.
  ops::Factor b_of(const Segment& segment, Range cols) const {
    const ops::Factor b = product_.term(segment.term).b;
    return is_quantised(b.matrix.precision) ? ops::Factor{} : part_of(b, segment.depth, cols);
  }

  void multiply_pass(const Pass& pass, const Pass& next, const Workers& workers) const {
    const Each<RightFactor> b = pack_block(pass);
    const Index turns = ceil_div(strips_.longest(), turn_rows_);
    GroupLookahead next_b(next.group, turns * strips_.count() * bands_of(pass).count(),
                          [&](const Segment& segment) { return b_of(segment, next.cols).matrix; });
    GroupLookahead nothing;
    worker_.share_loop(strips_.count(), [&](Index strip, float* scratch) HWY_ATTR {
      const Scratch own{Buffers(scratch)};
      const bool last = strip + 1 == strips_.count();
      GroupLookahead next_a((last ? next : pass).group, turns, [&](const Segment& segment) {
        return a_of(segment, strips_[last ? 0 : strip + 1]).matrix;
      });
      multiply_strip(pass, b, strips_[strip], own, next_a, scratch == worker_.scratch() ? next_b : nothing);
      if (!product_.a_row_sums.empty() && pass.cols.begin == 0) sum_strip(pass.group, strips_[strip], own);
      workers.make_progress();
    });
  }

  Each<RightFactor> pack_block(const Pass& pass) const {
    Each<RightFactor> packed;
    float* room = shared_.packed_b;
    for (Index number = 0; const Segment& segment : pass.group.segments()) {
      const ops::Factor b = product_.term(segment.term).b;
      const Index words = multiplier_.words(segment.depth.size());
      const Panels panels{room, kTileCols, words * kTileCols};
      packed[number] = {panels.data, panels.stride, panels.panel_stride};
      if (is_quantised(b.matrix.precision)) {
        pack_quantised(multiplier_, b.matrix, segment.depth, pass.cols, panels);
      } else if (is_read_in_place(b)) {
        packed[number] = {&b.matrix.as<float>()(segment.depth.begin, pass.cols.begin), b.matrix.stride,
                          kTileCols};
      } else {
        pack_right_factor(multiplier_, b_of(segment, pass.cols), panels);
      }
      room += words * round_up(pass.cols.size(), kTileCols);
      ++number;
    }
    if (!product_.bias.empty() && pass.group.is_first())
      copy_rows(product_.bias.slice_cols(pass.cols), tensor_of({shared_.bias, 1, pass.cols.size()}));
    return packed;
  }

  Index cols_in(Index words) const { return std::min(words / needs_.words, kWidestBlock); }
  Partition bands_of(const Pass& pass) const { return {pass.cols, band_cols_, kTileCols}; }

  // Sums that need not wait use the same few cache lines in all turns.
  Matrix<float> sums_of(const Pass& pass, int level, Range rows, const Scratch& own) const {
    const Range cols = pass.cols;
    const Index number = level - Needs::levels_in_output(product_);
    if (number < 0) return product_.out.as<float>().slice_rows(rows).slice_cols(cols);
    if (level >= pass.group.waiting_levels()) {
      const Index stride = padded_stride(cols.size());
      return {own.of_turn + number * turn_rows_ * stride, rows.size(), cols.size(), stride};
    }
    const Index stride = padded_stride(cols_.size());
    return {shared_.waiting + (number * rows_.size() + rows.begin - rows_.begin) * stride + cols.begin -
                cols_.begin,
            rows.size(), cols.size(), stride};
  }

  // A transposed a is packed a strip at a time, since a tile's part of it is less than a cache line wide. So
  // are integers, which cost more. Otherwise a plain one is packed, if at all, for each turn.
  void multiply_strip(const Pass& pass, const Each<RightFactor>& b, Range strip, const Scratch& own,
                      GroupLookahead& next_a, GroupLookahead& next_b) const {
    const auto left_factors = [&](Range rows) {
      Each<LeftFactor> all;
      float* room = own.packed_a;
      for (Index number = 0; const Segment& segment : pass.group.segments()) {
        all[number++] = left_factor(multiplier_, a_of(segment, rows), room);
        room += round_up(rows.size(), multiplier_.tile_rows) *
                padded_stride(multiplier_.words(segment.depth.size()));
      }
      return all;
    };
    const Segment& first = pass.group.held[0];
    const bool in_panels = is_packed_in_panels(product_.a, multiplier_);
    if (in_panels) pack_transposed_a(a_of(first, strip).matrix, own.packed_a);
    const bool by_strip = !in_panels && (product_.a.transposed || multiplier_.run > 0);
    const Each<LeftFactor> whole = by_strip ? left_factors(strip) : Each<LeftFactor>{};
    const Partition bands = bands_of(pass);
    GroupLookahead nothing;
    Each<LeftFactor> left;
    for (Index band = 0; band < bands.count(); ++band) {
      const Range cols = bands[band];
      // Any earlier, the next strip would be evicted before its turn.
      GroupLookahead& ahead = band + 1 == bands.count() ? next_a : nothing;
      for (Index number = 0; number < ceil_div(strip.size(), turn_rows_); ++number) {
        const Range part = piece_of(strip.size(), turn_rows_, number);
        const Range rows{strip.begin + part.begin, strip.begin + part.end};
        if (in_panels) {
          left[0] = {own.packed_a + number * packed_a_panel(first.depth.size()), kTileRows, true};
        } else if (by_strip) {
          for (Index i = 0; i < pass.group.count; ++i)
            left[i] = {whole[i].row(part.begin), whole[i].stride, whole[i].transposed};
        } else {
          left = left_factors(rows);
        }
        multiply_rows({pass.group, cols}, cols.begin - pass.cols.begin, rows, left, b, own, ahead, next_b);
      }
    }
  }

  HWY_INLINE void hint_at_results(const Pass& pass, Range rows, const Scratch& own, Hints& hints) const {
    const SegmentGroup& group = pass.group;
    int lowest = kMostLevels;
    for (const Segment& segment : group.segments()) lowest = std::min(lowest, segment.height - 1);
    for (int level = std::max(group.waiting_levels(), Needs::levels_in_output(product_)) - 1; level >= lowest;
         --level)
      hints.add(tensor_of(sums_of(pass, level, rows, own)));
    if (!group.is_last) return;
    const bool narrow = product_.out.precision != Precision::fp32;
    for (const ConstTensor& tensor :
         {ConstTensor(narrow ? product_.out : Tensor{}), finish_.other(), finish_.gate()}) {
      if (!tensor.empty()) hints.add(tensor.slice_rows(rows).slice_cols(pass.cols));
    }
  }

  // `pass` is a band, which begins `offset` columns into its block.
  HWY_INLINE void multiply_rows(const Pass& pass, Index offset, Range rows, const Each<LeftFactor>& a,
                                const Each<RightFactor>& b, const Scratch& own, GroupLookahead& next_a,
                                GroupLookahead& next_b) const {
    Hints hints;
    hint_at_results(pass, rows, own, hints);
    next_a.issue(hints);
    next_b.issue(hints);

    for (Index i = 0; i < pass.group.count; ++i) {
      const Segment& segment = pass.group.held[i];
      const Matrix<float> sums = sums_of(pass, segment.level, rows, own);
      Matrix<const float> addend = sums;
      if (segment.begins_level && (segment.level > 0 || !product_.accumulate)) {
        addend = {segment.level > 0 || product_.bias.empty() ? nullptr : shared_.bias + offset};
      } else if (segment.begins_level && product_.out.precision != Precision::fp32) {
        copy_rows(product_.out.slice_rows(rows).slice_cols(pass.cols), tensor_of(sums));
      }
      const Tile tile{a[i].data,
                      a[i].stride,
                      a[i].transposed,
                      b[i].data + offset / kTileCols * b[i].panel_stride,
                      b[i].stride,
                      multiplier_.words(segment.depth.size()),
                      sums,
                      addend.data,
                      addend.stride,
                      hints.waiting(),
                      b[i].panel_stride};
      hints.keep_last(multiplier_.multiply(tile).size());
      for (int level = segment.level; level >= segment.height; --level)
        add_to(sums_of(pass, level - 1, rows, own), tensor_of(sums_of(pass, level, rows, own)));
    }
    if (pass.group.is_last) finish_.apply(sums_of(pass, 0, rows, own), rows, pass.cols);
  }

  void sum_strip(const SegmentGroup& group, Range strip, const Scratch& own) const {
    const Tensor out = product_.a_row_sums.slice_cols(strip);
    const bool narrow = out.precision != Precision::fp32;
    float* const waiting =
        needs_.has_one_group ? own.row_sums : shared_.row_sums + (strip.begin - rows_.begin);
    float* const sums = narrow ? waiting : out.as<float>().data;
    if (group.is_first()) std::fill_n(sums, strip.size(), 0.0F);
    const ConstTensor a = a_of(group.held[0], strip).matrix;
    with_storage_type(a.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR { add_rows(a.as<Real>(), sums); });
    if (narrow && group.is_last) copy_rows(tensor_of({sums, 1, strip.size()}), out);
  }

  const ops::Product& product_;
  const Multiplier& multiplier_;
  const Needs& needs_;
  Finish finish_;
  Range rows_;
  Range cols_;
  Index band_cols_;
  Partition blocks_;
  Partition strips_;
  Index turn_rows_;
  Worker& worker_;
  Scratch shared_;
};

}  // namespace

void multiply_block(const ops::Product& product, const Multiplier& multiplier, Range rows, Range cols,
                    const Workers& workers, Worker& worker) {
  const Needs needs(product, multiplier);
  const bool row_sums_wait = !needs.has_one_group && product.a_row_sums.precision != Precision::fp32;
  if (needs.waiting_levels == 0 && !row_sums_wait)
    return GemmBlock(product, multiplier, needs, rows, cols, worker).multiply(workers);
  const Partition across(cols, kWaitingCols, kTileCols);
  const Index room =
      kWaitingFloats / std::max<Index>(needs.waiting_levels, 1) / padded_stride(across.longest());
  const Partition down(rows, std::min(kWaitingRows, room), multiplier.tile_rows);
  for (Index part = 0; part < down.count() * across.count(); ++part) {
    GemmBlock(product, multiplier, needs, down[part / across.count()], across[part % across.count()], worker)
        .multiply(workers);
  }
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
