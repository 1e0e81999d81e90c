#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "ops/kernels.hpp"
#include "support/matrices.hpp"

namespace lockstep::testing {

// The sets of this processor's family, whether it has them or not, up to `last`.
inline std::vector<ops::InstructionSet> instruction_sets(
    ops::InstructionSet last = ops::InstructionSet::amx) {
  const ops::InstructionSet widest = ops::widest_instruction_set();
  std::vector<ops::InstructionSet> sets;
  for (int number = 0; number <= static_cast<int>(last); ++number) {
    const auto set = static_cast<ops::InstructionSet>(number);
    const bool is_wider = widest != ops::InstructionSet::portable && ops::includes(set, widest);
    if (is_wider || ops::includes(widest, set)) sets.push_back(set);
  }
  return sets;
}

// Without those that add only products of bf16.
inline std::vector<ops::InstructionSet> fp32_instruction_sets() {
  std::vector<ops::InstructionSet> sets = instruction_sets();
  std::erase_if(sets, [](ops::InstructionSet set) { return ops::used_part(set, Precision::fp32) != set; });
  return sets;
}

// Runs a test with each back end's kernels, or skips it where the processor cannot.
class EachBackEnd : public ::testing::TestWithParam<ops::InstructionSet> {
 protected:
  void SetUp() override {
    if (!ops::includes(ops::widest_instruction_set(), GetParam()))
      GTEST_SKIP() << "no " << ops::name_of(GetParam());
    kernels_ = ops::make_kernels(GetParam());
  }
  const ops::Kernels& kernels() const { return *kernels_; }

 private:
  std::unique_ptr<ops::Kernels> kernels_;
};

#define LOCKSTEP_FOR_EACH_BACK_END(suite)                                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(::lockstep::testing::fp32_instruction_sets()), \
                           [](const auto& test) { return std::string(ops::name_of(test.param)); })

// Of a zero::Extent, whose header the kernels' tests do without.
std::vector<float> on_host(const auto& values) {
  std::vector<float> copy(values.size());
  values.read(0, copy);
  return copy;
}

inline std::vector<float> on_host(Vector<float> values) {
  std::vector<float> host(values.size);
  ops::copy_to_host(values, host.data());
  return host;
}

}  // namespace lockstep::testing
