#include <fmt/core.h>

#include <array>
#include <numeric>
#include <span>
#include <string>
#include <utility>

#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

// With whole matrices of scores.
struct PlainAttention {
  Doubles out, d_q, d_k, d_v, d_sinks;

  PlainAttention(const ops::Qkv<Doubles>& in, const Doubles& d_out, const ops::Attention& shape,
                 const std::vector<std::int32_t>& first_visible, const Doubles& stored_out,
                 const Doubles& sinks = {0, 0})
      : out{d_out.rows, d_out.cols}, d_q(out), d_k{in.k.rows, in.k.cols}, d_v(d_k), d_sinks{1, shape.heads} {
    // The backward pass takes a softmax's mean gradient from the output, which 16 bits have rounded.
    const bool rounds = shape.out.precision != Precision::fp32;
    const Index length = shape.sequence, size = shape.head_size();
    const double scale = shape.scoring.scale > 0 ? shape.scoring.scale : 1 / std::sqrt(size),
                 cap = shape.scoring.cap;
    const Index window = shape.scoring.window;
    for (Index head = 0; head < shape.samples() * shape.heads; ++head) {
      const Index top = head / shape.heads * length, left = head % shape.heads * size;
      const Index kv_left = head % shape.heads * in.k.cols / in.q.cols * size;
      const auto left_in = [&](const Doubles& matrix) { return matrix.cols == out.cols ? left : kv_left; };
      const auto cut = [&](const Doubles& from) {
        return tabulate(length, size, [&](Index r, Index c) { return from(top + r, left_in(from) + c); });
      };
      const auto add = [&](const Doubles& from, Doubles& to) {
        for (Index i = 0; i < length * size; ++i)
          to(top + i / size, left_in(to) + i % size) += from.values[i];
      };
      Doubles p = multiply(cut(in.q), transpose(cut(in.k)));
      Doubles d_score = multiply(cut(d_out), transpose(cut(in.v)));
      for (Index i = 0; i < length; ++i) {
        const auto kept = [&](Index j) { return shape.dropout.factor(head * length + i, j); };
        const auto sees = [&](Index j) {
          return first_visible[top + i] <= j && j <= i && (window == 0 || i - j < window);
        };
        std::vector<double> slope(length);
        for (Index j = 0; j < length; ++j) {
          const double bent = cap > 0 ? std::tanh(scale * p(i, j) / cap) : 0;
          slope[j] = scale * (1 - bent * bent);
          p(i, j) = cap > 0 ? cap * bent : scale * p(i, j);
        }
        const double sink = sinks.rows == 0 ? 0 : std::exp(sinks(0, head % shape.heads));
        double sum = sink, mean_gradient = 0;
        for (Index j = 0; j < length; ++j) sum += p(i, j) = sees(j) ? std::exp(p(i, j)) : 0;
        for (Index j = 0; j < length; ++j) mean_gradient += (p(i, j) /= sum) * (d_score(i, j) *= kept(j));
        if (rounds) {
          const double* const row = &stored_out.values[(top + i) * out.cols + left];
          mean_gradient =
              std::inner_product(row, row + size, &d_out.values[(top + i) * out.cols + left], 0.0);
        }
        d_sinks(0, head % shape.heads) -= sink / sum * mean_gradient;
        for (Index j = 0; j < length; ++j) {
          d_score(i, j) = p(i, j) * (d_score(i, j) - mean_gradient) * slope[j];
          p(i, j) *= kept(j);
        }
      }
      add(multiply(p, cut(in.v)), out);
      add(multiply(d_score, cut(in.k)), d_q);
      add(multiply(transpose(d_score), cut(in.q)), d_k);
      add(multiply(transpose(p), cut(d_out)), d_v);
    }
  }
};

struct Case {
  Index samples, sequence, heads, kv_heads, size;
  Index document;  // the mean length, or 0 for no mask
  ops::Scoring scoring;
};

