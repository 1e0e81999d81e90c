// The short convolution, the delta rule and the gates, against their definitions token by token.
#include <fmt/core.h>

#include <functional>
#include <numeric>

#include "kernel_suite.hpp"
#include "ops/recurrence.hpp"

namespace lockstep::testing {
namespace {

using Inputs = std::vector<Doubles>;
using Definition = std::function<Doubles(const Inputs&)>;

double plain_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Samples of documents with `document` tokens on average, or 0 for one. With `branches` they are trees.
class Forest {
 public:
  Forest(std::mt19937& generator, Index samples, Index sequence, Index document, bool branches = false)
      : parents(samples * sequence), sequence_(sequence), has_documents_(document > 0), branches_(branches) {
    std::vector<std::int32_t> first(parents.size()), until(parents.size());
    for (Index t = 0; t < std::ssize(parents); ++t) {
      const bool begins = t % sequence == 0 || (document > 0 && generator() % document == 0);
      parents[t] = begins ? -1 : t - 1;
      for (Index up = branches && generator() % 9 == 0 ? generator() % 12 : 0;
           up > 0 && !begins && parents[parents[t]] >= 0; --up)
        parents[t] = parents[parents[t]];
      first[t] = begins ? t % sequence : first[t - 1];
      for (Index ancestor = t; ancestor >= 0; ancestor = parents[ancestor])
        until[ancestor] = t % sequence + 1;
    }
    first_.emplace(first);
    until_.emplace(until);
  }

  ops::Lineage lineage() const {
    return {sequence_, has_documents_ ? *first_ : ops::TokenIds{}, branches_ ? *until_ : ops::TokenIds{}};
  }

  std::vector<Index> parents;

