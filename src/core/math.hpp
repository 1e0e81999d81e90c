#pragma once

#include <cmath>
#include <cstdint>

#include "core/index.hpp"
#include "core/precision.hpp"

// Elementary functions of floats and doubles, for all that enters a run's result. A C library's differ
// between its versions and between processors. These use only + - * / on doubles, and miss by a few of a
// double's last bits, or one of a float's. A GPU keeps its bits only among its kind, and so has its
// library's.
namespace lockstep::math {

#ifdef __CUDA_ARCH__

using std::exp;
using std::exp2;
using std::log;
using std::log1p;
using std::log2;
using std::pow;
LOCKSTEP_KERNEL_FUNCTION float cos_pi(float x) { return cospif(x); }
LOCKSTEP_KERNEL_FUNCTION float sin_pi(float x) { return sinpif(x); }

#else

namespace detail {

constexpr double kLn2 = 0.6931471805599453;
constexpr double kLog2E = 1.4426950408889634;
constexpr double kPi = 3.141592653589793;

// Of a series: a float needs fewer.
template <class Real>
constexpr int terms(int of_float, int of_double) {
  return sizeof(Real) == sizeof(float) ? of_float : of_double;
}

// 1 + x / K * (1 + x / (K + 1) * (...))
template <int K, int Last>
double exponential_series(double x) {
  if constexpr (K <= Last) return 1 + x * (1.0 / K) * exponential_series<K + 1, Last>(x);
  return 1;
}

// From K = 1 the cosine's, and from 2 the sine's without its factor x.
template <int K, int Last>
double circular_series(double square) {
  if constexpr (K <= Last) return 1 - square * (1.0 / (K * (K + 1))) * circular_series<K + 2, Last>(square);
  return 1;
}

// atanh(s) / s
template <int K, int Last>
double area_series(double square) {
  if constexpr (K < Last) return 1.0 / K + square * area_series<K + 2, Last>(square);
  return 1.0 / K;
}

// To the nearest, below 2^51.
inline double rounded(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

template <class Real>
double exp2(double x) {
  if (!(x > -1022 && x < 1023)) return x < 0 ? 0 : x * HUGE_VAL;
  const double whole = rounded(x);
  const auto exponent = static_cast<std::uint64_t>(static_cast<std::int64_t>(whole) + 1023);
  return exponential_series<1, terms<Real>(8, 13)>((x - whole) * kLn2) *
         reinterpret_bits<double>(exponent << 52);
}

// x = 2^exponent * e^rest
struct Logarithm {
  double exponent, rest;
};

template <class Real>
Logarithm logarithm(double x) {
  if (!(x >= 0x1p-1022 && x < HUGE_VAL)) return {0, x > 1 ? x : x >= 0 ? -HUGE_VAL : NAN};
  constexpr std::uint64_t kRootHalf = 0x3fe6a09e667f3bcd;
  const auto bits = reinterpret_bits<std::uint64_t>(x);
  const std::int64_t exponent = static_cast<std::int64_t>(bits - kRootHalf) >> 52;
  const auto near_one = reinterpret_bits<double>(bits - (static_cast<std::uint64_t>(exponent) << 52));
  const double s = (near_one - 1) / (near_one + 1);
  return {static_cast<double>(exponent), 2 * s * area_series<1, terms<Real>(9, 21)>(s * s)};
}

// cos(pi x + quarters * pi / 2)
template <class Real>
Real turned(double x, std::int64_t quarters) {
  const double halves = rounded(2 * x);
  const double angle = (x - halves / 2) * kPi;
  quarters += static_cast<std::int64_t>(halves);
  constexpr int kLast = terms<Real>(9, 17);
  const double value = (quarters & 1) == 0 ? circular_series<1, kLast>(angle * angle)
                                           : -angle * circular_series<2, kLast>(angle * angle);
  return static_cast<Real>((quarters & 2) == 0 ? value : -value);
}

}  // namespace detail

template <class Real>
Real exp2(Real x) {
  return static_cast<Real>(detail::exp2<Real>(x));
}

template <class Real>
Real exp(Real x) {
  return static_cast<Real>(detail::exp2<Real>(x * detail::kLog2E));
}

template <class Real>
Real log2(Real x) {
  const detail::Logarithm parts = detail::logarithm<Real>(x);
  return static_cast<Real>(parts.exponent + parts.rest * detail::kLog2E);
}

template <class Real>
Real log(Real x) {
  const detail::Logarithm parts = detail::logarithm<Real>(x);
  return static_cast<Real>(parts.exponent * detail::kLn2 + parts.rest);
}

// The quotient undoes the rounding of the sum.
inline float log1p(float x) {
  const double sum = 1.0 + x;
  return sum == 1 ? x : static_cast<float>(log(sum) * x / (sum - 1));
}

// x is not negative. The error grows with the result's exponent.
template <class Real>
Real pow(Real x, Real y) {
  return y == 0 ? 1 : static_cast<Real>(detail::exp2<Real>(y * log2<double>(x)));
}

// Of pi x, for a finite x.
template <class Real>
Real cos_pi(Real x) {
  return detail::turned<Real>(x, 0);
}

template <class Real>
Real sin_pi(Real x) {
  return detail::turned<Real>(x, 3);
}

#endif

}  // namespace lockstep::math
