#include "host/simd/attention.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// In a tile, whose scores stay in L1.
constexpr Index kKeys = 96;
constexpr float kSlack = 8;

// One strip of queries, with the softmax's reference score and sum kept running over the tiles.
class ForwardStrip {
 public:
  ForwardStrip(const ops::Attention& attention, const Multiplier& multiplier, const Strip& strip,
               Buffers buffers)
      : attention_(attention),
        head_(strip.head),
        strip_(strip.queries),
        visible_until_(head_.of_sample(attention.branches.visible_until)),
        size_(attention.head_size()),
        cap_(attention.score_scale(), attention.scoring.cap),
        dropout_(attention.dropout, head_.dropout_row() + strip_.begin),
        products_(multiplier, kKeys, size_, buffers),
        scores_(buffers.take(kKeys * kStrip)),
        q_(products_.packed(ops::transposed(head_.of(attention.in.q).slice_rows(strip_)), buffers)),
        out_(buffers.take(size_ * kStrip)) {
    // Finite, because a query may see none of the first tiles' keys.
    std::fill_n(reference_, kStrip, std::numeric_limits<float>::lowest());
  }

  // Meanwhile it fetches what `next` begins with.
  void run(const Strip& next) {
    const ConstTensor k = head_.kv_of(attention_.in.k);
    const ConstTensor v = head_.kv_of(attention_.in.v);
    std::fill_n(out_, size_ * kStrip, 0.0F);
    const Range keys{head_.first_key(strip_.begin), strip_.end};
    for_each_score_tile(keys, strip_, kKeys, products_.multiplier(), [&](ScoreTile tile) HWY_ATTR {
      tile.keys = without_hidden_ends(tile.keys);
      if (tile.keys.empty()) return;
      const Matrix<float> scores = tile.in(scores_, tile.keys.size());
      if (!tile.masked || tile.begins_diagonal()) look_ahead(tile, next, products_.hints());
      products_.multiply(ops::plain(k.slice_rows(tile.keys)), tile.in(q_.data, q_.rows), scores, false);
      cap_.apply(scores);
      if (tile.masked) mask_future(tile, scores_);
      mask_past(tile, head_, strip_, scores_);
      if (!visible_until_.empty()) mask_branches(tile.keys);
      for (Index lane = tile.first_lane; lane < tile.lanes; lane += kLanes) weigh(tile.keys, lane);
      products_.multiply(ops::transposed(v.slice_rows(tile.keys)), products_.as_right(scores),
                         tile.in(out_, size_), true);
    });
    finish();
  }

 private:
  HWY_INLINE void look_ahead(const ScoreTile& tile, const Strip& next, Hints& hints) const {
    const ops::Qkv<ConstTensor>& in = attention_.in;
    hints.clear();
    if (!tile.masked) {
      for (const ConstTensor& tensor : {in.k, in.v}) hints.add_rows(head_.kv_of(tensor), tile.next_keys());
      return;
    }
    hints.add_rows(head_.of(attention_.out), strip_);
    hints.add_rows(next.head.of(in.q), next.queries);
    for (const ConstTensor& tensor : {in.k, in.v})
      hints.add_rows(next.head.kv_of(tensor), next.opening_keys());
  }

  // Most of the keys between a shared context and a strip are in branches that have ended.
  Range without_hidden_ends(Range keys) const {
    if (visible_until_.empty()) return keys;
    while (!keys.empty() && visible_until_[keys.begin] <= strip_.begin) ++keys.begin;
    while (!keys.empty() && visible_until_[keys.end - 1] <= strip_.begin) --keys.end;
    return keys;
  }

  // Hides each key from the queries of other branches, and from those whose window has passed it.
  HWY_INLINE void mask_branches(Range keys) const {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    const ops::TokenIds positions = head_.of_sample(attention_.branches.positions);
    const Index window = attention_.scoring.window;
    for (Index key = keys.begin; key < keys.end; ++key) {
      float* const scores = scores_ + (key - keys.begin) * kStrip;
      const Index lanes = std::clamp<Index>(visible_until_[key] - strip_.begin, 0, strip_.size());
      for_each_vector(strip_.size() - lanes,
                      [&](auto at) HWY_ATTR { at.store(splat(kNever), scores + lanes); });
      for (Index lane = std::max<Index>(key + window - strip_.begin, 0); window > 0 && lane < lanes; ++lane) {
        if (positions[strip_.begin + lane] - positions[key] >= window) scores[lane] = kNever;
      }
    }
  }

