// How a warp of a warpgroup hands its sums to the copy engine, one line of each of its rows at a time.
#pragma once

#include "common/reduce.cuh"
#include "gemm/bulk_copy.cuh"
#include "gemm/product.cuh"
#include "gemm/warpgroup.cuh"

namespace tch_ops::gemm {

constexpr int kWarpRows = 16;

// Two take turns.
using ResultLines = char[2][kWarpRows * kLineBytes];

// `row` and `column` are those of the warp's first sum, and `rows` and `columns` the output's counts.
template <class T, int N>
__device__ __forceinline__ void finish_line(const Finish& finish, float* values, int row, int column,
                                            int rows, int columns) {
  const int lane = threadIdx.x % 32;
  if (finish.bias) {
    // Each lane fetches two values for the warp, which takes far fewer registers than all of its own.
    const bool by_row = finish.bias_row;
    const int first = by_row ? row + lane / 4 : column + 2 * lane, last = (by_row ? rows : columns) - 1;
    const T* bias = static_cast<const T*>(finish.bias);
    const float own[2] = {widen(bias[min(first, last)]), widen(bias[min(first + (by_row ? 8 : 1), last)])};
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float pair[2] = {__shfl_sync(kAllLanes, own[0], by_row ? lane : i + lane % 4),
                             __shfl_sync(kAllLanes, own[1], by_row ? lane : i + lane % 4)};
      values[i] += pair[0], values[i + 1] += by_row ? pair[0] : pair[1],
          values[i + 2] += by_row ? pair[1] : pair[0], values[i + 3] += pair[1];
    }
  }
  if (finish.relu) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = relu(values[i]);
  }
}

// Swizzles one line of each of the warp's rows.
template <class Out>
__device__ __forceinline__ void write_lines(char* lines, const float* values) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(Out) == 4) {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      char* pack =
          lines + (lane / 4 + i / 2 % 2 * 8) * kLineBytes + ((i / 4 * 2 + lane % 4 / 2) ^ lane / 4) * 16;
      store(reinterpret_cast<float*>(pack) + lane % 2 * 2, Pack<float, 2>{values[i], values[i + 1]});
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pack<float, 8> wide;
      memcpy(&wide, values + 8 * i, sizeof(wide));
      const auto halves = narrow<Out>(wide);
      uint32_t words[4];
      memcpy(words, &halves, sizeof(words));
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
              shared_address(lines) + lane % 16 * kLineBytes + ((2 * i + lane / 16) ^ lane % 8) * 16),
          "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
          : "memory");
    }
  }
}

template <class Out>
__device__ __forceinline__ void store_lines(char* lines, const float* values, const CUtensorMap& map,
                                            bool has_window, int4 at) {
  const bool leads = threadIdx.x % 32 == 0;
  if (leads) await_stores<1>();
  __syncwarp();
  write_lines<Out>(lines, values);
  publish_shared();
  __syncwarp();
  if (leads) store_box(shared_address(lines), &map, has_window, at);
}

}  // namespace tch_ops::gemm
