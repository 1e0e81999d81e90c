#include <atomic>
#include <memory_resource>
#include <vector>

#include "host/simd/attention.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// In a tile: fewer than in the forward pass, as there are two buffers of scores to keep in cache.
constexpr Index kKeys = 96;

// One head's gradients, each [sequence, head size]. Those of k and v are sums over the strips.
struct HeadGradients {
  Tensor q;
  Matrix<float> k, v;
};

// Heads that share their keys and values keep terms of their own in the scratch memory, so that they can run
// side by side. So do heads whose gradients have yet to be rounded.
bool keeps_terms(const ops::Attention& attention, const ops::Qkv<Tensor>& d) {
  return attention.heads_per_group() > 1 || d.k.precision != Precision::fp32;
}

HeadGradients gradients_of(const ops::Attention& attention, const ops::Qkv<Tensor>& d, Vector<float> scratch,
                           Index number) {
  const Head head(attention, number);
  if (!keeps_terms(attention, d))
    return {head.of(d.q), head.kv_of(d.k).as<float>(), head.kv_of(d.v).as<float>()};
  const Index size = attention.head_size();
  const auto term = [&](Index place) {
    return Matrix<float>{scratch.data + place * attention.sequence * size, attention.sequence, size, size};
  };
  return {head.of(d.q), term(2 * number), term(2 * number + 1)};
}

// Adds the terms of the group that begins with head `first`, in the order of the heads.
void add_group(const ops::Attention& attention, const ops::Qkv<Tensor>& d, Vector<float> scratch, Index first,
               Range keys) {
  const HeadGradients terms = gradients_of(attention, d, scratch, first);
  const Index heads = attention.heads_per_group();
  const Index next_head = 2 * terms.k.rows * terms.k.stride;
  for (const auto& [term, tensor] : {std::pair{terms.k, d.k}, {terms.v, d.v}}) {
    const Tensor total = Head(attention, first).kv_of(tensor);
    for (Index key = keys.begin; key < keys.end; ++key) {
      const float* const from = term.row(key);
      for_each_vector(total.cols, [&](auto at) HWY_ATTR {
        Floats sum = at.load(from);
        for (Index head = 1; head < heads; ++head) sum += at.load(from + head * next_head);
        at.store(sum, row_in(total, key));
      });
    }
  }
}

// A head's strips add their terms to a key's gradients from the last strip to the first. Each follows the one
// before it through the keys, so they can run side by side, with the bits of one thread.
struct Turn {
  Index first_shared;                   // keys below it have no terms yet
  const std::atomic<Index>& keys_free;  // the strip before is done with those below it
  std::atomic<Index>& keys_done;
};

// One strip of queries: its own gradient, and its terms in the gradients of keys and values.
class BackwardStrip {
 public:
  BackwardStrip(const ops::Attention& attention, const Multiplier& multiplier, ConstTensor d_out,
                const HeadGradients& d, const Strip& strip, Buffers buffers)
      : attention_(attention),
        d_out_tensor_(d_out),
        d_(d),
        head_(strip.head),
        strip_(strip.queries),
        size_(attention.head_size()),
        cap_(attention.score_scale(), attention.scoring.cap),
        dropout_(attention.dropout, head_.dropout_row() + strip_.begin),
        products_(multiplier, kKeys, size_, buffers),
        q_rows_(products_.packed(ops::plain(part_of(attention.in.q)), buffers)),
        d_out_rows_(products_.packed(ops::plain(part_of(d_out)), buffers)),
        q_(products_.packed(ops::transposed(part_of(attention.in.q)), buffers)),
        d_out_(products_.packed(ops::transposed(part_of(d_out)), buffers)),
        scores_(buffers.take(kKeys * kStrip)),
        d_scores_(buffers.take(kKeys * kStrip)),
        d_q_(buffers.take(size_ * kStrip)),
        k_(buffers.take(kKeys * padded_stride(size_))) {
    const ConstTensor out = part_of(attention.out);
    const ConstTensor d_strip = part_of(d_out);
    for (Index query = 0; query < strip_.size(); ++query) {
      out_dot_d_out_[query] = sum_along(size_, [&](auto at, Floats& dot) HWY_ATTR {
        dot = hn::MulAdd(at.load(row_in(out, query)), at.load(row_in(d_strip, query)), dot);
      });
      log_sum_[query] = attention.log_sum[head_.first_query() + strip_.begin + query];
    }
  }

