// A row is one query head of one token. The rows that share a key/value head and a slot pass over the cache
// together, be they a prompt's or the few of one new token.
//
// Blocks and spans of keys lie at fixed positions, and a key that a row does not see has weight zero, which
// changes no sum. So a row's bits do not depend on the rows beside it.
#include <algorithm>

#include "host/simd/attention.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

using ops::kCacheBlock;

constexpr Index kMostRows = 8 * kTileRows;
// Keys between two rescalings of the output.
constexpr Index kSpan = 8 * kCacheBlock;

template <class Real>
void remember(const ops::CachedAttention& attention, Index t, Index head) {
  const ops::CacheShape& shape = attention.shape;
  const Matrix<Real> cache = attention.cache.as<Real>();
  const Real* const key = &attention.in.k.as<Real>()(t, head * shape.head_size);
  const Real* const value = &attention.in.v.as<Real>()(t, head * shape.head_size);
  Real* const column = &cache(0, shape.key(attention.slots[t], head, attention.positions[t]));
  for (Index c = 0; c < shape.head_size; ++c) column[c * kCacheBlock] = key[c];
  std::copy_n(value, shape.head_size,
              &cache(1, shape.value(attention.slots[t], head, attention.positions[t])));
}

// Tokens of one slot, and some of the query heads that share one key/value head.
struct Queries {
  Range tokens;
  Index kv_head;
  Range heads;
};

// The part of a block of the cache that holds the positions from `first` to `end`, or as many as it has.
template <class Real>
struct Blocks {
  // [head size, positions in whole vectors]
  Matrix<const Real> keys(Index first, Index end) const {
    return {at(0, first), attention.shape.head_size, round_up(std::min(end - first, kCacheBlock), kLanes),
            kCacheBlock};
  }
  // [positions, head size]
  Matrix<const Real> values(Index first, Index end) const {
    return {at(1, first), std::min(end - first, kCacheBlock), attention.shape.head_size,
            attention.shape.head_size};
  }
  const Real* at(Index side, Index position) const {
    return &attention.cache.as<Real>()(side, attention.shape.value(slot, kv_head, position));
  }

  const ops::CachedAttention& attention;
  Index slot, kv_head;
};

template <class Real>
class CachedStrip {
 public:
  CachedStrip(const ops::CachedAttention& attention, const Queries& queries, Buffers buffers)
      : attention_(attention),
        queries_(queries),
        blocks_{attention, attention.slots[queries.tokens.begin], queries.kv_head},
        rows_(queries.tokens.size() * queries.heads.size()),
        size_(attention.shape.head_size),
        padded_(round_up(size_, kLanes)),
        q_{buffers.take(rows_ * padded_), rows_, size_, padded_},
        out_{buffers.take(rows_ * padded_), rows_, size_, padded_},
        scores_{buffers.take(rows_ * (kSpan + kLineFloats)), rows_, kSpan, kSpan + kLineFloats},
        cap_(attention.score_scale(), attention.scoring.cap),
        block_(buffers.take(kCacheBlock * padded_)) {}

  // `following` is the block that the thread will want next, if that is known.
  void run(Matrix<const Real> following) {
    Range keys{keys_of(0).begin, 0};
    for (Index row = 0; row < rows_; ++row) {
      const Real* const query = head_of(attention_.in.q.as<Real>(), row);
      for_each_vector(size_, [&](auto at) HWY_ATTR { store(at.load(query), &q_(row, at.column)); });
      std::fill_n(out_.row(row), padded_, 0.0F);
      largest_[row] = std::numeric_limits<float>::lowest();  // finite, as it may see none of the first span
      keys = {std::min(keys.begin, keys_of(row).begin), std::max(keys.end, keys_of(row).end)};
    }
    for (Index number = keys.begin / kSpan; number < ceil_div(keys.end, kSpan); ++number) {
      Range span = piece_of(keys.end, kSpan, number);
      span.begin = std::max(span.begin, keys.begin - keys.begin % kCacheBlock);
      score(span);
      cap_.apply(scores_.slice_cols({0, span.size()}));
      for (Index row = 0; row < rows_; ++row) weigh(row, span);
      mix(span, span.end < keys.end ? blocks_.keys(span.end, keys.end) : following);
    }
    for (Index row = 0; row < rows_; ++row) {
      Real* const result = head_of(attention_.out.as<Real>(), row);
      const Floats inverse = splat(1 / (sum_[row] + weight_of_sink(row)));
      for_each_vector(size_, [&](auto at) HWY_ATTR { at.store(at.load(out_.row(row)) * inverse, result); });
    }
  }

