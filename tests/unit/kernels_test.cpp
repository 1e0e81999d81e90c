// Each op against its plain definition in double precision.
#include <fmt/core.h>

#include <array>
#include <numeric>

#include "kernel_fixture.hpp"

namespace lockstep::testing {
namespace {

constexpr double kRounding = 4e-6;

class Kernel : public EachBackEnd {
 protected:
  Doubles random(Index rows, Index cols, float deviation = 1) {
    return random_matrix(generator, rows, cols, deviation);
  }

  std::mt19937 generator{12};
  const ops::Dropout dropout{.rate = 0.25, .key = RandomKey(3), .first_row = Index{5} << 32};
};
LOCKSTEP_FOR_EACH_BACK_END(Kernel);

Doubles transpose(const Doubles& matrix) {
  Doubles result{matrix.cols, matrix.rows};
  for (Index r = 0; r < matrix.rows; ++r) {
    for (Index c = 0; c < matrix.cols; ++c) result(c, r) = matrix(r, c);
  }
  return result;
}

Doubles multiply(const Doubles& a, const Doubles& b) {
  Doubles product{a.rows, b.cols};
  for (Index i = 0; i < a.rows; ++i) {
    for (Index k = 0; k < a.cols; ++k) {
      const double factor = a(i, k);
      const double* from = &b.values[k * b.cols];
      double* to = &product(i, 0);
      for (Index j = 0; j < b.cols; ++j) to[j] += factor * from[j];
    }
  }
  return product;
}

template <class Function>
Doubles tabulate(Index rows, Index cols, const Function& function) {
  Doubles matrix{rows, cols};
  for (Index i = 0; i < rows * cols; ++i) matrix.values[i] = function(i / cols, i % cols);
  return matrix;
}

double gelu(double z) { return z / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z))); }

class Ids {
 public:
  explicit Ids(const std::vector<std::int32_t>& ids) : allocation_("test", std::ssize(ids) * 4) {
    ops::copy_to_device(ids.data(), vector_of<std::int32_t>(allocation_.memory()));
  }
  operator ops::TokenIds() const { return vector_of<std::int32_t>(allocation_.memory()); }

 private:
  ops::Allocation allocation_;
};

TEST_P(Kernel, ProductsOfAnyShape) {
  // Past a slice of the depth, a block of b and a slab of a; then whatever the generator gives.
  std::vector<std::array<Index, 3>> shapes = {
      {1, 1, 1}, {13, 1700, 70}, {7, 700, 900}, {3300, 760, 3}, {64, 64, 64}};
  for (int trial = 0; trial < 25; ++trial) {
    std::uniform_int_distribution<Index> size(1, 90);
    shapes.push_back({size(generator), size(generator), size(generator)});
  }
  for (const auto [m, k, n] : shapes) {
    const Doubles a = random(m, k), b = random(k, n), start = random(m, n);
    const Doubles product = multiply(a, b);
    const OnDevice plain_a(a), plain_b(b), turned_a(transpose(a)), turned_b(transpose(b));
    for (const int form : {0, 1, 2, 3}) {
      SCOPED_TRACE(fmt::format("{} x {} x {}, form {}", m, k, n, form));
      const bool accumulate = (form + m) % 2 == 0;
      const OnDevice out(start), row_sums(1, m);
      kernels().matmul({.a = form < 2 ? ops::plain(plain_a) : ops::transposed(turned_a),
                        .b = form % 2 == 0 ? ops::plain(plain_b) : ops::transposed(turned_b),
                        .out = out,
                        .accumulate = accumulate,
                        .a_row_sums = form < 2 ? Tensor{} : row_sums});
      EXPECT_LT(relative_error(out, tabulate(m, n,
                                             [&](Index i, Index j) {
                                               return product(i, j) + (accumulate ? start(i, j) : 0);
                                             })),
                kRounding);
      if (form < 2) continue;
      const Doubles ones{k, 1, std::vector<double>(k, 1)};
      EXPECT_LT(relative_error(row_sums, multiply(a, ones)), kRounding);
    }
  }
}

