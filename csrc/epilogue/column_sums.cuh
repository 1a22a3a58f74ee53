// Batch norm's statistics of a GEMM's columns, from the lines that a warp has staged for its stores.
#pragma once

#include "epilogue/moments.cuh"
#include "epilogue/tma_store.cuh"

namespace tch_ops {

// Of a lane's two of 64 columns: neighbours in halves, and one from each line in floats.
template <class T>
struct ColumnSums : Moments<2> {
  static constexpr int kEach = 4 / sizeof(T);

  __device__ static int column(int i) {
    return kEach == 2 ? threadIdx.x % 32 * 2 + i : threadIdx.x % 32 + 32 * i;
  }

  // `rows` has a bit for each that exists, the first among them.
  __device__ __forceinline__ void add(int line, const char* lines, uint32_t rows, bool is_first) {
    auto add_row = [&](int row) {
      const auto values =
          widen(load<kEach>(reinterpret_cast<const T*>(lines + swizzled(row, threadIdx.x % 32 * 4))));
#pragma unroll
      for (int i = 0; i < kEach; ++i) Moments::add(line + i, values[i], row == 0 && is_first);
    };
    if (rows == (1 << kWarpRows) - 1) {
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) add_row(row);
    } else {
#pragma unroll 1
      for (; rows; rows &= rows - 1) add_row(__ffs(rows) - 1);
    }
  }
};

}  // namespace tch_ops