 private:
  Index token_of(Index row) const { return queries_.tokens.begin + row / queries_.heads.size(); }
  Range keys_of(Index row) const {
    const Index position = attention_.positions[token_of(row)];
    return {attention_.scoring.first_key(position), position + 1};
  }

  Index head_number(Index row) const { return queries_.heads.begin + row % queries_.heads.size(); }
  template <class Element>
  Element* head_of(Matrix<Element> matrix, Index row) const {
    return &matrix(token_of(row), head_number(row) * size_);
  }

  float weight_of_sink(Index row) const {
    if (attention_.sinks.empty()) return 0;
    const Floats sink = Tail{head_number(row), FirstLanes(1)}.load(row_in(attention_.sinks, 0));
    return math::exp2(ops::kLog2E * hn::GetLane(sink) - largest_[row]);
  }

  // Copies a block into fp32 and into L1, and meanwhile asks for the one that will be wanted next.
  HWY_INLINE void fetch(Matrix<const Real> block, Index stride, Matrix<const Real> next) const {
    constexpr Index kLine = kLineFloats * sizeof(float) / sizeof(Real);
    float* const to = block_;
    for (Index r = 0; r < std::max(block.rows, next.rows); ++r) {
      for (Index c = 0; c < next.cols && r < next.rows; c += kLine) prefetch_to_l1(&next(r, c));
      if (r >= block.rows) continue;
      for_each_vector(block.cols,
                      [&](auto at) HWY_ATTR { store(at.load(block.row(r)), to + r * stride + at.column); });
    }
  }

  void score(Range span) const {
    for (Index first = span.begin; first < span.end; first += kCacheBlock) {
      const Index end = std::min(first + kCacheBlock, round_up(span.end, kLanes));
      fetch(blocks_.keys(first, span.end), kCacheBlock,
            end < span.end ? blocks_.keys(end, span.end) : blocks_.values(span.begin, span.end));
      kFloatMultiplier.multiply({.a = q_.data,
                                 .a_stride = q_.stride,
                                 .b = block_,
                                 .b_stride = kCacheBlock,
                                 .depth = size_,
                                 .c = scores_.slice_cols({first - span.begin, end - span.begin}),
                                 .b_panel_stride = kTileCols});
    }
  }

  // Turns a row's scores into weights relative to its largest score so far.
  void weigh(Index row, Range span) {
    float* const scores = scores_.row(row);
    const Index seen = std::clamp<Index>(keys_of(row).end - span.begin, 0, span.size());
    std::fill_n(scores, std::clamp<Index>(keys_of(row).begin - span.begin, 0, seen),
                -std::numeric_limits<float>::infinity());
    const float scale = cap_.factor() * ops::kLog2E;
    const Floats never = splat(-std::numeric_limits<float>::infinity());
    Floats highest = never;
    for_each_vector(
        seen, [&](auto at) HWY_ATTR { highest = hn::Max(highest, at.valid_or(at.load(scores), never)); });
    const float largest = std::max(largest_[row], max_of(highest) * scale);

    const float total = sum_along(seen, [&](auto at, Floats& sum) HWY_ATTR {
      const Floats weight =
          at.valid_or(exp2(hn::MulSub(at.load(scores), splat(scale), splat(largest))), zeros());
      sum += weight;
      store(weight, scores + at.column);
    });
    for (Index key = round_up(seen, kLanes); key < span.size(); key += kLanes) store(zeros(), scores + key);

    const Floats fade = exp2(splat(largest_[row] - largest));
    largest_[row] = largest;
    sum_[row] = sum_[row] * hn::GetLane(fade) + total;
    for (Index c = 0; c < size_; c += kLanes) store(load(&out_(row, c)) * fade, &out_(row, c));
  }