 private:
  Index sequence_;
  bool has_documents_, branches_;
  std::optional<Ids> first_, until_;
};

// in: x, weights
Doubles plain_convolution(const Forest& forest, const Inputs& in) {
  return tabulate(in[0].rows, in[0].cols, [&](Index t, Index c) {
    double sum = 0;
    for (Index tap = in[1].cols - 1; tap >= 0 && t >= 0; --tap, t = forest.parents[t])
      sum += in[1](c, tap) * in[0](t, c);
    return sum * plain_sigmoid(sum);
  });
}

// in: as ops::DeltaInputs
Doubles plain_delta_rule(const ops::DeltaShape& shape, const Forest& forest, const Inputs& in) {
  const Index size = shape.key_size;
  Doubles out{in[0].rows, shape.value_width()};
  for (Index head = 0; head < shape.value_heads; ++head) {
    std::vector<Doubles> states;  // transposed, after each token
    for (Index t = 0; t < out.rows; ++t) {
      const double* const q = &in[0].values[t * in[0].cols + head / shape.group() * size];
      const double* const k = q + shape.key_width();
      const double q_scale = 1 / std::sqrt(size * std::inner_product(q, q + size, q, 1e-6));
      const double k_scale = 1 / std::sqrt(std::inner_product(k, k + size, k, 1e-6));
      const double decay = std::pow(1 + std::exp(in[2](t, head) + in[4](0, head)), -std::exp(in[3](0, head)));
      states.push_back(forest.parents[t] < 0 ? Doubles{shape.value_size, size} : states[forest.parents[t]]);
      for (Index j = 0; j < shape.value_size; ++j) {
        double* const column = &states.back()(j, 0);
        const Index col = head * shape.value_size + j;
        const double recalled = decay * k_scale * std::inner_product(k, k + size, column, 0.0);
        const double written =
            plain_sigmoid(in[1](t, head)) * (in[0](t, 2 * shape.key_width() + col) - recalled);
        for (Index i = 0; i < size; ++i) column[i] = decay * column[i] + k_scale * k[i] * written;
        out(t, col) = q_scale * std::inner_product(q, q + size, column, 0.0);
      }
    }
  }
  return out;
}

// Of the derivative along a random direction of one input, relative to the gradient's length.
double gradient_error(const Definition& define, Inputs in, Index input, const Doubles& d_out,
                      const Doubles& gradient) {
  constexpr double kStep = 1e-6;
  const auto dot = [](const Doubles& a, const Doubles& b) {
    return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
  };
  std::mt19937 generator(input);
  const Doubles direction = random_matrix(generator, gradient.rows, gradient.cols);
  const auto loss_after = [&](double step) {
    for (std::size_t i = 0; i < direction.values.size(); ++i)
      in[input].values[i] += step * direction.values[i];
    return dot(define(in), d_out);
  };
  const double ahead = loss_after(kStep);
  const double slope = (ahead - loss_after(-2 * kStep)) / (2 * kStep);
  return std::abs(dot(gradient, direction) - slope) / std::sqrt(dot(gradient, gradient));
}

double gradient_tolerance(Precision precision) { return 2e-5 + 4 * unit_roundoff(precision); }

// The tokens of two samples as two sequences, which take turns. Returns the results of passes of `length`.
template <class Run>
Doubles decode(Index tokens, Index state, Index length, const Run& run) {
  const OnDevice states(3, state);
  Doubles all{0, 0};
  for (Index first = 0; first < tokens; first += length) {
    std::vector<std::int32_t> slots, positions, rows;
    for (Index t = first; t < std::min(first + length, tokens); ++t) {
      slots.push_back(t % 2 * 2);
      positions.push_back(t / 2);
      rows.push_back(t % 2 * tokens / 2 + t / 2);
    }
    const auto rows_of = [&](const Doubles& whole) {
      return tabulate(std::ssize(rows), whole.cols, [&](Index t, Index c) { return whole(rows[t], c); });
    };
    const Doubles some =
        run(rows_of, ops::Continuation{Ids(slots), Ids(positions), Tensor(states).as<float>()});
    if (first == 0) all = {tokens, some.cols};
    for (Index i = 0; i < std::ssize(some.values); ++i)
      all(rows[i / some.cols], i % some.cols) = some.values[i];
  }
  return all;
}

TEST_P(Kernel, ShortConvolution) {
  for (const auto [sequence, channels, taps, document] :
       {std::array<Index, 4>{70, 19, 4, 5}, {3, 530, 5, 0}, {9, 3, 1, 0}}) {
    SCOPED_TRACE(channels);
    const Index tokens = 2 * sequence;
    const Inputs in{random(tokens, channels), random(channels, taps)};
    const Doubles d_out = random(tokens, channels);
    const OnDevice x(in[0], precision), weights(in[1], precision), y(tokens, channels, precision);
    const Forest trees(generator, 2, sequence, 4 * document, true);
    kernels().short_convolution_forward({x, weights, trees.lineage()}, y);
    EXPECT_LT(relative_error(y, plain_convolution(trees, in)), kRounding);

    const Forest forest(generator, 2, sequence, document);
    const OnDevice d_y(d_out, precision), d_weights(in[1], precision, /*gap=*/0),
        scratch(1, ops::ShortConvolution::backward_scratch(tokens, channels, taps));
    kernels().short_convolution_backward({x, weights, forest.lineage()}, d_y, x, d_weights, scratch.row());
    const Definition define = std::bind_front(plain_convolution, std::cref(forest));
    EXPECT_LT(gradient_error(define, in, 0, d_out, x.read()), gradient_tolerance(precision));
    EXPECT_LT(gradient_error(define, in, 1, d_out, d_weights.read()), gradient_tolerance(precision));

    const auto in_passes_of = [&](Index length) {
      return decode(
          tokens, weights.read().values.size(), length,
          [&](const auto& rows_of, const ops::Continuation& next) {
            const OnDevice out(next.slots.size, y.read().cols, precision);
            kernels().cached_short_convolution({OnDevice(rows_of(in[0]), precision), weights}, next, out);
            return out.read();
          });
    };
    const Doubles decoded = in_passes_of(tokens);
    EXPECT_LT(
        relative_error(OnDevice(decoded, precision), plain_convolution({generator, 2, sequence, 0}, in)),
        kRounding);
    EXPECT_EQ(in_passes_of(5).values, decoded.values);
  }
}

// The rule's operands on the device, for two samples.
struct DeltaOperands {
  DeltaOperands(const ops::DeltaShape& sizes, const Inputs& in, Precision precision)
      : shape(sizes),
        out(in[0].rows, shape.value_width(), precision),
        states(1, shape.states(2, ceil_div(in[0].rows, 2))),
        workspace(1, 2 * shape.team_workspace()) {
    for (const Doubles& each : in) inputs.emplace_back(each, precision);
  }

  ops::DeltaRule rule(const ops::Lineage& lineage) const {
    return {shape,        {inputs[0], inputs[1], inputs[2], inputs[3], inputs[4]},
            lineage,      out,
            states.row(), workspace.row()};
  }