  // Turns a vector of queries' scores into weights relative to a reference. That follows the largest score
  // only when a weight would pass 2^kSlack, so most tiles need not rescale the output.
  HWY_INLINE void weigh(Range keys, Index lane) {
    float* const scores = scores_ + lane;
    const Index count = keys.size();
    Floats tops[4];  // independent chains
    for (Floats& top : tops) top = load(scores);
    for (Index key = 0; key < count; key += 4) {
      LOCKSTEP_UNROLL
      for (Index i = 0; i < 4; ++i)
        tops[i] = hn::Max(tops[i], load(scores + std::min(key + i, count - 1) * kStrip));
    }
    const Floats scale = splat(cap_.factor() * ops::kLog2E);
    const Floats top = hn::Max(hn::Max(tops[0], tops[1]), hn::Max(tops[2], tops[3])) * scale;
    const Floats before = load(reference_ + lane);
    const Floats reference = hn::IfThenElse(top - before < splat(kSlack), before, top);

    const bool drops = attention_.dropout.active();
    Floats sum = zeros();
    for (Index key = 0; key < count; ++key) {
      const Floats weight = exp2(hn::MulSub(load(scores + key * kStrip), scale, reference));
      sum += weight;
      store(drops ? weight * dropout_.at(keys.begin + key, lane) : weight, scores + key * kStrip);
    }

    const Floats fade = exp2(before - reference);
    store(reference, reference_ + lane);
    store(hn::MulAdd(load(sum_ + lane), fade, sum), sum_ + lane);
    if (max_of(hn::IfThenElseZero(reference > before, splat(1))) > 0) scale_out(lane, fade);
  }

  HWY_INLINE void scale_out(Index lane, Floats factor) const {
    float* const out = out_ + lane;
    for (Index c = 0, size = size_; c < size; ++c) store(load(out + c * kStrip) * factor, out + c * kStrip);
  }

  void finish() const {
    for (Index lane = 0; lane < strip_.size(); lane += kLanes) scale_out(lane, splat(1) / load(sum_ + lane));
    products_.store_transposed({out_, size_, strip_.size(), kStrip},
                               head_.of(attention_.out).slice_rows(strip_));
    float* const log_sum = &attention_.log_sum[head_.first_query() + strip_.begin];
    for (Index lane = 0; lane < strip_.size(); ++lane)
      log_sum[lane] = reference_[lane] + math::log2(sum_[lane]);
  }

  const ops::Attention& attention_;
  Head head_;
  Range strip_;
  ops::TokenIds visible_until_;
  Index size_;
  SoftCap cap_;
  StripDropout dropout_;
  StripProducts products_;
  float* scores_;          // [keys, queries]
  Matrix<const float> q_;  // [head size in words, queries]
  float* out_;             // [head size, queries]
  float reference_[kStrip] = {};
  float sum_[kStrip] = {};
};

}  // namespace

void Kernels::attention_forward(const ops::Attention& attention) const {
  if (attention.head_size() > kWidestHead) return portable::Kernels::attention_forward(attention);
  const Index strips = ceil_div(attention.sequence, kStrip);
  const Multiplier& multiplier = multiplier_for(attention.in.q, attention.in.k);
  const Index tasks = attention.samples() * attention.heads * strips;
  // A strip's work grows with its position, so early ones alternate with late ones to even out the shares.
  const auto strip_of = [&](Index task) {
    const Index turn = task % strips;
    return Strip(attention, task / strips, turn % 2 == 0 ? turn / 2 : strips - 1 - turn / 2);
  };
  workers_.run("host::attention::forward", tasks, [&](Index task, float* scratch) HWY_ATTR {
    ForwardStrip(attention, multiplier, strip_of(task), Buffers(scratch)).run(strip_of((task + 1) % tasks));
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