  void mix(Range span, Matrix<const Real> following) const {
    for (Index first = span.begin; first < span.end; first += kCacheBlock) {
      const Index end = std::min(first + kCacheBlock, span.end);
      fetch(blocks_.values(first, end), padded_, end < span.end ? blocks_.values(end, span.end) : following);
      kFloatMultiplier.multiply({.a = &scores_(0, first - span.begin),
                                 .a_stride = scores_.stride,
                                 .b = block_,
                                 .b_stride = padded_,
                                 .depth = end - first,
                                 .c = out_.slice_cols({0, padded_}),
                                 .addend = out_.data,
                                 .addend_stride = out_.stride,
                                 .b_panel_stride = kTileCols});
    }
  }

  const ops::CachedAttention& attention_;
  Queries queries_;
  Blocks<Real> blocks_;
  Index rows_;
  Index size_;
  Index padded_;
  Matrix<float> q_;
  Matrix<float> out_;
  Matrix<float> scores_;
  SoftCap cap_;
  float* block_;
  float largest_[kMostRows] = {};
  float sum_[kMostRows] = {};
};

template <class Real>
void attend(const ops::CachedAttention& attention, const Workers& workers) {
  const Index tokens = attention.out.rows;
  const Index kv_heads = attention.shape.heads;
  constexpr Index kHeadsPerTask = 16;
  workers.run_pieces("host::cached_attention::remember", kv_heads * tokens, kHeadsPerTask, [&](Range some) {
    for (Index i = some.begin; i < some.end; ++i) remember<Real>(attention, i % tokens, i / tokens);
  });

  // A group is divided only if threads would otherwise idle, because each part reads the cache again.
  const Index group = attention.group();
  const Index parts = std::clamp(workers.count() / (kv_heads * tokens), ceil_div(group, kMostRows), group);
  const Index length =
      std::clamp<Index>(kv_heads * tokens / (4 * workers.count()), 1, kMostRows / ceil_div(group, parts));
  const Index pieces = ceil_div(tokens, length);
  workers.run("host::cached_attention::attend", kv_heads * parts * pieces, [&](Index task, float* scratch) {
    // In a prompt, work grows with the position, so early pieces alternate with late ones.
    const Index turn = task % pieces;
    const Range piece = piece_of(tokens, length, turn % 2 == 0 ? turn / 2 : pieces - 1 - turn / 2);
    const Index kv_head = task / pieces / parts;
    const Range part = share_of(group, parts, task / pieces % parts);
    const Range heads{kv_head * group + part.begin, kv_head * group + part.end};
    for (Range run{piece.begin, piece.begin}; run.begin < piece.end; run.begin = run.end) {
      while (run.end < piece.end && attention.slots[run.end] == attention.slots[run.begin]) ++run.end;
      // A short sequence has few blocks, so waiting for the first would take much of its time.
      Matrix<const Real> following;
      if (run.end < piece.end) {
        const Index position = attention.positions[run.end];
        following = Blocks<Real>{attention, attention.slots[run.end], kv_head}.keys(
            attention.scoring.first_key(position) / kCacheBlock * kCacheBlock, position + 1);
      }
      CachedStrip<Real>(attention, {run, kv_head, heads}, Buffers(scratch)).run(following);
    }
  });
}

}  // namespace

void Kernels::cached_attention(const ops::CachedAttention& attention) const {
  if (attention.shape.head_size > kWidestHead) return portable::Kernels::cached_attention(attention);
  with_storage_type(attention.out.precision, [&](auto real) { attend<decltype(real)>(attention, workers_); });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
