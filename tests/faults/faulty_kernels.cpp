// The kernels of faulty-lockstep, a program for the tests. They are the portable ones, but for what a rank's
// environment asks for:
//   FAULT_PERIOD=N        flips a bit of one element in every Nth product
//   FAULT_BIT=N           which bit that is; by default the lowest
//   FAULT_MICROSECONDS=N  makes each product take that much longer
#include <chrono>
#include <thread>

#include "batch/scheduler.hpp"
#include "host/select.hpp"
#include "host/simd/kernels.hpp"

namespace lockstep::testing {
namespace {

class FaultyKernels final : public host::N_GENERIC::Kernels {
 public:
  FaultyKernels() : Kernels(host::N_GENERIC::kFloatMultiplier, &host::N_GENERIC::kInt16Multiplier) {}

  void matmul(const ops::Product& product) const override {
    Kernels::matmul(product);
    std::this_thread::sleep_for(delay_);
    const Tensor& out = product.out;
    if (period_ == 0 || out.rows * out.cols == 0 || ++products_ % period_ != 0) return;
    out.slice_rows({out.rows / 2, out.rows}).data[bit_ / 8] ^= std::byte{1} << bit_ % 8;
  }

 private:
  Index period_ = batch::number_in_environment("FAULT_PERIOD").value_or(0);
  Index bit_ = batch::number_in_environment("FAULT_BIT").value_or(0);
  std::chrono::microseconds delay_{batch::number_in_environment("FAULT_MICROSECONDS").value_or(0)};
  mutable Index products_ = 0;
};

}  // namespace

// The linker puts it in the place of ops::make_kernels.
std::unique_ptr<ops::Kernels> make_faulty_kernels(ops::InstructionSet set) asm(
    "__wrap_" LOCKSTEP_MAKE_KERNELS);
std::unique_ptr<ops::Kernels> make_faulty_kernels(ops::InstructionSet /*set*/) {
  return std::make_unique<FaultyKernels>();
}

}  // namespace lockstep::testing
