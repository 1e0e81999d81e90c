#include "core/math.hpp"

#include <gtest/gtest.h>

#include <cfloat>
#include <numbers>
#include <random>

namespace lockstep::testing {
namespace {

template <class Real>
void expect_the_c_librarys_values(long double tolerance) {
  std::mt19937 generator(5);
  for (int trial = 0; trial < 5000; ++trial) {
    const Real x = std::uniform_real_distribution<Real>(-80, 80)(generator);
    const Real positive = std::exp(x / (trial % 2 == 0 ? 1 : 200));
    const long double wide = x;
    const auto expect_near = [&](long double actual, long double expected, long double size) {
      ASSERT_LE(std::abs(actual - expected), tolerance * std::abs(size)) << x;
    };
    expect_near(math::exp2(x), std::exp2(wide), std::exp2(wide));
    expect_near(math::exp(x / 80), std::exp(static_cast<long double>(x / 80)), std::exp(wide / 80));
    expect_near(math::log(positive), std::log(static_cast<long double>(positive)), std::log(positive));
    expect_near(math::log2(positive), std::log2(static_cast<long double>(positive)), std::log2(positive));
    const long double angle = std::fmod(wide, 2) * std::numbers::pi_v<long double>;
    expect_near(math::cos_pi(x), std::cos(angle), 1);
    expect_near(math::sin_pi(x), std::sin(angle), 1);
  }
}

TEST(Math, HasTheCLibrarysValues) {
  expect_the_c_librarys_values<float>(FLT_EPSILON);
  expect_the_c_librarys_values<double>(3 * DBL_EPSILON);
  for (const float x : {1e-30F, 3e-9F, 0.3F, 1.0F}) EXPECT_FLOAT_EQ(math::log1p(x), std::log1p(x));
  EXPECT_NEAR(math::pow(0.999, 1000.0), std::pow(0.999, 1000.0), 1e-15);
}

TEST(Math, IsExactWhereCallersRelyOnIt) {
  EXPECT_EQ(math::exp(0.0F), 1);
  EXPECT_EQ(math::exp2(-20.0F), 0x1p-20F);
  EXPECT_EQ(math::log(1.0), 0);
  EXPECT_EQ(math::cos_pi(1.0), -1);
  EXPECT_EQ(math::pow(0.0, 3.0), 0);
  EXPECT_EQ(math::pow(0.0, 0.0), 1);
  EXPECT_EQ(math::exp(-INFINITY), 0);
  EXPECT_EQ(math::exp(100.0F), INFINITY);
  EXPECT_EQ(math::log(0.0F), -INFINITY);
  EXPECT_EQ(math::log(INFINITY), INFINITY);
  for (const float result : {math::exp(NAN), math::log(NAN), math::log(-1.0F)})
    EXPECT_TRUE(std::isnan(result));
}

}  // namespace
}  // namespace lockstep::testing
