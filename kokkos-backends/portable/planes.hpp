#pragma once

#include "portable/launch.hpp"

// Kernels over the planes of images.
namespace lockstep::portable {

// A thread takes a square of a plane: on a CPU enough for vectors and a few divisions, on a GPU one element.
constexpr Index kSquareEdge = kOnHost ? 32 : 1;

struct Square {
  Range ys;
  Range xs;
};

template <class Body>
struct EachSquare {
  Body body;
  Index height, width;
  Index down, across;

  KOKKOS_FUNCTION void operator()(Index number) const {
    if (down * across == 1) return body(number, Square{{0, height}, {0, width}});
    const Index row = number / across;
    body(row / down,
         Square{piece_of(height, kSquareEdge, row % down), piece_of(width, kSquareEdge, number % across)});
  }
};

// body(plane, square) for each square of each plane.
template <class Body>
void for_each_square(const char* label, Index planes, Index height, Index width, const Body& body) {
  const Index down = ceil_div(height, kSquareEdge);
  const Index across = ceil_div(width, kSquareEdge);
  for_each(label, planes * down * across, EachSquare<Body>{body, height, width, down, across});
}

// The part of `range` that lies in [begin, end). If there is none, it is empty and still within `range`.
KOKKOS_FORCEINLINE_FUNCTION Range clipped(Range range, Index begin, Index end) {
  const Index first = begin < range.begin ? range.begin : begin < range.end ? begin : range.end;
  return {first, end < first ? first : end < range.end ? end : range.end};
}

}  // namespace lockstep::portable
