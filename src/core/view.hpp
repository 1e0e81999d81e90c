#pragma once

#include <cstddef>
#include <type_traits>

#include "core/index.hpp"
#include "core/precision.hpp"

// Views of the memory in which kernels work; they own nothing. Host memory is a std::span instead.
namespace lockstep {

template <class T>
struct Vector {
  T* data = nullptr;
  Index size = 0;

  LOCKSTEP_KERNEL_FUNCTION bool empty() const { return size == 0; }
  LOCKSTEP_KERNEL_FUNCTION T& operator[](Index i) const { return data[i]; }
  Vector slice(Range range) const { return {data + range.begin, range.size()}; }
  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const T>>>
  operator Vector<Const>() const {
    return {data, size};
  }
};

using Memory = Vector<std::byte>;

// Row-major, with `stride` elements from one row to the next.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;

  LOCKSTEP_KERNEL_FUNCTION bool empty() const { return rows == 0; }
  LOCKSTEP_KERNEL_FUNCTION T* row(Index r) const { return data + r * stride; }
  LOCKSTEP_KERNEL_FUNCTION T& operator()(Index r, Index c) const { return data[r * stride + c]; }
  Matrix slice_rows(Range range) const { return {row(range.begin), range.size(), cols, stride}; }
  Matrix slice_cols(Range range) const { return {data + range.begin, rows, range.size(), stride}; }
  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const T>>>
  operator Matrix<Const>() const {
    return {data, rows, cols, stride};
  }
};

// A matrix in the run's precision. Only kernels look inside, so nothing above them is a template. A bias is
// one row, and an optional argument that is absent is empty.
template <class Byte>
struct BasicTensor {
  Byte* data = nullptr;
  Precision precision = Precision::fp32;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;
  Index first_row = 0;  // of a quantised one, whose rows have no address of their own

  bool empty() const { return rows == 0; }
  BasicTensor slice_rows(Range range) const {
    if (is_quantised(precision))
      return {data, precision, range.size(), cols, stride, first_row + range.begin};
    return {data + range.begin * stride * bytes_per_element(precision), precision, range.size(), cols,
            stride};
  }
  BasicTensor slice_cols(Range range) const {
    return {data + range.begin * bytes_per_element(precision), precision, rows, range.size(), stride};
  }
  template <class Real>
  auto as() const {
    using Element = std::conditional_t<std::is_const_v<Byte>, const Real, Real>;
    return Matrix<Element>{reinterpret_cast<Element*>(data), rows, cols, stride};
  }
  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const Byte>>>
  operator BasicTensor<Const>() const {
    return {data, precision, rows, cols, stride, first_row};
  }
};

using Tensor = BasicTensor<std::byte>;
using ConstTensor = BasicTensor<const std::byte>;

// Rows that follow each other without a gap.
inline Tensor dense_tensor(std::byte* data, Precision precision, Index rows, Index cols) {
  return {data, precision, rows, cols, cols};
}

inline Tensor row_of(Vector<float> values) {
  return dense_tensor(reinterpret_cast<std::byte*>(values.data), Precision::fp32, 1, values.size);
}

template <class T>
Vector<T> vector_of(Memory memory) {
  return {reinterpret_cast<T*>(memory.data), memory.size / Index{sizeof(T)}};
}

}  // namespace lockstep