std::vector<std::int32_t> document_starts(std::mt19937& generator, const Case& shape) {
  std::vector<std::int32_t> starts(shape.samples * shape.sequence);
  for (Index t = 0; shape.document > 0 && t < std::ssize(starts); ++t) {
    const bool begins = t % shape.sequence == 0 || generator() % shape.document == 0;
    starts[t] = begins ? t % shape.sequence : starts[t - 1];
  }
  return starts;
}

// Products of bf16 pairs round the scores, and so do a GPU's 16-bit products.
double attention_tolerance(const Variant& variant) {
  const bool rounds = variant.target == ops::Target::cpu
                          ? ops::used_part(variant.set, Precision::fp32) != variant.set
                          : variant.precision != Precision::fp32;
  return rounds ? 2 * unit_roundoff(variant.precision) : kRounding;
}

bool has_cudnn(const Variant& variant) {
  return variant.target == ops::Target::gpu && variant.precision != Precision::fp32 &&
         ops::gpu()->has_bf16() && ops::backend_version().find("cuDNN") != std::string::npos;
}

TEST_P(Kernel, Attention) {
  const double tolerance = attention_tolerance(GetParam());
  bool drops = false;
  // With one head, the threads share its strips. With a large scale, later tiles outweigh the first by far.
  for (const Case& shape : {Case{2, 2, 3, 3, 1},
                            {2, 97, 3, 3, 7},
                            {1, 128, 3, 3, 40},
                            {1, 259, 1, 1, 16},
                            {1, 200, 1, 1, 21},
                            {1, 33, 2, 2, 131},
                            {2, 70, 6, 2, 5},
                            {1, 66, 3, 1, 19},
                            {2, 140, 2, 1, 4, 9},
                            {1, 67, 2, 2, 3, 2},
                            {1, 420, 1, 1, 6, 200},
                            {1, 330, 2, 1, 2, 90},
                            {1, 300, 1, 1, 5, 0, {.window = 70}},
                            {1, 260, 1, 1, 16, 0, {.scale = 1.5}},
                            {1, 140, 2, 1, 4, 50, {0.7, 3, 9}},
                            {1, 700, 2, 1, 2, 0, {.window = 100}},
                            {1, 67, 2, 2, 3, 0, {.cap = 50, .window = 2}}}) {
    const auto [samples, sequence, heads, kv_heads, size, document, scoring] = shape;
    SCOPED_TRACE(fmt::format("sequence {}, head size {}", sequence, size));
    const Index rows = samples * sequence, cols = heads * size, kv_cols = kv_heads * size;
    const ops::Qkv<Doubles> in{random(rows, cols, 2), random(rows, kv_cols), random(rows, kv_cols)};
    const Doubles d_out = random(rows, cols);
    const std::vector<std::int32_t> starts = document_starts(generator, shape);
    ASSERT_EQ(std::ranges::max(starts) > 0, document > 0);
    const Ids first_visible(starts);
    const OnDevice q(in.q, precision), k(in.k, precision), v(in.v, precision), out(rows, cols, precision),
        log_sum(1, rows * heads), scratch(1, ops::attention_scratch(rows, heads, kv_heads, size, precision));
    const OnDevice d_q(rows, cols, precision), d_k(rows, kv_cols, precision), d_v(rows, kv_cols, precision);
    drops = !drops;
    const ops::Attention attention{{q, k, v},
                                   sequence,
                                   heads,
                                   drops ? dropout : ops::Dropout{},
                                   out,
                                   log_sum.row(),
                                   document > 0 ? first_visible : ops::TokenIds{},
                                   0,
                                   scoring};
    kernels().attention_forward(attention);
    kernels().attention_backward(attention, OnDevice(d_out, precision), {d_q, d_k, d_v}, scratch.row());

    const PlainAttention expected(in, d_out, attention, starts, out.read());
    EXPECT_LT(relative_error(out, expected.out), tolerance);
    EXPECT_LT(relative_error(d_q, expected.d_q), tolerance);
    EXPECT_LT(relative_error(d_k, expected.d_k), tolerance);
    EXPECT_LT(relative_error(d_v, expected.d_v), tolerance);
  }
}

