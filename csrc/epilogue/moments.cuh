// What an epilogue adds up for batch norm's statistics.
#pragma once

#include <vector_types.h>

namespace tch_ops {

// Of N channels. It measures from each one's first value, so that a large mean costs f32 no digits.
template <int N>
struct Moments {
  float origins[N] = {}, sums[N] = {}, squares[N] = {};

  __device__ __forceinline__ void add(int i, float value, bool is_first) {
    if (is_first) origins[i] = value;
    const float distance = value - origins[i];
    sums[i] += distance, squares[i] += distance * distance;
  }

  // The sums of `count` values, and of their squares.
  __device__ double2 totals(int i, double count) const {
    const double origin = origins[i];
    return {sums[i] + count * origin, squares[i] + origin * (2 * double(sums[i]) + count * origin)};
  }
};

// Of one column, from the totals that each of its sharers left at `totals_of(sharer)`.
template <class TotalsOf>
__device__ __forceinline__ double2 total_over(int sharers, int column, TotalsOf&& totals_of) {
  double2 total{};
  for (int sharer = 0; sharer < sharers; ++sharer)
    total.x += totals_of(sharer)[column].x, total.y += totals_of(sharer)[column].y;
  return total;
}

}  // namespace tch_ops
