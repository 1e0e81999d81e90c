#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "ops/kernels.hpp"
#include "support/matrices.hpp"
#include "zero/extent.hpp"

namespace lockstep::testing {

// Runs a test with each back end's kernels, or skips it where the processor cannot.
class EachBackEnd : public ::testing::TestWithParam<ops::InstructionSet> {
 protected:
  void SetUp() override {
    if (GetParam() > ops::widest_instruction_set()) GTEST_SKIP() << "no " << ops::name_of(GetParam());
    kernels_ = ops::make_kernels(GetParam());
  }
  const ops::Kernels& kernels() const { return *kernels_; }

 private:
  std::unique_ptr<ops::Kernels> kernels_;
};

#define LOCKSTEP_FOR_EACH_BACK_END(suite)                                                              \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                    \
                           ::testing::Values(ops::InstructionSet::portable, ops::InstructionSet::avx2, \
                                             ops::InstructionSet::avx512),                             \
                           [](const auto& test) { return std::string(ops::name_of(test.param)); })

inline std::vector<float> on_host(const zero::Stored& values) {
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
