// How a consumer warp hands its accumulators to TMA, one line of each of its rows at a time.
#pragma once

#include "common/vector.cuh"
#include "epilogue/bias.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tch_ops {

constexpr int kWarpRows = 16;

// Double-buffered, so that a warp fills one while TMA reads the other.
using StoreBuffers = char[2][kWarpRows * kLineBytes];

// Swizzles one line of each of the warp's rows.
template <class Out>
__device__ __forceinline__ void write_lines(char* lines, const float* values) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(Out) == 4) {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      char* vector =
          lines + (lane / 4 + i / 2 % 2 * 8) * kLineBytes + ((i / 4 * 2 + lane % 4 / 2) ^ lane / 4) * 16;
      store(reinterpret_cast<float*>(vector) + lane % 2 * 2, Vector<float, 2>{values[i], values[i + 1]});
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vector<float, 8> wide;
      memcpy(&wide, values + 8 * i, sizeof(wide));
      const auto halves = narrow<Out>(wide);
      uint32_t words[4];
      memcpy(words, &halves, sizeof(words));
      stmatrix(shared_address(lines) + lane % 16 * kLineBytes + ((2 * i + lane / 16) ^ lane % 8) * 16, words);
    }
  }
}

template <class Out>
__device__ __forceinline__ void store_lines(char* lines, const float* values, const CUtensorMap& map,
                                            bool is_im2col, int4 at) {
  const bool leads = threadIdx.x % 32 == 0;
  if (leads) tma_store_wait<1>();
  __syncwarp();
  write_lines<Out>(lines, values);
  fence_proxy_async();
  __syncwarp();
  if (leads) tma_store(shared_address(lines), &map, is_im2col, at);
}

// Without TMA, for rows that are `pitch` bytes apart. The staging makes each store's elements neighbours.
template <class T>
__device__ __forceinline__ void store_ragged_lines(char* lines, const float* values, T* corner, int64_t pitch,
                                                   int rows, int columns) {
  const int lane = threadIdx.x % 32;
  write_lines<T>(lines, values);
  __syncwarp();
  corner += lane;
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row, corner = bytes_after(corner, pitch)) {
#pragma unroll
    for (int first = 0; first < kLine<T>; first += 32) {
      store_if(row < rows && first + lane < columns, corner + first,
               load<1>(reinterpret_cast<const T*>(lines + swizzled(row, (first + lane) * sizeof(T)))));
    }
  }
}

}  // namespace tch_ops