  // Meanwhile it fetches what `next` begins with.
  void run(const Turn& turn, const Strip& next) {
    const Range keys{head_.first_key(strip_.begin), strip_.end};
    for_each_score_tile(keys, strip_, kKeys, products_.multiplier(), [&](const ScoreTile& tile) HWY_ATTR {
      const Matrix<float> scores = tile.in(scores_, tile.keys.size());
      const Matrix<float> d_scores = tile.in(d_scores_, tile.keys.size());
      if (!tile.masked || tile.begins_diagonal()) look_ahead(tile, next, products_.hints());
      const ConstTensor k = products_.converted(head_.kv_of(attention_.in.k).slice_rows(tile.keys), k_);
      const ConstTensor v = head_.kv_of(attention_.in.v).slice_rows(tile.keys);
      products_.multiply(ops::plain(k), tile.in(q_.data, q_.rows), scores, false);
      products_.multiply(ops::plain(v), tile.in(d_out_.data, d_out_.rows), d_scores, false);
      cap_.apply(scores);
      if (tile.masked) mask_future(tile, scores_);
      mask_past(tile, head_, strip_, scores_);
      for (Index lane = tile.first_lane; lane < tile.lanes; lane += kLanes) differentiate(tile.keys, lane);

      products_.multiply(ops::transposed(k), products_.as_right(d_scores), tile.in(d_q_, size_),
                         tile.keys.begin > keys.begin);
      if (tile.keys.end > turn.first_shared)
        spin_until([&] { return turn.keys_free.load(std::memory_order_acquire) >= tile.keys.end; });
      add_over_queries(tile, turn.first_shared, scores, d_out_rows_, d_.v);
      add_over_queries(tile, turn.first_shared, d_scores, q_rows_, d_.k);
      turn.keys_done.store(tile.keys.end, std::memory_order_release);
    });
    products_.store_transposed({d_q_, size_, strip_.size(), kStrip}, d_.q.slice_rows(strip_));
  }

 private:
  ConstTensor part_of(ConstTensor tensor) const { return head_.of(tensor).slice_rows(strip_); }

  void add_over_queries(const ScoreTile& tile, Index first_shared, Matrix<float> scores,
                        Matrix<const float> rows, Matrix<float> sums) {
    scores.cols = strip_.size() - tile.first_lane;
    const Index fresh = std::clamp<Index>(first_shared - tile.keys.begin, 0, scores.rows);
    for (const Range part : {Range{0, fresh}, Range{fresh, scores.rows}}) {
      if (part.empty()) continue;
      products_.multiply(ops::plain(tensor_of(scores.slice_rows(part))),
                         rows.slice_rows({products_.words(tile.first_lane), rows.rows}),
                         sums.slice_rows(tile.keys).slice_rows(part), part.begin == fresh);
    }
  }

  HWY_INLINE void look_ahead(const ScoreTile& tile, const Strip& next, Hints& hints) const {
    const ops::Qkv<ConstTensor>& in = attention_.in;
    hints.clear();
    if (!tile.masked) {
      for (const Matrix<float>& d : {d_.v, d_.k}) hints.add_rows(tensor_of(d), tile.keys);
      for (const ConstTensor& tensor : {in.k, in.v}) hints.add_rows(head_.kv_of(tensor), tile.next_keys());
      return;
    }
    hints.add_rows(d_.q, strip_);
    for (const ConstTensor& tensor : {in.q, d_out_tensor_, ConstTensor(attention_.out)})
      hints.add_rows(next.head.of(tensor), next.queries);
    for (const ConstTensor& tensor : {in.k, in.v})
      hints.add_rows(next.head.kv_of(tensor), next.opening_keys());
  }

