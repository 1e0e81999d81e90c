#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "core/index.hpp"

namespace lockstep::data {

// Python's random.Random(seed), with which lm-evaluation-harness draws its examples.
class PythonRandom {
 public:
  explicit PythonRandom(std::uint32_t seed) {
    Key key{seed};
    random_.seed(key);
  }

  // sample(range(size), count)
  std::vector<Index> sample(Index size, Index count) {
    // It takes from a list of those that are left, if that is smaller than a set of those that were drawn.
    Index slots = count > 5 ? 1 : 0;
    while (count > 5 && slots < 3 * count) slots *= 4;
    std::vector<Index> left(size <= 21 + slots ? size : 0);
    std::iota(left.begin(), left.end(), 0);
    std::vector<Index> drawn;
    while (std::ssize(drawn) < count) {
      const Index number = below(left.empty() ? size : std::ssize(left));
      if (!left.empty()) {
        drawn.push_back(left[number]);
        left[number] = left.back();
        left.pop_back();
      } else if (std::ranges::count(drawn, number) == 0) {
        drawn.push_back(number);
      }
    }
    return drawn;
  }

 private:
  // The Mersenne Twister's init_by_array for a key of one word, as a seed sequence.
  struct Key {
    using result_type = std::uint32_t;  // NOLINT(readability-identifier-naming)
    std::uint32_t seed;

    template <class Words>
    void generate(Words state, Words end) const {
      const auto size = static_cast<std::uint32_t>(end - state);
      const auto mixed = [&](std::uint32_t at) -> std::uint32_t {
        return state[at - 1] ^ state[at - 1] >> 30;
      };
      state[0] = 19'650'218;
      for (std::uint32_t at = 1; at < size; ++at) state[at] = 1'812'433'253U * mixed(at) + at;
      for (std::uint32_t turn = 0; turn < 2 * size - 1; ++turn) {
        const std::uint32_t at = 1 + turn % (size - 1);
        state[at] = turn < size ? (state[at] ^ mixed(at) * 1'664'525U) + seed
                                : (state[at] ^ mixed(at) * 1'566'083'941U) - at;
        if (at == size - 1) state[0] = state[at];
      }
      state[0] = 0x8000'0000;
    }
  };

  Index below(Index end) {
    for (;;) {
      const auto number = static_cast<Index>(random_() >> std::countl_zero(static_cast<std::uint32_t>(end)));
      if (number < end) return number;
    }
  }

  std::mt19937 random_;
};

}  // namespace lockstep::data
