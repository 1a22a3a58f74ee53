// Batch norm's statistics of a GEMM's columns, from the lines that a warp has staged for its stores.
#pragma once

#include "epilogue/tma_store.cuh"

namespace tch_ops {

// Of a lane's two of 64 columns: neighbours in halves, and one from each line in floats. It measures from
// their first values, so that a large mean costs f32 no digits.
template <class T>
struct ColumnSums {
  static constexpr int kEach = 4 / sizeof(T);

  float origins[2] = {}, sums[2] = {}, squares[2] = {};

  __device__ static int column(int i) {
    return kEach == 2 ? threadIdx.x % 32 * 2 + i : threadIdx.x % 32 + 32 * i;
  }

  // `rows` has a bit for each that exists, the first among them.
  __device__ __forceinline__ void add(int line, const char* lines, uint32_t rows, bool is_first) {
    auto add_row = [&](int row) {
      const auto values =
          widen(load<kEach>(reinterpret_cast<const T*>(lines + swizzled(row, threadIdx.x % 32 * 4))));
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (row == 0 && is_first) origins[line + i] = values[i];
        const float distance = values[i] - origins[line + i];
        sums[line + i] += distance, squares[line + i] += distance * distance;
      }
    };
    if (rows == (1 << kWarpRows) - 1) {
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) add_row(row);
    } else {
#pragma unroll 1
      for (; rows; rows &= rows - 1) add_row(__ffs(rows) - 1);
    }
  }

  // The sums of `count` values, and of their squares.
  __device__ double2 totals(int i, double count) const {
    const double origin = origins[i];
    return {sums[i] + count * origin, squares[i] + origin * (2 * double(sums[i]) + count * origin)};
  }
};

// Of this thread's column, from the totals that each warp left at `totals_of(warp)`.
template <class TotalsOf>
__device__ __forceinline__ double2 total_over_warps(int warps, TotalsOf&& totals_of) {
  double2 total{};
  for (int warp = 0; warp < warps; ++warp)
    total.x += totals_of(warp)[threadIdx.x].x, total.y += totals_of(warp)[threadIdx.x].y;
  return total;
}

}  // namespace tch_ops
