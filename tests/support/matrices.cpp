#include "support/matrices.hpp"

#include <gtest/gtest.h>

namespace lockstep::testing {

double rounded(double value, Precision precision) {
  return with_storage_type(precision, [&]<class Real>(Real /*zero*/) -> double { return Real(value); });
}

double unit_roundoff(Precision precision) {
  if (precision == Precision::fp32) return 0x1p-24;
  return precision == Precision::bf16 ? 0x1p-8 : 0x1p-11;
}

Doubles random_matrix(std::mt19937& random, Index rows, Index cols, float deviation, Precision precision) {
  Doubles matrix{rows, cols};
  std::normal_distribution<float> normal(0, deviation);
  for (double& value : matrix.values) value = rounded(normal(random), precision);
  return matrix;
}

Doubles transpose(const Doubles& matrix) {
  Doubles result{matrix.cols, matrix.rows};
  for (Index r = 0; r < matrix.rows; ++r) {
    for (Index c = 0; c < matrix.cols; ++c) result(c, r) = matrix(r, c);
  }
  return result;
}

Doubles multiply(const Doubles& a, const Doubles& b) {
  Doubles product{a.rows, b.cols};
  for (Index i = 0; i < a.rows; ++i) {
    for (Index k = 0; k < a.cols; ++k) {
      for (Index j = 0; j < b.cols; ++j) product(i, j) += a(i, k) * b(k, j);
    }
  }
  return product;
}

OnDevice::OnDevice(const Doubles& values, Precision precision, Index gap)
    : allocation_("test", (gap + values.rows * (values.cols + gap)) * bytes_per_element(precision)),
      tensor_{allocation_.memory().data + gap * bytes_per_element(precision), precision, values.rows,
              values.cols, values.cols + gap} {
  with_storage_type(precision, [&]<class Real>(Real /*zero*/) {
    const Vector<Real> memory = vector_of<Real>(allocation_.memory());
    std::vector<Real> host(memory.size, Real(std::numeric_limits<float>::quiet_NaN()));
    for (Index r = 0; r < values.rows; ++r) {
      for (Index c = 0; c < values.cols; ++c) host[gap + r * tensor_.stride + c] = Real(values(r, c));
    }
    ops::copy_to_device(host.data(), memory);
  });
}

OnDevice::OnDevice(Index rows, Index cols, Precision precision)
    : OnDevice({rows, cols, std::vector<double>(rows * cols, std::nan(""))}, precision) {}

Doubles OnDevice::read() const {
  Doubles values{tensor_.rows, tensor_.cols};
  with_storage_type(precision(), [&]<class Real>(Real /*zero*/) {
    const Vector<Real> memory = vector_of<Real>(allocation_.memory());
    std::vector<Real> host(memory.size);
    ops::copy_to_host(memory, host.data());
    const Index stride = tensor_.stride;
    for (Index i = 0; i < values.rows * stride; ++i) {
      const float value = host[stride - values.cols + i];
      if (i % stride < values.cols) {
        values(i / stride, i % stride) = value;
      } else if (!std::isnan(value)) {
        ADD_FAILURE() << "written beyond row " << i / stride;
      }
    }
  });
  return values;
}

double relative_error(const OnDevice& actual, const Doubles& expected) {
  std::vector<double> values = actual.read().values;
  if (actual.precision() != Precision::fp32 && values.size() == expected.values.size()) {
    constexpr double kHalfADenormal = 0x1p-25;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double exact = expected.values[i];
      const double half_step = std::max(std::ldexp(unit_roundoff(actual.precision()), std::ilogb(exact)),
                                        actual.precision() == Precision::fp16 ? kHalfADenormal : 0);
      values[i] -= std::clamp(values[i] - exact, -half_step, half_step);
    }
  }
  return relative_error(values, expected.values);
}

}  // namespace lockstep::testing