  // Turns q . k into the weight that the value had, and d_out . v into the gradient of q . k. That is
  // p * (d_p - sum of p * d_p over the query's keys), and the sum equals out . d_out.
  HWY_INLINE void differentiate(Range keys, Index lane) const {
    const Floats scale = splat(attention_.score_scale());
    const Floats exponent_scale = splat(cap_.factor() * ops::kLog2E);
    const Floats log_sum = load(log_sum_ + lane);
    const Floats scaled_dot = load(out_dot_d_out_ + lane) * scale;
    const bool drops = attention_.dropout.active();
    const bool is_capped = cap_.is_on();
    float* score = scores_ + lane;
    float* d_score = d_scores_ + lane;
    for (Index key = keys.begin; key < keys.end; ++key, score += kStrip, d_score += kStrip) {
      const Floats given = load(score);
      Floats probability = exp2(hn::MulSub(given, exponent_scale, log_sum));
      Floats weight = probability;
      Floats d_probability = load(d_score);
      if (drops) {
        const Floats kept = dropout_.at(key, lane);
        weight *= kept;
        d_probability *= kept;
      }
      // The floor is for a masked score, which is infinite.
      if (is_capped) probability *= hn::Max(zeros(), hn::NegMulAdd(given, given, splat(1)));
      store(weight, score);
      store(probability * hn::MulSub(d_probability, scale, scaled_dot), d_score);
    }
  }

  const ops::Attention& attention_;
  ConstTensor d_out_tensor_;
  HeadGradients d_;
  Head head_;
  Range strip_;
  Index size_;
  SoftCap cap_;
  StripDropout dropout_;
  StripProducts products_;
  Matrix<const float> q_rows_, d_out_rows_;  // [queries in words, head size]
  Matrix<const float> q_, d_out_;            // [head size in words, queries]
  float *scores_, *d_scores_;                // [keys, queries]
  float* d_q_;                               // [head size, queries]
  float* k_;                                 // [keys, head size]
  float log_sum_[kStrip] = {};
  float out_dot_d_out_[kStrip] = {};
};

// Their memory is used again, so that a step allocates nothing.
std::pmr::vector<std::atomic<Index>> counters(Index count) {
  thread_local std::pmr::unsynchronized_pool_resource pool({.largest_required_pool_block = 1 << 20});
  return std::pmr::vector<std::atomic<Index>>(count, &pool);
}

}  // namespace

void Kernels::attention_backward(const ops::Attention& attention, ConstTensor d_out,
                                 const ops::Qkv<Tensor>& d, Vector<float> scratch) const {
  if (attention.head_size() > kWidestHead)
    return portable::Kernels::attention_backward(attention, d_out, d, scratch);
  const Index heads = attention.samples() * attention.heads;
  const Index strips = ceil_div(attention.sequence, kStrip);
  const Multiplier& multiplier = multiplier_for(attention.in.q, attention.in.k);
  const Index group = attention.heads_per_group();
  auto heads_done = counters(heads / group);
  workers_.run_long("host::attention::backward", heads, [&](Index head, Worker& worker) HWY_ATTR {
    const HeadGradients gradients = gradients_of(attention, d, scratch, head);
    auto keys_done = counters(strips + 1);
    // The longest strip comes first, so that threads end together.
    worker.share_loop(strips, [&](Index iteration, float* buffers) HWY_ATTR {
      const Index number = strips - 1 - iteration;
      const Index first_shared =
          iteration == 0 ? attention.sequence : Strip(attention, head, number + 1).keys().begin;
      BackwardStrip(attention, multiplier, d_out, gradients, Strip(attention, head, number), Buffers(buffers))
          .run({first_shared, keys_done[number + 1], keys_done[number]},
               number > 0 ? Strip(attention, head, number - 1)
                          : Strip(attention, (head + 1) % heads, strips - 1));
      workers_.make_progress();
    });
    if (!keeps_terms(attention, d) || ++heads_done[head / group] < group) return;
    worker.share_loop(strips, [&](Index strip, float* /*buffers*/) HWY_ATTR {
      add_group(attention, d, scratch, head - head % group, piece_of(attention.sequence, kStrip, strip));
    });
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
