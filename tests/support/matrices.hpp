#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "ops/device.hpp"

// Matrices for the tests of kernels.
namespace lockstep::testing {

// For the plain definitions that the kernels are judged by.
struct Doubles {
  Index rows;
  Index cols;
  std::vector<double> values = std::vector<double>(rows * cols);

  double& operator()(Index r, Index c) { return values[r * cols + c]; }
  double operator()(Index r, Index c) const { return values[r * cols + c]; }
};

// The nearest number that this precision has.
double rounded(double value, Precision precision);

// Normal, and exact in this precision.
Doubles random_matrix(std::mt19937& random, Index rows, Index cols, float deviation = 1,
                      Precision precision = Precision::fp32);

Doubles transpose(const Doubles& matrix);
Doubles multiply(const Doubles& a, const Doubles& b);

// The kernels' copy of a matrix. It is not aligned, and NaNs lie between its rows: a kernel that reads them
// spoils its result, and one that overwrites them is caught.
class OnDevice {
 public:
  // The gap also comes before the first row.
  explicit OnDevice(const Doubles& values, Precision precision = Precision::fp32, Index gap = 3);
  // For a result: all NaN.
  OnDevice(Index rows, Index cols, Precision precision = Precision::fp32);

  operator Tensor() const { return tensor_; }
  operator ConstTensor() const { return tensor_; }
  Precision precision() const { return tensor_.precision; }
  Vector<float> row() const { return {tensor_.as<float>().data, tensor_.cols}; }

  Doubles read() const;

 private:
  ops::Allocation allocation_;
  Tensor tensor_;
};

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

// Of a 16-bit matrix, only the error beyond what one rounding of each element explains.
double relative_error(const OnDevice& actual, const Doubles& expected);

// The most by which rounding changes a number, relative to it.
double unit_roundoff(Precision precision);

}  // namespace lockstep::testing
