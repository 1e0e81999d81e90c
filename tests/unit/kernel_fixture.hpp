#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "ops/device.hpp"
#include "ops/kernels.hpp"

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

// A matrix of doubles, for the plain definitions that the kernels are judged by.
struct Doubles {
  Index rows;
  Index cols;
  std::vector<double> values = std::vector<double>(rows * cols);

  double& operator()(Index r, Index c) { return values[r * cols + c]; }
  double operator()(Index r, Index c) const { return values[r * cols + c]; }
};

// The kernels' copy of a matrix. It is not aligned, and NaNs lie between its rows: a kernel that reads them
// spoils its result, and one that overwrites them is caught.
class OnDevice {
 public:
  explicit OnDevice(const Doubles& values, Index gap = 3)
      : rows_(values.rows),
        cols_(values.cols),
        stride_(cols_ + gap),
        allocation_("test", (1 + rows_ * stride_) * 4) {
    std::vector<float> host(1 + rows_ * stride_, std::numeric_limits<float>::quiet_NaN());
    for (Index i = 0; i < rows_ * cols_; ++i) host[1 + i / cols_ * stride_ + i % cols_] = values.values[i];
    ops::copy_to_device(host.data(), vector_of<float>(allocation_.memory()));
  }
  // For a result: all NaN.
  OnDevice(Index rows, Index cols) : OnDevice({rows, cols, std::vector<double>(rows * cols, std::nan(""))}) {}

  operator Tensor() const { return {allocation_.memory().data + 4, Precision::fp32, rows_, cols_, stride_}; }
  operator ConstTensor() const { return static_cast<Tensor>(*this); }
  Vector<float> row() const { return vector_of<float>(allocation_.memory()).slice({1, 1 + cols_}); }

  Doubles read() const {
    std::vector<float> host(1 + rows_ * stride_);
    ops::copy_to_host(vector_of<float>(allocation_.memory()), host.data());
    Doubles values{rows_, cols_};
    for (Index i = 0; i < rows_ * stride_; ++i) {
      if (i % stride_ < cols_) {
        values(i / stride_, i % stride_) = host[1 + i];
      } else if (!std::isnan(host[1 + i])) {
        ADD_FAILURE() << "written beyond row " << i / stride_;
      }
    }
    return values;
  }

 private:
  Index rows_;
  Index cols_;
  Index stride_;
  ops::Allocation allocation_;
};

inline std::vector<float> on_host(Vector<float> values) {
  std::vector<float> host(values.size);
  ops::copy_to_host(values, host.data());
  return host;
}

// Normal, and exact in fp32.
inline Doubles random_matrix(std::mt19937& random, Index rows, Index cols, float deviation = 1) {
  Doubles matrix{rows, cols};
  std::normal_distribution<float> normal(0, deviation);
  for (double& value : matrix.values) value = normal(random);
  return matrix;
}

// The largest error, relative to the largest expected value.
template <class Actual, class Expected>
double relative_error(const std::vector<Actual>& actual, const std::vector<Expected>& expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  double error = 0;
  double scale = 1e-30;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(actual[i])) return std::numeric_limits<double>::infinity();
    error = std::max<double>(error, std::abs(actual[i] - expected[i]));
    scale = std::max<double>(scale, std::abs(expected[i]));
  }
  return error / scale;
}

inline double relative_error(const OnDevice& actual, const Doubles& expected) {
  return relative_error(actual.read().values, expected.values);
}

}  // namespace lockstep::testing
