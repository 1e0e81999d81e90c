#include <gtest/gtest.h>

#include "core/index.hpp"
#include "core/quantity.hpp"

namespace lockstep {
namespace {

TEST(Quantity, HasThreeDigitsAndAUnit) {
  EXPECT_EQ(format_bytes(512), "512 B");
  EXPECT_EQ(format_bytes(Index{3} << 29), "1.50 GiB");
  EXPECT_EQ(format_count(124475904), "124 M");
  EXPECT_EQ(format_count(999999), "1.00 M");
  EXPECT_EQ(format_duration(200), "3 min 20 s");
  EXPECT_EQ(format_duration(42900), "11 h 55 min");
}

TEST(ShareOf, PartsCoverTheWholeOnTheGrain) {
  for (const Index parts : {1, 2, 3, 7, 40}) {
    Index covered = 0;
    for (Index part = 0; part < parts; ++part) {
      const Range share = share_of(100, parts, part, 6);
      EXPECT_EQ(share.begin, covered);
      EXPECT_TRUE(share.empty() || share.begin % 6 == 0);
      covered = share.end;
    }
    EXPECT_EQ(covered, 100);
  }
}

}  // namespace
}  // namespace lockstep
