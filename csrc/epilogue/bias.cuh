// The bias and the norm of a GEMM, for one accumulator and for a warp's line of them.
#pragma once

#include "common/reduce.cuh"
#include "epilogue/ending.cuh"

namespace tch_ops {

__device__ inline int64_t channel_of(const Epilogue& epilogue, int64_t batch, int64_t m, int64_t n) {
  return batch * epilogue.bias_batch + m * epilogue.bias_m + n * epilogue.bias_n;
}

template <class T>
__device__ Acc<T> bias_of(const Epilogue& epilogue, int64_t batch, int64_t m, int64_t n) {
  return epilogue.bias ? widen(static_cast<const T*>(epilogue.bias)[channel_of(epilogue, batch, m, n)]) : 0;
}

// The bias and the norm in one.
template <class T>
__device__ Affine<Acc<T>> affine_of(const Epilogue& epilogue, int64_t batch, int64_t m, int64_t n) {
  const auto norm = affine_of<T>(epilogue.norm, channel_of(epilogue, batch, m, n));
  return {norm.scale, norm(bias_of<T>(epilogue, batch, m, n))};
}

// The N values lie as wgmma leaves them. `row` and `column` are those of the warp's first, and `rows` and
// `columns` the output's counts. Each lane has two channels for the warp, which takes far fewer registers
// than all of its own.
struct WarpChannels {
  bool by_row;
  int own[2];

  __device__ WarpChannels(const Epilogue& epilogue, int row, int column, int rows, int columns)
      : by_row(epilogue.bias_m) {
    const int lane = threadIdx.x % 32, first = by_row ? row + lane / 4 : column + 2 * lane,
              last = (by_row ? rows : columns) - 1;
    own[0] = min(first, last), own[1] = min(first + (by_row ? 8 : 1), last);
  }

  // Calls `use(i, term)` for each value, with the one of the lanes' `terms` that belongs to its channel.
  template <int N, class Use>
  __device__ __forceinline__ void spread(const float (&terms)[2], Use&& use) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float pair[2] = {__shfl_sync(kAllLanes, terms[0], by_row ? lane : i + lane % 4),
                             __shfl_sync(kAllLanes, terms[1], by_row ? lane : i + lane % 4)};
      use(i, pair[0]), use(i + 1, by_row ? pair[0] : pair[1]), use(i + 2, by_row ? pair[1] : pair[0]),
          use(i + 3, pair[1]);
    }
  }
};

template <class T, int N>
__device__ __forceinline__ void add_bias(const Epilogue& epilogue, float* values, int row, int column,
                                         int rows, int columns) {
  if (!epilogue.bias) return;
  const WarpChannels channels(epilogue, row, column, rows, columns);
  const T* bias = static_cast<const T*>(epilogue.bias);
  channels.spread<N>({widen(bias[channels.own[0]]), widen(bias[channels.own[1]])},
                     [&](int i, float term) { values[i] += term; });
}

// What `add_bias` would add.
template <class T, int N>
__device__ __forceinline__ Vector<float, N> bias_terms(const Epilogue& epilogue, int row, int column,
                                                       int rows, int columns) {
  const WarpChannels channels(epilogue, row, column, rows, columns);
  auto own = [&](int i) {
    return widen(load_if<1>(!!epilogue.bias, static_cast<const T*>(epilogue.bias) + channels.own[i])[0]);
  };
  Vector<float, N> terms;
  channels.spread<N>({own(0), own(1)}, [&](int i, float term) { terms[i] = term; });
  return terms;
}

template <class T, int N>
__device__ __forceinline__ void apply_norm(const Epilogue& epilogue, float* values, int row, int column,
                                           int rows, int columns) {
  if (!epilogue.norm.is_present()) return;
  const WarpChannels channels(epilogue, row, column, rows, columns);
  const auto first = affine_of<T>(epilogue.norm, channels.own[0]),
             second = affine_of<T>(epilogue.norm, channels.own[1]);
  channels.spread<N>({first.scale, second.scale}, [&](int i, float term) { values[i] *= term; });
  channels.spread<N>({first.shift, second.shift}, [&](int i, float term) { values[i] += term; });
}

}  // namespace tch_ops