// The output is rounded once more.
TEST_P(Kernel, AttentionWithSinks) {
  const double tolerance = attention_tolerance(GetParam()) + unit_roundoff(precision);
  constexpr Index kSequence = 21, kRows = 2 * kSequence, kHeads = 4, kSize = 11;
  const ops::Qkv<Doubles> in{random(kRows, kHeads * kSize), random(kRows, kSize), random(kRows, kSize)};
  const Doubles d_out = random(kRows, kHeads * kSize), logits{1, kHeads, {-200, 0.5, 3, 200}};
  const OnDevice q(in.q, precision), k(in.k, precision), v(in.v, precision), sinks(logits, precision),
      out(in.q, precision), log_sum(1, kRows * kHeads),
      scratch(1, ops::attention_scratch(kRows, kHeads, 1, kSize, precision));
  const OnDevice device_d_out(d_out, precision), d_q(in.q, precision), d_k(in.k, precision),
      d_v(in.v, precision), d_sinks(logits, precision);
  const ops::Attention attention{{q, k, v}, kSequence, kHeads, dropout, out, log_sum.row()};
  kernels().attention_forward(attention);
  kernels().add_sinks(attention, sinks);
  kernels().sinks_backward(attention, sinks, device_d_out, d_sinks, scratch.row());
  kernels().attention_backward(attention, device_d_out, {d_q, d_k, d_v}, scratch.row());

  const PlainAttention expected(in, d_out, attention, std::vector<std::int32_t>(kRows), out.read(), logits);
  EXPECT_LT(relative_error(out, expected.out), tolerance);
  EXPECT_LT(relative_error(d_q, expected.d_q), tolerance);
  EXPECT_LT(relative_error(d_k, expected.d_k), tolerance);
  EXPECT_LT(relative_error(d_v, expected.d_v), tolerance);
  EXPECT_LT(relative_error(d_sinks, expected.d_sinks), tolerance);
}

// Which thread takes which strip changes from call to call.
TEST_P(Kernel, AttentionHasTheSameBitsWhenThreadsShareAHead) {
  if (GetParam().target != ops::Target::cpu) GTEST_SKIP() << "its threads share no sums";
  const Index sequence = 900, size = 32;
  const OnDevice q(random(sequence, size), precision), k(random(sequence, size), precision),
      v(random(sequence, size), precision), out(sequence, size, precision), log_sum(1, sequence),
      scratch(1, ops::attention_scratch(sequence, 1, 1, size, precision));
  const ops::Attention attention{.in = {q, k, v},
                                 .sequence = sequence,
                                 .heads = 1,
                                 .out = out,
                                 .log_sum = log_sum.row(),
                                 .scoring = {.window = 500}};
  kernels().attention_forward(attention);
  const auto gradients = [&] {
    const OnDevice d(sequence, 3 * size, precision);
    const auto part = [&](Index number) { return Tensor(d).slice_cols(piece_of(3 * size, size, number)); };
    kernels().attention_backward(attention, v, {part(0), part(1), part(2)}, scratch.row());
    return d.read().values;
  };
  const std::vector<double> first = gradients();
  for (int repeat = 0; repeat < 8; ++repeat) EXPECT_TRUE(gradients() == first);
}

