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

// One line of each of the warp's rows, as its lanes share it.
using Lines = Vector<uint32_t, 16>;

template <class Out>
__device__ __forceinline__ Lines lines_of(const float* values) {
  Vector<float, kLine<Out> / 2> wide;
  memcpy(&wide, values, sizeof(wide));
  const auto results = narrow<Out>(wide);
  Lines lines;
  memcpy(&lines, &results, sizeof(lines));
  return lines;
}

// Swizzles them.
template <class Out>
__device__ __forceinline__ void write_lines(char* buffer, const Lines& lines) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(Out) == 4) {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      char* vector =
          buffer + (lane / 4 + i / 2 % 2 * 8) * kLineBytes + ((i / 4 * 2 + lane % 4 / 2) ^ lane / 4) * 16;
      store(reinterpret_cast<uint32_t*>(vector) + lane % 2 * 2, Vector<uint32_t, 2>{lines[i], lines[i + 1]});
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stmatrix(shared_address(buffer) + lane % 16 * kLineBytes + ((2 * i + lane / 16) ^ lane % 8) * 16,
               {lines[4 * i], lines[4 * i + 1], lines[4 * i + 2], lines[4 * i + 3]});
    }
  }
}

// The warp has `Others` more buffers, from which TMA may still read.
template <class Out, int Others = 1>
__device__ __forceinline__ void store_lines(char* buffer, const Lines& lines, const CUtensorMap& map,
                                            bool is_im2col, int4 at) {
  const bool leads = threadIdx.x % 32 == 0;
  if (leads) tma_store_wait<Others>();
  __syncwarp();
  write_lines<Out>(buffer, lines);
  fence_proxy_async();
  __syncwarp();
  if (leads) tma_store(shared_address(buffer), &map, is_im2col, at);
}

template <class Out, int Others = 1>
__device__ __forceinline__ void store_lines(char* buffer, const float* values, const CUtensorMap& map,
                                            bool is_im2col, int4 at) {
  store_lines<Out, Others>(buffer, lines_of<Out>(values), map, is_im2col, at);
}

// Without TMA, for rows that are `pitch` bytes apart. The staging makes each store's elements neighbours.
template <class T>
__device__ __forceinline__ void store_ragged_lines(char* lines, const float* values, T* corner, int64_t pitch,
                                                   int rows, int columns) {
  const int lane = threadIdx.x % 32;
  write_lines<T>(lines, lines_of<T>(values));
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