  ops::DeltaShape shape;
  std::vector<OnDevice> inputs;
  OnDevice out, states, workspace;
};

struct DeltaCase {
  ops::DeltaShape shape;
  Index sequence, document;
  double dt_bias;  // the state lasts for about exp(-that) tokens
};

TEST_P(Kernel, DeltaRule) {
  for (const DeltaCase& each : {DeltaCase{{2, 4, 5, 3}, 135, 60, -4},
                                {{1, 1, 17, 35}, 67, 0, -3},
                                {{1, 2, 2, 2}, 65, 3, 4},
                                {{1, 1, 70, 1}, 2, 0, 0}}) {
    const ops::DeltaShape& shape = each.shape;
    SCOPED_TRACE(fmt::format("sequence {}", each.sequence));
    const Index tokens = 2 * each.sequence, heads = shape.value_heads;
    const Inputs in{random(tokens, shape.qkv_width()), random(tokens, heads, 2), random(tokens, heads),
                    random(1, heads, 0.5),
                    tabulate(1, heads, [&](Index, Index head) { return each.dt_bias - head; })};
    const DeltaOperands on(shape, in, precision);
    const Forest trees(generator, 2, each.sequence, 4 * each.document, true);
    kernels().delta_rule_forward(on.rule(trees.lineage()));
    EXPECT_LT(relative_error(on.out, plain_delta_rule(shape, trees, in)), kRounding);

    const Forest forest(generator, 2, each.sequence, each.document);
    const Definition define = std::bind_front(plain_delta_rule, shape, std::cref(forest));
    kernels().delta_rule_forward(on.rule(forest.lineage()));
    EXPECT_LT(relative_error(on.out, define(in)), kRounding);
    const Doubles d_out = random(tokens, shape.value_width());
    const OnDevice d_a_log(1, heads, precision), d_dt_bias(1, heads, precision),
        scratch(1, shape.backward_scratch(2, each.sequence));
    kernels().delta_rule_backward(on.rule(forest.lineage()), OnDevice(d_out, precision),
                                  {on.inputs[0], on.inputs[1], on.inputs[2], d_a_log, d_dt_bias},
                                  scratch.row());
    for (Index input = 0;
         const OnDevice* d : {&on.inputs[0], &on.inputs[1], &on.inputs[2], &d_a_log, &d_dt_bias}) {
      EXPECT_LT(gradient_error(define, in, input, d_out, d->read()), gradient_tolerance(precision)) << input;
      ++input;
    }

    const auto in_passes_of = [&](Index length) {
      return decode(tokens, shape.state(), length, [&](const auto& rows_of, const ops::Continuation& next) {
        const DeltaOperands some(shape, {rows_of(in[0]), rows_of(in[1]), rows_of(in[2]), in[3], in[4]},
                                 precision);
        kernels().cached_delta_rule(some.rule({}), next);
        return some.out.read();
      });
    };
    const Doubles decoded = in_passes_of(tokens);
    EXPECT_LT(relative_error(OnDevice(decoded, precision),
                             plain_delta_rule(shape, {generator, 2, each.sequence, 0}, in)),
              kRounding);
    EXPECT_EQ(in_passes_of(each.sequence + 2).values, decoded.values);
  }
}

TEST_P(Kernel, Gates) {
  for (const ops::Gating f : {ops::Gating::sigmoid, ops::Gating::silu}) {
    const Inputs in{random(11, 37, 4), random(11, 37)};
    const Definition define = [f](const Inputs& now) {
      return tabulate(11, 37, [&](Index t, Index c) {
        return (f == ops::Gating::silu ? now[0](t, c) : 1) * plain_sigmoid(now[0](t, c)) * now[1](t, c);
      });
    };
    const Doubles d_out = random(11, 37);
    const OnDevice gate(in[0], precision), x(in[1], precision), y(11, 37, precision), d(d_out, precision);
    kernels().gate_forward(f, gate, x, y);
    EXPECT_LT(relative_error(y, define(in)), kRounding);
    kernels().gate_backward(f, gate, x, d, gate);
    EXPECT_LT(gradient_error(define, in, 0, d_out, gate.read()), gradient_tolerance(precision));
    EXPECT_LT(gradient_error(define, in, 1, d_out, d.read()), gradient_tolerance(precision));
  }
}

}  // namespace
}  // namespace lockstep::testing