// Each query should get what it would get with only its ancestors before it.
TEST_P(Kernel, AttentionAmongBranches) {
  // On a GPU, a shape that cuDNN takes.
  const Index sequence = is_cuda() ? 432 : 430, rows = 2 * sequence, size = is_cuda() ? 8 : 5;
  const Index gap = is_cuda() ? 8 : 3;
  for (const auto& [branch, window] : {std::pair{3, 0}, {90, 0}, {40, 25}}) {
    std::vector<std::int32_t> positions, starts, ends(rows);
    std::vector<std::vector<Index>> paths;
    for (Index row = 0; row < rows; ++row) {
      std::vector<Index> path = row % sequence == 0 || row == 300 ? std::vector<Index>() : paths.back();
      if (generator() % branch == 0 && !path.empty()) path.resize(1 + generator() % path.size());
      positions.push_back(static_cast<std::int32_t>(path.size()));
      path.push_back(row);
      starts.push_back(static_cast<std::int32_t>(path.front() % sequence));
      for (const Index key : path) ends[key] = static_cast<std::int32_t>(row % sequence + 1);
      paths.push_back(path);
    }
    const ops::Qkv<Doubles> in{random(rows, size, 2), random(rows, size), random(rows, size)};
    const OnDevice q(in.q, precision, gap), k(in.k, precision, gap), v(in.v, precision, gap),
        out(in.q, precision, gap), log_sum({1, rows}, Precision::fp32, gap);
    const Ids first_visible(starts), visible_until(ends), depths(positions);
    kernels().attention_forward({{q, k, v},
                                 sequence,
                                 1,
                                 {},
                                 out,
                                 log_sum.row(),
                                 first_visible,
                                 0,
                                 {.window = window},
                                 {visible_until, depths}});

    Doubles expected{rows, size};
    for (Index row = 0; row < rows; ++row) {
      const std::span<const Index> path = paths[row];
      double sum = 0;
      for (const Index key : window > 0 && std::ssize(path) > window ? path.last(window) : path) {
        double dot = 0;
        for (Index c = 0; c < size; ++c) dot += in.q(row, c) * in.k(key, c);
        const double weight = std::exp(dot / std::sqrt(size));
        sum += weight;
        for (Index c = 0; c < size; ++c) expected(row, c) += weight * in.v(key, c);
      }
      for (Index c = 0; c < size; ++c) expected(row, c) /= sum;
    }
    EXPECT_LT(relative_error(out, expected), attention_tolerance(GetParam())) << branch;
  }
  if (has_cudnn(GetParam())) {
    EXPECT_EQ(refusals, "");
  }
}

// A tile that is computed and then masked would multiply a NaN by zero.
TEST_P(Kernel, AttentionSkipsTheTilesBetweenExamplesAndInPadding) {
  if (GetParam().target != ops::Target::cpu) GTEST_SKIP() << "a GPU's libraries mask them";
  constexpr Index kPart = 192, kSequence = 4 * kPart, kSize = 4;
  // Two examples and then padding, in which each token sees only itself. The first and third parts are NaN.
  std::vector<std::int32_t> starts(kSequence);
  for (std::int32_t t = 0; t < kSequence; ++t) starts[t] = t < 2 * kPart ? t / kPart * kPart : t;
  const auto is_spoilt = [](Index row) { return row / kPart % 2 == 0; };
  const Doubles values =
      tabulate(kSequence, kSize, [&](Index row, Index) { return is_spoilt(row) ? NAN : 1; });
  const OnDevice in(values, precision), out(kSequence, kSize, precision), log_sum(1, kSequence),
      scratch(1, ops::attention_scratch(kSequence, 1, 1, kSize, precision));
  const OnDevice d_q(kSequence, kSize, precision), d_k(kSequence, kSize, precision),
      d_v(kSequence, kSize, precision);
  const Ids first_visible(starts);
  const ops::Attention attention{{in, in, in}, kSequence, 1, {}, out, log_sum.row(), first_visible};
  kernels().attention_forward(attention);
  kernels().attention_backward(attention, in, {d_q, d_k, d_v}, scratch.row());
  for (const OnDevice* result : {&out, &d_q, &d_k, &d_v}) {
    const Doubles rows = result->read();
    for (Index row = 0; row < kSequence; ++row)
      ASSERT_TRUE(is_spoilt(row) || std::isfinite(rows(row, 0))) << row;
  }
}

// Laid out as a model's, so that cuDNN takes it.
struct AlignedAttention {
  ops::Qkv<OnDevice> inputs;
  OnDevice gradient, out;
  ops::Qkv<OnDevice> d;

  AlignedAttention(const ops::Qkv<Doubles>& in, const Doubles& d_out, Precision precision)
      : inputs{aligned(in.q, precision), aligned(in.k, precision), aligned(in.v, precision)},
        gradient(aligned(d_out, precision)),
        out(aligned(d_out, precision)),
        d{aligned(in.q, precision), aligned(in.k, precision), aligned(in.v, precision)} {}

