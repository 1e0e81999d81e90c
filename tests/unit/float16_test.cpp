#include "core/precision.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace lockstep::testing {
namespace {

// Every finite value comes back, and the floats around the midpoint to the next go to the nearer or even one.
template <class Real>
void expect_nearest_even(std::uint16_t first, std::uint16_t infinity) {
  const auto value_of = [](int bits) {
    return float(reinterpret_bits<Real>(static_cast<std::uint16_t>(bits)));
  };
  for (int bits = first; bits + 1 < infinity; ++bits) {
    const float middle = value_of(bits) / 2 + value_of(bits + 1) / 2;
    ASSERT_LT(value_of(bits), middle);
    ASSERT_EQ(Real(-value_of(bits)).bits, bits | 0x8000);
    ASSERT_EQ(Real(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Real(middle).bits, bits + bits % 2);
    ASSERT_EQ(Real(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(Real(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_EQ(float(Real(-INFINITY)), -INFINITY);
  for (const std::uint32_t nan : {0x7f800001U, 0xffffffffU})
    EXPECT_TRUE(std::isnan(float(Real(reinterpret_bits<float>(nan)))));
}

TEST(Float16, RoundsToNearestEven) {
  expect_nearest_even<Float16>(0, 0x7c00);
  EXPECT_EQ(Float16(1).bits, 0x3c00);
  EXPECT_EQ(Float16(0x1p-24F).bits, 1);
  EXPECT_EQ(float(Float16(65519)), 65504);
  EXPECT_EQ(float(Float16(65520)), INFINITY);
}

TEST(Bfloat16, RoundsToNearestEven) {
  expect_nearest_even<Bfloat16>(/*above the floats that are flushed*/ 0x100, 0x7f80);
  EXPECT_EQ(Bfloat16(1).bits, 0x3f80);
}

}  // namespace
}  // namespace lockstep::testing
