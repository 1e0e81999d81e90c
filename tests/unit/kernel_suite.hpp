#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "ops/gpu.hpp"
#include "ops/kernels.hpp"
#include "support/amx_model.hpp"
#include "support/matrices.hpp"

// What the tests of the ops share. Each judges an op by its plain definition in double precision.
namespace lockstep::testing {

constexpr double kRounding = 4e-6;

struct Variant {
  ops::InstructionSet set;
  Precision precision;
  ops::Target target = ops::Target::cpu;  // the others have the set `portable`
};

// Runs a test with each back end's kernels in each precision, or skips it where the processor cannot. Without
// AMX, its kernels run on a model.
class Kernel : public ::testing::TestWithParam<Variant> {
 protected:
  void SetUp() override {
    if (is_cuda() && !ops::gpu()) GTEST_SKIP() << "unit-tests-cuda runs this, where there is a GPU";
    if (is_cuda() && precision == Precision::bf16 && !ops::gpu()->has_bf16()) GTEST_SKIP() << "no bf16";
    if (GetParam().target != ops::Target::cpu) {
      kernels_ = ops::make_gpu_kernels(precision, /*reproducible=*/true,
                                       [this](const std::string& note) { refusals += note; });
      return;
    }
    const ops::InstructionSet set = GetParam().set;
    const ops::InstructionSet widest = ops::widest_instruction_set();
    if (!ops::includes(widest, std::min(set, ops::InstructionSet::avx512_bf16)))
      GTEST_SKIP() << "no " << ops::name_of(set);
    kernels_ = set > widest ? kernels_on_modelled_amx() : ops::make_kernels(set);
  }
  const ops::Kernels& kernels() const { return *kernels_; }
  bool is_cuda() const { return GetParam().target == ops::Target::gpu; }
  // Tensor cores cut their sums off, and do not round them.
  double product_rounding() const { return is_cuda() && precision != Precision::fp32 ? 5e-5 : kRounding; }
  // A library's product is rounded before the epilogue, or a bias that is not aligned, sees it.
  double epilogue_rounding() const {
    return product_rounding() + (GetParam().target == ops::Target::cpu ? 0 : 2 * unit_roundoff(precision));
  }

  Doubles random(Index rows, Index cols, float deviation = 1) {
    return random_matrix(generator, rows, cols, deviation, precision);
  }

  const Precision precision = GetParam().precision;
  std::string refusals;  // of the libraries
  std::mt19937 generator{12};
  const ops::Dropout dropout{.rate = 0.25, .key = RandomKey(3), .first_row = Index{5} << 32};

 private:
  std::unique_ptr<ops::Kernels> kernels_;
};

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