TEST_P(Kernel, ProductEpilogues) {
  for (const auto [m, k, n] : {std::array<Index, 3>{17, 9, 83}, {8, 800, 200}}) {
    const Doubles a = random(m, k, 3 / std::sqrt(k)), b = random(k, n), bias = random(1, n),
                  other = random(m, n, 4);
    const Doubles product = multiply(a, b);
    const auto affine = [&](Index i, Index j) { return product(i, j) + bias(0, j); };
    const OnDevice device_a(a), device_b(b), device_bias(bias), out(m, n);
    const auto run = [&](const ops::Epilogue& epilogue) {
      kernels().matmul({ops::plain(device_a), ops::plain(device_b), out, false, device_bias, epilogue});
    };
    const auto error = [&, m = m, n = n](const OnDevice& actual, const auto& expected) {
      return relative_error(actual, tabulate(m, n, expected));
    };

    const OnDevice side(other), activation(m, n);
    run({.residual = side});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j); }), kRounding);
    run({.residual = side, .dropout = dropout});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j) * dropout.factor(i, j); }),
              kRounding);
    run({.gelu = activation});
    EXPECT_LT(error(out, affine), kRounding);
    EXPECT_LT(error(activation, [&](Index i, Index j) { return gelu(affine(i, j)); }), kRounding);
    run({.gelu_backward = side});
    const auto slope = [](double z) { return (gelu(z + 1e-5) - gelu(z - 1e-5)) / 2e-5; };
    EXPECT_LT(error(out, [&](Index i, Index j) { return affine(i, j) * slope(other(i, j)); }), kRounding);
    EXPECT_LT(error(side, [&](Index i, Index j) { return gelu(other(i, j)); }), kRounding);
  }
}

TEST_P(Kernel, LayerNorm) {
  for (const Index hidden : {5, 32, 147}) {
    const Index rows = 37;
    const Doubles x = random(rows, hidden), gain = random(1, hidden), bias = random(1, hidden);
    const Doubles d_y = random(rows, hidden), d_residual = random(rows, hidden);
    Doubles y{rows, hidden}, d_x = d_residual, d_gain{1, hidden}, d_bias{1, hidden};
    for (Index t = 0; t < rows; ++t) {
      double mean = 0, variance = 1e-3;
      for (Index h = 0; h < hidden; ++h) mean += x(t, h) / hidden;
      for (Index h = 0; h < hidden; ++h) variance += (x(t, h) - mean) * (x(t, h) - mean) / hidden;
      const auto normal = [&](Index h) { return (x(t, h) - mean) / std::sqrt(variance); };
      for (Index h = 0; h < hidden; ++h) {
        y(t, h) = normal(h) * gain(0, h) + bias(0, h);
        d_gain(0, h) += d_y(t, h) * normal(h);
        d_bias(0, h) += d_y(t, h);
        for (Index j = 0; j < hidden; ++j) {
          d_x(t, j) += d_y(t, h) * gain(0, h) * ((h == j) - (1 + normal(h) * normal(j)) / hidden) /
                       std::sqrt(variance);
        }
      }
    }
    const OnDevice device_x(x), device_gain(gain), device_bias(bias), out(rows, hidden);
    const ops::LayerNorm norm{device_gain, device_bias, 1e-3};
    kernels().layer_norm_forward(norm, device_x, out);
    EXPECT_LT(relative_error(out, y), kRounding);

    const OnDevice in_place(d_residual), gain_out(1, hidden), bias_out(1, hidden),
        scratch(1, ops::layer_norm_scratch(rows, hidden));
    kernels().layer_norm_backward(norm, device_x, OnDevice(d_y), in_place, {in_place, gain_out, bias_out},
                                  scratch.row());
    EXPECT_LT(relative_error(in_place, d_x), kRounding);
    EXPECT_LT(relative_error(gain_out, d_gain), kRounding);
    EXPECT_LT(relative_error(bias_out, d_bias), kRounding);
  }
}

// With whole matrices of scores.
struct PlainAttention {
  Doubles out, d_q, d_k, d_v;

  PlainAttention(const ops::Qkv<Doubles>& in, const Doubles& d_out, const ops::Attention& shape)
      : out{d_out.rows, d_out.cols}, d_q(out), d_k(out), d_v(out) {
    const Index length = shape.sequence, size = shape.head_size();
    for (Index head = 0; head < shape.samples() * shape.heads; ++head) {
      const Index top = head / shape.heads * length, left = head % shape.heads * size;
      const auto cut = [&](const Doubles& from) {
        return tabulate(length, size, [&](Index r, Index c) { return from(top + r, left + c); });
      };
      const auto paste = [&](const Doubles& from, Doubles& to) {
        for (Index i = 0; i < length * size; ++i) to(top + i / size, left + i % size) = from.values[i];
      };
      Doubles p = multiply(cut(in.q), transpose(cut(in.k)));
      Doubles d_score = multiply(cut(d_out), transpose(cut(in.v)));
      for (Index i = 0; i < length; ++i) {
        const auto kept = [&](Index j) { return shape.dropout.factor(head * length + i, j); };
        double sum = 0, mean_gradient = 0;
        for (Index j = 0; j < length; ++j) sum += p(i, j) = j <= i ? std::exp(p(i, j) / std::sqrt(size)) : 0;
        for (Index j = 0; j < length; ++j) mean_gradient += (p(i, j) /= sum) * (d_score(i, j) *= kept(j));
        for (Index j = 0; j < length; ++j) {
          d_score(i, j) = p(i, j) * (d_score(i, j) - mean_gradient) / std::sqrt(size);
          p(i, j) *= kept(j);
        }
      }
      paste(multiply(p, cut(in.v)), out);
      paste(multiply(d_score, cut(in.k)), d_q);
      paste(multiply(transpose(d_score), cut(in.q)), d_k);
      paste(multiply(transpose(p), cut(d_out)), d_v);
    }
  }
};