  ops::Attention run(const ops::Kernels& kernels, const Case& shape, const ops::Dropout& dropout,
                     const std::vector<std::int32_t>& starts) const {
    const Ids first_visible(starts);
    const Index rows = shape.samples * shape.sequence;
    const OnDevice log_sum = aligned({1, rows * shape.heads}, Precision::fp32);
    const OnDevice scratch =
        aligned({1, ops::attention_scratch(rows, shape.heads, shape.kv_heads, shape.size, out.precision())},
                Precision::fp32);
    const ops::Attention attention{{inputs.q, inputs.k, inputs.v},
                                   shape.sequence,
                                   shape.heads,
                                   dropout,
                                   out,
                                   log_sum.row(),
                                   shape.document > 0 ? first_visible : ops::TokenIds{},
                                   0,
                                   shape.scoring};
    kernels.attention_forward(attention);
    kernels.attention_backward(attention, gradient, {d.q, d.k, d.v}, scratch.row());
    return attention;
  }

  static OnDevice aligned(const Doubles& values, Precision precision) {
    return OnDevice(values, precision, /*gap=*/8);
  }
};

TEST_P(Kernel, AttentionOfAlignedRows) {
  if (GetParam().target == ops::Target::cpu) GTEST_SKIP() << "only libraries mind alignment";
  const double tolerance =
      precision == Precision::fp32 && !is_cuda() ? kRounding : kRounding + 4 * unit_roundoff(precision);
  std::vector<Case> shapes = {{2, 36, 4, 2, 8}};
  if (is_cuda())
    shapes.insert(shapes.end(), {{2, 128, 2, 2, 64},
                                 {1, 200, 2, 1, 128},
                                 {1, 256, 2, 1, 64, 0, {0.1, 0, 33}},
                                 {2, 384, 4, 2, 64, 100},
                                 {1, 264, 2, 2, 64, 90, {.window = 40}}});
  for (const Case& shape : shapes) {
    const Index rows = shape.samples * shape.sequence;
    const Index cols = shape.heads * shape.size, kv_cols = shape.kv_heads * shape.size;
    const ops::Qkv<Doubles> in{random(rows, cols), random(rows, kv_cols), random(rows, kv_cols)};
    const Doubles d_out = random(rows, cols);
    const std::vector<std::int32_t> starts = document_starts(generator, shape);
    const AlignedAttention subject(in, d_out, precision);
    const ops::Attention attention = subject.run(kernels(), shape, {}, starts);
    const PlainAttention expected(in, d_out, attention, starts, subject.out.read());
    EXPECT_LT(relative_error(subject.out, expected.out), tolerance) << shape.size;
    EXPECT_LT(relative_error(subject.d.q, expected.d_q), tolerance) << shape.size;
    EXPECT_LT(relative_error(subject.d.k, expected.d_k), tolerance) << shape.size;
    EXPECT_LT(relative_error(subject.d.v, expected.d_v), tolerance) << shape.size;
    const Doubles first = subject.d.q.read();
    subject.run(kernels(), shape, {}, starts);
    EXPECT_EQ(subject.d.q.read().values, first.values) << "the bits differ from run to run";

    // cuDNN's masks are its own. But the output is linear in the values, so with its own output as the
    // gradient, out . out = v . d_v, if both passes have the same mask.
    subject.run(kernels(), shape, dropout, starts);
    const Doubles dropped = subject.out.read();
    EXPECT_GT(relative_error(dropped.values, expected.out.values), 0.05);
    const AlignedAttention again(in, dropped, precision);
    again.run(kernels(), shape, dropout, starts);
    const auto dot = [](const Doubles& a, const Doubles& b) {
      return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
    };
    EXPECT_NEAR(dot(in.v, again.d.v.read()) / dot(dropped, dropped), 1, 0.01) << shape.size;
  }
  if (has_cudnn(GetParam())) {
    EXPECT_EQ(refusals, "");
  }
}

}  // namespace
}  // namespace lockstep::testing
