#include "support/amx_model.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "host/amx.hpp"
#include "host/amx_tile.hpp"
#include "host/select.hpp"

namespace lockstep::testing {
namespace {

using host::amx::kSide;

template <bool Faulty>
struct Model {
  using Register = std::array<std::array<float, kSide>, kSide>;
  using Pairs = std::array<std::array<Bfloat16, 2 * kSide>, kSide>;

  static inline thread_local bool configured = false;
  static inline thread_local std::array<Register, 8> registers;

  static Register& at(int number) {
    if (!configured) throw std::logic_error("a tile instruction on a thread without a configuration");
    return registers.at(number);
  }

  static void prepare() { configured = true; }
  template <int Number>
  static void zero() {
    at(Number) = {};
  }
  template <int Number>
  static void load(const float* from, Index stride) {
    for (Index r = 0; r < kSide; ++r) std::memcpy(at(Number)[r].data(), from + r * stride, 64);
  }
  template <int Number>
  static void store(float* to, Index stride) {
    for (Index r = 0; r < kSide; ++r) std::memcpy(to + r * stride, at(Number)[r].data(), 64);
  }
  // The first and the second numbers of the words have sums of their own.
  template <int C, int A, int B>
  static void multiply_add() {
    static_assert(C != A && C != B && A != B);
    const auto a = std::bit_cast<Pairs>(at(A));
    const auto b = std::bit_cast<Pairs>(at(B));
    std::array<std::array<float, 2 * kSide>, kSide> wide;
    for (Index k = 0; k < kSide; ++k) std::copy(b[k].begin(), b[k].end(), wide[k].begin());
    for (Index m = 0; m < kSide; ++m) {
      std::array<float, 2 * kSide> sums{};
      for (Index k = 0; k < kSide; ++k) {
        const float first = a[m][2 * k + Faulty];
        const float second = a[m][2 * k + !Faulty];
        for (Index n = 0; n < kSide; ++n) {
          sums[2 * n] += first * wide[k][2 * n];
          sums[2 * n + 1] += second * wide[k][2 * n + 1];
        }
      }
      for (Index n = 0; n < kSide; ++n) registers[C][m][n] += sums[2 * n] + sums[2 * n + 1];
    }
  }
};

}  // namespace

#ifdef LOCKSTEP_BF16_INSTRUCTIONS

std::unique_ptr<ops::Kernels> kernels_on_modelled_amx() {
  return host::N_AVX3::make_kernels(host::amx::multiplier<Model<false>>(host::N_AVX3::kBf16Multiplier),
                                    nullptr);
}

bool start_up_accepts_modelled_amx(bool faulty) {
  const host::Multiplier& pairs = host::N_AVX3::kBf16Multiplier;
  return host::amx::agrees(
      faulty ? host::amx::multiplier<Model<true>>(pairs) : host::amx::multiplier<Model<false>>(pairs), pairs);
}

#else

// Such a build reports no AVX-512 BF16, so the tests skip these.
std::unique_ptr<ops::Kernels> kernels_on_modelled_amx() { throw std::logic_error("no bf16 instructions"); }
bool start_up_accepts_modelled_amx(bool /*faulty*/) { throw std::logic_error("no bf16 instructions"); }

#endif

}  // namespace lockstep::testing
