// The bias and the activation of a GEMM, for one accumulator and for a warp's line of them.
#pragma once

#include "abi/epilogue.h"
#include "common/element.cuh"
#include "common/reduce.cuh"

namespace tch_ops {

template <class T>
__device__ Acc<T> apply_epilogue(const Epilogue& epilogue, Acc<T> value, int64_t batch, int64_t m,
                                 int64_t n) {
  if (epilogue.bias) {
    value += widen(static_cast<const T*>(
        epilogue.bias)[batch * epilogue.bias_batch + m * epilogue.bias_m + n * epilogue.bias_n]);
  }
  return epilogue.relu ? relu(value) : value;
}

// The N values lie as wgmma leaves them. `row` and `column` are those of the warp's first, and `rows` and
// `columns` the output's counts.
template <class T, int N>
__device__ __forceinline__ void apply_epilogue(const Epilogue& epilogue, float* values, int row, int column,
                                               int rows, int columns) {
  const int lane = threadIdx.x % 32;
  if (epilogue.bias) {
    // Each lane fetches two values for the warp, which takes far fewer registers than all of its own.
    const bool by_row = epilogue.bias_m;
    const int first = by_row ? row + lane / 4 : column + 2 * lane, last = (by_row ? rows : columns) - 1;
    const T* bias = static_cast<const T*>(epilogue.bias);
    const float own[2] = {widen(bias[min(first, last)]), widen(bias[min(first + (by_row ? 8 : 1), last)])};
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float pair[2] = {__shfl_sync(kAllLanes, own[0], by_row ? lane : i + lane % 4),
                             __shfl_sync(kAllLanes, own[1], by_row ? lane : i + lane % 4)};
      values[i] += pair[0], values[i + 1] += by_row ? pair[0] : pair[1],
          values[i + 2] += by_row ? pair[1] : pair[0], values[i + 3] += pair[1];
    }
  }
  if (epilogue.relu) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = relu(values[i]);
  }
}

}  // namespace tch_ops
