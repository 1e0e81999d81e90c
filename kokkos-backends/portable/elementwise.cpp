#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

template <class Real>
void drop(ops::Dropout dropout, Matrix<const Real> x, Matrix<Real> y) {
  Kokkos::parallel_for(
      "ops::dropout", teams(x.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        team_for(team, x.cols, [&](Index h) { y(t, h) = Real(x(t, h) * dropout.factor(t, h)); });
      });
}

template <class Real>
void add_in_order(const ops::OrderedSum& operands) {
  const Kokkos::Array<Matrix<const Real>, 3> terms{
      {operands.terms[0].as<Real>(), operands.terms[1].as<Real>(), operands.terms[2].as<Real>()}};
  const bool accumulate = operands.accumulate;
  const Vector<float> sum = operands.sum;
  const Vector<float> block_squares = operands.block_squares;
  Kokkos::parallel_for(
      "ops::ordered_sum", teams(ceil_div(sum.size, ops::kBlock)), KOKKOS_LAMBDA(const Team& team) {
        const Range block = piece_of(sum.size, ops::kBlock, team.league_rank());
        const float squares = team_sum(team, block.size(), [&](Index offset) {
          const Index i = block.begin + offset;
          float total = accumulate ? sum[i] : -0.0F;  // -0 + x is x for every x, both zeros included
          for (int part = 0; part < 3; ++part) {
            for (Index row = 0; row < terms[part].rows; ++row) total += terms[part](row, i);
          }
          sum[i] = total;
          return total * total;
        });
        if (!block_squares.empty()) team_once(team, [&] { block_squares[team.league_rank()] = squares; });
      });
}

template <class From, class To>
void copy_rounding(Matrix<const From> from, Matrix<To> to) {
  constexpr Index kPiece = 4096;
  const Index pieces = ceil_div(from.cols, kPiece);
  Kokkos::parallel_for(
      "ops::convert", teams(from.rows * pieces), KOKKOS_LAMBDA(const Team& team) {
        const Index row = team.league_rank() / pieces;
        const Range cols = piece_of(from.cols, kPiece, team.league_rank() % pieces);
        team_for(team, cols.size(),
                 [&](Index i) { to(row, cols.begin + i) = To(float(from(row, cols.begin + i))); });
      });
}

template <class Real>
void update(ops::AdamW rule, Vector<const float> gradient_sum, Vector<float> weights,
            Vector<float> first_moment, Vector<float> second_moment, Matrix<Real> rounded) {
  Kokkos::parallel_for(
      "ops::adamw", each(weights.size), KOKKOS_LAMBDA(Index i) {
        rule.apply(gradient_sum[i], weights[i], first_moment[i], second_moment[i]);
        if (!rounded.empty()) rounded(0, i) = Real(weights[i]);
      });
}

}  // namespace

void Kernels::dropout(const ops::Dropout& dropout, ConstTensor x, Tensor y) const {
  with_storage_type(x.precision, [&](auto real) {
    using Real = decltype(real);
    drop<Real>(dropout, x.as<Real>(), y.as<Real>());
  });
}

void Kernels::ordered_sum(const ops::OrderedSum& sum) const {
  with_storage_type(sum.terms[0].precision, [&](auto real) { add_in_order<decltype(real)>(sum); });
}

void Kernels::convert(ConstTensor from, Tensor to) const {
  with_storage_type(from.precision, [&](auto source) {
    with_storage_type(to.precision, [&](auto target) {
      copy_rounding(from.as<decltype(source)>(), to.as<decltype(target)>());
    });
  });
}

void Kernels::adamw(const ops::AdamW& rule, Vector<const float> gradient_sum, Vector<float> weights,
                    Vector<float> first_moment, Vector<float> second_moment, Tensor rounded) const {
  with_storage_type(rounded.precision, [&](auto real) {
    update(rule, gradient_sum, weights, first_moment, second_moment, rounded.as<decltype(real)>());
  });
}

// Box and Muller's transform turns one draw into elements 2p and 2p + 1.
void Kernels::fill_normal(RandomKey key, Index first, float mean, float deviation,
                          Vector<float> values) const {
  const Index first_pair = first / 2;
  const Index pairs = ceil_div(first + values.size, 2) - first_pair;
  Kokkos::parallel_for(
      "ops::fill_normal", each(pairs), KOKKOS_LAMBDA(Index offset) {
        const std::uint64_t bits = key.at(first_pair + offset).bits();
        const float uniform = (static_cast<float>(static_cast<std::uint32_t>(bits >> 32)) + 0.5F) * 0x1p-32F;
        const float angle = static_cast<float>(static_cast<std::int32_t>(bits)) * (0x1p-31F * 3.14159265F);
        const float radius = deviation * std::sqrt(-2 * std::log(uniform));
        const float even = mean + radius * std::cos(angle);
        const float odd = mean + radius * std::sin(angle);
        const Index i = 2 * (first_pair + offset) - first;
        if (i >= 0) values[i] = even;
        if (i + 1 < values.size) values[i + 1] = odd;
      });
}

}  // namespace lockstep::portable