TEST_P(Kernel, Attention) {
  bool drops = false;
  // Samples, sequence, heads, head size. With one head, the backward pass is shared out by strips.
  for (const auto [samples, sequence, heads, size] : {std::array<Index, 4>{2, 2, 3, 1},
                                                      {2, 97, 3, 7},
                                                      {1, 128, 3, 40},
                                                      {1, 259, 1, 16},
                                                      {1, 200, 1, 21},
                                                      {1, 33, 2, 131}}) {
    SCOPED_TRACE(fmt::format("sequence {}, head size {}", sequence, size));
    const Index rows = samples * sequence, cols = heads * size;
    const ops::Qkv<Doubles> in{random(rows, cols, 2), random(rows, cols), random(rows, cols)};
    const Doubles d_out = random(rows, cols);
    const OnDevice q(in.q), k(in.k), v(in.v), out(rows, cols), log_sum(1, rows * heads),
        scratch(1, rows * heads);
    const OnDevice d_q(rows, cols), d_k(rows, cols), d_v(rows, cols);
    drops = !drops;
    const ops::Attention attention{{q, k, v}, sequence,     heads, drops ? dropout : ops::Dropout{},
                                   out,       log_sum.row()};
    kernels().attention_forward(attention);
    kernels().attention_backward(attention, OnDevice(d_out), {d_q, d_k, d_v}, scratch.row());

    const PlainAttention expected(in, d_out, attention);
    EXPECT_LT(relative_error(out, expected.out), kRounding);
    EXPECT_LT(relative_error(d_q, expected.d_q), kRounding);
    EXPECT_LT(relative_error(d_k, expected.d_k), kRounding);
    EXPECT_LT(relative_error(d_v, expected.d_v), kRounding);
  }
}

TEST_P(Kernel, Embedding) {
  const std::vector<std::int32_t> ids = {3, 259, 3, 0, 299, 3};
  const Doubles tokens = random(300, 19), positions = random(3, 19), d_x = random(6, 19);
  const OnDevice x(6, 19), d_tokens(tokens), d_positions(3, 19);
  kernels().embed_forward(Ids(ids), d_tokens, OnDevice(positions), x);
  EXPECT_LT(
      relative_error(
          x, tabulate(6, 19, [&](Index t, Index h) { return tokens(ids[t], h) + positions(t % 3, h); })),
      kRounding);

  kernels().embed_backward(Ids(ids), OnDevice(d_x), d_tokens, d_positions);
  Doubles added = tokens;
  for (Index i = 0; i < 6 * 19; ++i) added(ids[i / 19], i % 19) += d_x.values[i];
  EXPECT_LT(relative_error(d_tokens, added), kRounding);
  EXPECT_LT(relative_error(d_positions,
                           tabulate(3, 19, [&](Index t, Index h) { return d_x(t, h) + d_x(t + 3, h); })),
            kRounding);
}

TEST_P(Kernel, CrossEntropyEvenOfHugeLogits) {
  const std::vector<std::int32_t> targets = {0, 1002, 17, 500};
  Doubles logits = random(4, 1003, 3);
  for (Index v = 0; v < logits.cols; ++v) logits(2, v) = static_cast<float>(logits(2, v) - 300);
  logits(3, 1001) = 120;
  Doubles losses{1, 4}, gradient = logits;
  for (Index t = 0; t < 4; ++t) {
    double sum = 0;
    for (Index v = 0; v < logits.cols; ++v) sum += std::exp(logits(t, v));
    losses(0, t) = std::log(sum) - logits(t, targets[t]);
    for (Index v = 0; v < logits.cols; ++v)
      gradient(t, v) = 0.25 * (std::exp(logits(t, v)) / sum - (v == targets[t]));
  }
  const OnDevice in_place(logits), out(1, 4);
  kernels().cross_entropy(in_place, Ids(targets), 0.25, out.row());
  EXPECT_LT(relative_error(out, losses), 2e-7);
  EXPECT_LT(relative_error(in_place, gradient), kRounding);
}

