#include "support/watched_kernels.hpp"

#include <utility>

#include "portable/kernels.hpp"

namespace lockstep::testing {
namespace {

class WatchedKernels final : public portable::Kernels {
 public:
  explicit WatchedKernels(std::function<void(const ops::Product&)> watch) : watch_(std::move(watch)) {}

  void matmul(const ops::Product& product) const override {
    watch_(product);
    Kernels::matmul(product);
  }

 private:
  std::function<void(const ops::Product&)> watch_;
};

}  // namespace

std::unique_ptr<ops::Kernels> watched_kernels(std::function<void(const ops::Product&)> watch) {
  return std::make_unique<WatchedKernels>(std::move(watch));
}

}  // namespace lockstep::testing
