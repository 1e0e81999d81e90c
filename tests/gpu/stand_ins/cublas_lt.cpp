// cuBLASLt as its manual defines it: D = alpha op(A) op(B) + beta C + bias, with all matrices by columns.
#include <cublasLt.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "device.hpp"

using namespace lockstep;
using namespace lockstep::stand_in;

namespace {

// What any of the three kinds of descriptor has been told.
struct Descriptor {
  std::map<int, std::int64_t> attributes;
  Precision precision = Precision::fp32;
  Index rows = 0, cols = 0, leading = 0;

  Index get(int attribute, Index otherwise = 0) const {
    return attributes.contains(attribute) ? attributes.at(attribute) : otherwise;
  }
  Index batch() const { return get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1); }
  Index step() const { return get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET); }
  bool operator==(const Descriptor&) const = default;
};

Descriptor& of(void* handle) { return *static_cast<Descriptor*>(handle); }

template <class Handle>
cublasStatus_t create(Handle* handle, const Descriptor& descriptor = {}) {
  *handle = reinterpret_cast<Handle>(new Descriptor(descriptor));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) { return delete &of(handle), CUBLAS_STATUS_SUCCESS; }

cublasStatus_t set(void* handle, int attribute, const void* value, std::size_t size, bool is_wide) {
  require(size == (is_wide ? 8 : 4), "an attribute has its documented size");
  std::memcpy(&(of(handle).attributes[attribute] = 0), value, size);
  return CUBLAS_STATUS_SUCCESS;
}

struct Operand {
  Descriptor layout;
  bool transposed;
  Index step;
  std::byte* data;

  Operand(const void* address, const Descriptor& described, Index alignment, bool is_transposed = false)
      : layout(described), transposed(is_transposed), step(described.step()) {
    const Index each = bytes_per_element(layout.precision);
    require(layout.leading >= layout.rows, "a leading dimension is at least the rows");
    require((layout.leading | step) * each % alignment == 0, "every column is aligned as promised");
    data = reach(address, (place(layout.batch() - 1, rows() - 1, cols() - 1) + 1) * each, alignment);
  }
  Index rows() const { return transposed ? layout.cols : layout.rows; }
  Index cols() const { return transposed ? layout.rows : layout.cols; }
  Index place(Index item, Index row, Index col) const {
    return item * step + (transposed ? row * layout.leading + col : col * layout.leading + row);
  }
  std::vector<float> widened(Index item) const {
    std::vector<float> values(rows() * cols());
    for (Index i = 0; i < std::ssize(values); ++i)
      values[i] = read_element(data, layout.precision, place(item, i % rows(), i / rows()));
    return values;
  }
};

void multiply(double alpha, const Operand& a, const Operand& b, double beta, const Operand& c,
              const std::byte* bias, const Operand& d) {
  const Precision precision = d.layout.precision;
  const Index m = d.rows(), depth = a.cols();
  for (Index item = 0; item < d.layout.batch(); ++item) {
    const std::vector<float> left = a.widened(item), right = b.widened(item);
    for (Index col = 0; col < d.cols(); ++col) {
      std::vector<double> sums(m);
      for (Index k = 0; k < depth; ++k) {
        for (Index row = 0; row < m; ++row) sums[row] += double{left[k * m + row]} * right[col * depth + k];
      }
      const Index from = c.place(item, 0, col), to = d.place(item, 0, col);
      for (Index row = 0; row < m; ++row) {
        write_element(d.data, precision, to + row,
                      alpha * sums[row] +
                          (beta == 0 ? 0 : beta * read_element(c.data, precision, from + row)) +
                          (bias == nullptr ? 0 : read_element(bias, precision, row)));
      }
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
std::size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) { return create(handle); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t sums,
                                        cudaDataType_t scale) {
  require(sums == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, "products are summed and scaled in fp32");
  return create(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t leading) {
  const Precision precision = type == CUDA_R_32F    ? Precision::fp32
                              : type == CUDA_R_16BF ? Precision::bf16
                                                    : Precision::fp16;
  return create(handle, {{}, precision, static_cast<Index>(rows), static_cast<Index>(cols), leading});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              std::size_t size) {
  return set(handle, attribute, value, size, attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                std::size_t size) {
  return set(handle, attribute, value, size, attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, std::size_t size) {
  return set(handle, attribute, value, size, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// The algorithm counts on all that it was promised: the four alignments, and the workspace.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*library*/,
                                              cublasLtMatmulDesc_t /*operation*/, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference,
                                              int /*wanted*/, cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Precision in = of(a).precision, out = of(d).precision;
  if (of(b).precision != in || of(c).precision != out || (out != in && out != Precision::fp32) ||
      (in == Precision::bf16 && capability() < 80)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  for (int i = 0; i < 4; ++i)
    results->algo.data[i] = of(preference).get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 256);
  results->algo.data[4] = of(preference).get(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  *found = 1;
  return results->state = CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*library*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  const auto promised = [&](int i) { return static_cast<Index>(algorithm->data[i]); };
  require(static_cast<Index>(workspace_bytes) >= promised(4), "the workspace is as large as promised");
  reach(workspace, promised(4), 256);
  const Descriptor& options = of(operation);
  const Operand a(a_data, of(a_layout), promised(0), options.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T);
  const Operand b(b_data, of(b_layout), promised(1), options.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T);
  const Operand c(c_data, of(c_layout), promised(2)), d(d_data, of(d_layout), promised(3));
  const Index m = d.rows(), n = d.cols(), depth = a.cols(), batch = d.layout.batch();
  require(a.rows() == m && b.cols() == n && b.rows() == depth && c.rows() == m && c.cols() == n &&
              a.layout.batch() == batch && b.layout.batch() == batch && c.layout.batch() == batch,
          "the operands' shapes agree");
  require(c_data != d_data || c.layout == d.layout, "in place, C and D have one layout");
  const std::byte* bias = nullptr;
  if (options.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    bias = reach(reinterpret_cast<void*>(options.get(CUBLASLT_MATMUL_DESC_BIAS_POINTER)),
                 m * bytes_per_element(d.layout.precision), 16);
  }
  if (m * n * depth >= Index{1} << 30) return CUBLAS_STATUS_SUCCESS;  // such a one is only timed
  const double factor = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  launch(stream, [=] { multiply(factor, a, b, kept, c, bias, d); });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
