#pragma once

#include "kernel_fixture.hpp"

// What the tests of the ops share. Each judges an op by its plain definition in double precision.
namespace lockstep::testing {

constexpr double kRounding = 4e-6;

class Kernel : public EachBackEnd {
 protected:
  Doubles random(Index rows, Index cols, float deviation = 1) {
    return random_matrix(generator, rows, cols, deviation);
  }

  std::mt19937 generator{12};
  const ops::Dropout dropout{.rate = 0.25, .key = RandomKey(3), .first_row = Index{5} << 32};
};

inline Doubles transpose(const Doubles& matrix) {
  Doubles result{matrix.cols, matrix.rows};
  for (Index r = 0; r < matrix.rows; ++r) {
    for (Index c = 0; c < matrix.cols; ++c) result(c, r) = matrix(r, c);
  }
  return result;
}

inline Doubles multiply(const Doubles& a, const Doubles& b) {
  Doubles product{a.rows, b.cols};
  for (Index i = 0; i < a.rows; ++i) {
    for (Index k = 0; k < a.cols; ++k) {
      const double factor = a(i, k);
      const double* from = &b.values[k * b.cols];
      double* to = &product(i, 0);
      for (Index j = 0; j < b.cols; ++j) to[j] += factor * from[j];
    }
  }
  return product;
}

template <class Function>
Doubles tabulate(Index rows, Index cols, const Function& function) {
  Doubles matrix{rows, cols};
  for (Index i = 0; i < rows * cols; ++i) matrix.values[i] = function(i / cols, i % cols);
  return matrix;
}

class Ids {
 public:
  explicit Ids(const std::vector<std::int32_t>& ids) : allocation_("test", std::ssize(ids) * 4) {
    ops::copy_to_device(ids.data(), vector_of<std::int32_t>(allocation_.memory()));
  }
  operator ops::TokenIds() const { return vector_of<std::int32_t>(allocation_.memory()); }

 private:
  ops::Allocation allocation_;
};

}  // namespace lockstep::testing
