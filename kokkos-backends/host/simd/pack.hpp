#pragma once

#include "core/view.hpp"
#include "host/simd/tile.hpp"

// Copies into the layouts that the tile's loop reads fastest.
namespace lockstep::host::HWY_NAMESPACE {

// to = from, with zeros up to a whole vector in each row.
void copy_padded(Matrix<const float> from, float* to, Index to_stride);

// to = from^T; `to` is [from.cols, from.rows].
void transpose(Matrix<const float> from, Matrix<float> to);

// to = from^T, with zeros up to a whole vector in each row.
void transpose_padded(Matrix<const float> from, float* to, Index to_stride);

// b [depth, n], or its transpose, as panels [depth, kTileCols] one after the other.
void pack_b(Matrix<const float> b, bool transposed, float* panels);

// a^T [depth, m] as panels [depth, kTileRows], each packed_a_panel(depth) floats after the one before.
void pack_transposed_a(Matrix<const float> a, float* panels);

// The gap takes the overhang of the last store, and keeps the panels from sharing cache sets.
constexpr Index packed_a_panel(Index depth) { return depth * kTileRows + kLineFloats; }

}  // namespace lockstep::host::HWY_NAMESPACE