TEST_P(Kernel, CrossEntropyDoesNotHideANaN) {
  for (const Index column : {0, 20, 39}) {
    Doubles logits = random(1, 40);
    logits(0, column) = std::nan("");
    const OnDevice loss(Doubles{1, 1});
    kernels().cross_entropy(OnDevice(logits), Ids({5}), 1, loss.row());
    EXPECT_TRUE(std::isnan(loss.read()(0, 0))) << column;
  }
}

TEST_P(Kernel, DropoutMasksAreIndependentAndAtTheirRate) {
  const Index n = 500;
  const OnDevice x(Doubles{n, n, std::vector<double>(n * n, 1)});
  kernels().dropout(dropout, x, x);
  const Doubles factors = x.read();
  EXPECT_EQ(factors.values, tabulate(n, n, [&](Index r, Index c) { return dropout.factor(r, c); }).values);
  // The factors have mean 1 and variance 1/3, so these means have a deviation of about 0.001.
  EXPECT_NEAR(std::accumulate(factors.values.begin(), factors.values.end(), 0.0) / (n * n), 1, 0.005);
  for (const Index apart : {Index{1}, Index{2}, Index{16}, n, n + 1}) {
    double covariance = 0;
    for (Index i = apart; i < n * n; ++i)
      covariance += (factors.values[i] - 1) * (factors.values[i - apart] - 1);
    EXPECT_NEAR(covariance / (n * n), 0, 0.003) << apart;
  }
}

TEST_P(Kernel, OrderedSumAddsFromLeftToRight) {
  const Index n = 5 * ops::kBlock + 77;
  const Doubles terms = random(5, n), start = random(1, n);
  const OnDevice device_terms(terms);
  const ConstTensor rows = device_terms;
  for (const Index count : {1, 2, 5}) {
    for (const bool accumulate : {false, true}) {
      const OnDevice sum(start), squares(1, 6);
      const Index own = count / 2;
      kernels().ordered_sum(
          {{rows.slice_rows({0, own}), rows.slice_rows({own, own + 1}), rows.slice_rows({own + 1, count})},
           accumulate,
           sum.row(),
           squares.row()});
      Doubles expected{1, n}, expected_squares{1, 6};
      for (Index i = 0; i < n; ++i) {
        float total = accumulate ? start(0, i) : 0;
        for (Index k = 0; k < count; ++k) total += static_cast<float>(terms(k, i));
        expected(0, i) = total;
        expected_squares(0, i / ops::kBlock) += double{total} * total;
      }
      EXPECT_EQ(relative_error(sum, expected), 0);
      EXPECT_LT(relative_error(squares, expected_squares), kRounding);
    }
  }
}

TEST_P(Kernel, AdamWHasTheBitsOfItsScalarDefinition) {
  const Index n = 20'003;
  const ops::AdamW rule{0.5, 1e-2, 0.9, 0.1, 3.69, 0.99, 0.01, 33.7, 1e-8, 0.1};
  const Doubles gradient = random(1, n);
  Doubles weights = random(1, n), first = random(1, n), second = random(1, n);
  for (double& value : second.values) value = std::abs(value);
  const OnDevice device_weights(weights), device_first(first), device_second(second);
  kernels().adamw(rule, OnDevice(gradient).row(), device_weights.row(), device_first.row(),
                  device_second.row(), {});
  for (Index i = 0; i < n; ++i) {
    float w = weights(0, i), m = first(0, i), v = second(0, i);
    rule.apply(gradient(0, i), w, m, v);
    weights(0, i) = w;
    first(0, i) = m;
    second(0, i) = v;
  }
  EXPECT_EQ(relative_error(device_weights, weights), 0);
  EXPECT_EQ(relative_error(device_first, first), 0);
  EXPECT_EQ(relative_error(device_second, second), 0);
}

TEST_P(Kernel, NormalDrawsDependOnlyOnTheirNumber) {
  const Index n = 100'000;
  const OnDevice whole(1, n), part(1, 10);
  kernels().fill_normal(RandomKey(9), 0, 1, 2, whole.row());
  kernels().fill_normal(RandomKey(9), 333, 1, 2, part.row());
  const std::vector<double> values = whole.read().values;
  EXPECT_EQ(part.read().values, std::vector<double>(values.begin() + 333, values.begin() + 343));
  std::array<double, 5> moments{};
  for (const double value : values) {
    for (const int power : {1, 2, 4}) moments[power] += std::pow((value - 1) / 2, power) / n;
  }
  EXPECT_NEAR(moments[1], 0, 0.015);
  EXPECT_NEAR(moments[2], 1, 0.02);
  EXPECT_NEAR(moments[4], 3, 0.15);
}

}  // namespace
}  // namespace lockstep::testing
