#pragma once

#include "portable/launch.hpp"

// The two products that attention is made of, by one team in its shared memory. The team owns a few rows,
// queries or keys, and the others pass by a tile at a time.
namespace lockstep::portable {

constexpr int kTile = 32;               // rows
constexpr int kTileStride = kTile + 4;  // keeps accesses whole, and rows in different banks
constexpr int kSlab = 64;               // a head's columns that are staged at once
constexpr int kSlabStride = kSlab + 4;
constexpr int kMostHeld = 128;  // columns of the result; a wider head takes more teams

// At most kTile rows of one head.
struct Window {
  const ConstTensor& tensor;
  Range rows;
  Range cols;
};

class Tiles {
 public:
  // `held` is a multiple of kPack.
  KOKKOS_FUNCTION static constexpr int floats(int held) {
    return 2 * (kSlab + kTile) * kTileStride + (3 + held) * kTile;
  }

  // The sums start at 0.
  KOKKOS_FUNCTION Tiles(const Team& team, int held)
      : scores(shared_floats(team, floats(held))), team_(team), held_(held) {
    team_for(team, kTile * held, [&](int i) { sums_[i] = 0; });
  }

  // to[other][own] = the dot product of those rows, and 0 beyond them. All threads may then read it.
  KOKKOS_FORCEINLINE_FUNCTION void dots(const Window& other, const Window& own, float* to) const {
    for (Index slab = 0; slab < ceil_div(own.cols.size(), kSlab); ++slab) {
      const Range cols = piece_of(own.cols.size(), kSlab, slab);
      team_.team_barrier();
      stage_transposed(other, cols, left_);
      stage_transposed(own, cols, right_);
      team_.team_barrier();
      multiply(cols.size(), left_, right_, kTileStride, kTile, [&](int i, int j, float sum) {
        float& dot = to[i * kTileStride + j];
        dot = slab == 0 ? sum : dot + sum;
      });
    }
    team_.team_barrier();
  }

  // sums[own] = fade[own] * sums[own] + the sum of weights[other][own] * that row. `fade` may be null. It
  // begins with a barrier.
  KOKKOS_FORCEINLINE_FUNCTION void mix(const Window& other, const float* fade) const {
    const int rows = static_cast<int>(other.rows.size());
    for (Index slab = 0; slab < ceil_div(other.cols.size(), kSlab); ++slab) {
      const Range cols = piece_of(other.cols.size(), kSlab, slab);
      const int packs = static_cast<int>(ceil_div(cols.size(), kPack));
      team_.team_barrier();
      team_for(team_, rows * packs, [&](int item) {
        const int row = item / packs;
        const int col = item % packs * kPack;
        store(right_ + row * kSlabStride + col, kPack, read(other, row, cols.begin + col));
      });
      team_.team_barrier();
      multiply(rows, weights, right_, kSlabStride, packs * kPack, [&](int i, int j, float sum) {
        float& total = sums_[i * held_ + cols.begin + j];
        total = (fade == nullptr ? total : fade[i] * total) + sum;
      });
    }
  }

  // Writes factor(own) * sums[own], between two barriers.
  template <class Factor>
  KOKKOS_FORCEINLINE_FUNCTION void write(const Tensor& to, Range rows, Range cols,
                                         const Factor& factor) const {
    const int packs = static_cast<int>(ceil_div(cols.size(), kPack));
    team_.team_barrier();
    team_for(team_, rows.size() * packs, [&](int item) {
      const int row = item / packs;
      const int col = item % packs * kPack;
      store(to, rows.begin + row, cols.begin + col, width_at(cols.size(), col),
            factor(row) * load(sums_ + row * held_ + col, kPack));
    });
    team_.team_barrier();
  }

  float* const scores;                                   // [kTile, kTileStride]
  float* const weights = scores + kTile * kTileStride;   // likewise
  float* const per_row = weights + kTile * kTileStride;  // [3, kTile]

 private:
  KOKKOS_FORCEINLINE_FUNCTION static Pack read(const Window& from, int row, Index col) {
    return load(from.tensor, from.rows.begin + row, from.cols.begin + col, width_at(from.cols.size(), col));
  }

  KOKKOS_FORCEINLINE_FUNCTION void stage_transposed(const Window& from, Range cols, float* to) const {
    team_for(team_, ceil_div(cols.size(), kPack) * kTile, [&](int item) {
      const int row = item % kTile;
      const int col = item / kTile * kPack;
      const Pack pack = row < from.rows.size() ? read(from, row, cols.begin + col) : Pack{};
      for (int i = 0; i < kPack; ++i) to[(col + i) * kTileStride + row] = pack[i];
    });
  }

  KOKKOS_FORCEINLINE_FUNCTION static float multiply_add(float a, float b, float sum) {
#ifdef __CUDA_ARCH__
    return fmaf(a, b, sum);
#else
    return a * b + sum;  // a CPU's baseline may lack the instruction
#endif
  }

  // use(i, j, the sum over k of a[k][i] * b[k][j]), for i below kTile and j below `cols`. A lane takes 2 x 4.
  template <class Use>
  KOKKOS_FORCEINLINE_FUNCTION void multiply(Index depth, const float* a, const float* b, int b_stride,
                                            int cols, const Use& use) const {
    const int across = cols / 4;
    team_for(team_, kTile / 2 * across, [&](int item) {
      const int i = item / across * 2;
      const int j = item % across * 4;
      float sums[2][4] = {};
      for (int k = 0; k < static_cast<int>(depth); ++k) {
        const Access<float> row = *reinterpret_cast<const Access<float>*>(b + k * b_stride + j);
        for (int r = 0; r < 2; ++r) {
          for (int c = 0; c < 4; ++c)
            sums[r][c] = multiply_add(a[k * kTileStride + i + r], row.values[c], sums[r][c]);
        }
      }
      for (int r = 0; r < 2; ++r) {
        for (int c = 0; c < 4; ++c) use(i + r, j + c, sums[r][c]);
      }
    });
  }

  const Team& team_;
  int held_;
  float* const left_ = per_row + 3 * kTile;           // [kSlab, kTileStride]
  float* const right_ = left_ + kSlab * kTileStride;  // likewise, or [kTile, kSlabStride]
  float* const sums_ = right_ + kSlab * kTileStride;  // [kTile, held]
};

}  // namespace lockstep::portable
