#include <gtest/gtest.h>

#include <random>

#include "fuzz/target.hpp"

namespace lockstep::testing {
namespace {

// One edit of the kinds that disks, editors and interrupted copies make.
void mutate(std::string& bytes, std::mt19937& random) {
  if (bytes.empty()) return;
  const std::size_t at = random() % bytes.size();
  const std::size_t length = 1 + random() % 8;
  switch (random() % 7) {
    case 0: bytes[at] = static_cast<char>(random()); break;
    case 1: bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8)); break;
    case 2: bytes[at] = bytes[random() % bytes.size()]; break;
    case 3: bytes.replace(at, length, length, random() % 2 == 0 ? '\0' : '\xff'); break;
    case 4: bytes.erase(at, length); break;
    case 5: bytes.insert(at, bytes.substr(random() % bytes.size(), length)); break;
    default: bytes.resize(at);
  }
}

TEST(Fuzz, EveryReaderAcceptsItsSeedsAndReadsOrRefusesTheirMutants) {
  constexpr int kTrials = 400;
  ASSERT_FALSE(FuzzTarget::all().empty());
  for (const FuzzTarget* target : FuzzTarget::all()) {
    SCOPED_TRACE(target->name());
    const std::vector<std::string> seeds = target->seeds();
    for (const std::string& seed : seeds) EXPECT_TRUE(target->accepts(seed));

    std::mt19937 random(1);
    int refused = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      std::string mutant = seeds[random() % seeds.size()];
      for (int edit = 0; edit <= trial % 3; ++edit) mutate(mutant, random);
      ASSERT_NO_THROW(refused += target->accepts(mutant) ? 0 : 1) << ::testing::PrintToString(mutant);
    }
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace lockstep::testing
