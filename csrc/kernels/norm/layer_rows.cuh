// Layer norm along the last axis in memory, for rows that fit a block's registers.
//
// Tile:   A row for each 1 to 256 threads. Backward, a block takes its groups of rows round robin, and keeps
//         the parameters' gradients in registers meanwhile.
// Loads:  Each thread 8 to 24 values of each tensor, all before it uses the first.
// Math:   f32, with shuffles within a row.
// Shared: The warps' sums, where a row has several; at the end, the rows' sums for the parameters.
// Bound:  Memory. Each tensor is read once.
#pragma once

#include "abi/sample_norm.h"
#include "kernels/norm/statistics.cuh"

namespace tch_ops::norm {

// A thread's share of a row: vector number k starts at `channel(k)`.
template <class T, int N>
struct RowShare {
  static constexpr int kVectors = (N == 8 ? kRowValuesBy8 : N == 4 ? kRowValuesBy4 : kRowValuesBy1) / N;
  int64_t start;
  int channels;  // 0 beyond the last row

  __device__ RowShare(const SampleTiling& s, int64_t row)
      : start(row * s.channels), channels(row < s.outer ? s.channels : 0) {}

  __device__ static int channel(int k) { return (k * blockDim.x + threadIdx.x) * N; }

  template <class Visit>
  __device__ __forceinline__ void each(Visit&& visit) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (channel(k) < channels) visit(k);
    }
  }

  __device__ Vector<T, N> read(const void* tensor, int k) const {
    return load<N>(static_cast<const T*>(tensor) + start + channel(k));
  }

  __device__ void write(void* tensor, int k, const Vector<float, N>& values) const {
    store(static_cast<T*>(tensor) + start + channel(k), narrow<T>(values));
  }

  __device__ static Vector<float, N> parameter(const PerChannel& values, int k, float fallback) {
    if (values.data && values.is_wide) return load<N>(static_cast<const float*>(values.data) + channel(k));
    if (values.data) return widen(load<N>(static_cast<const T*>(values.data) + channel(k)));
    Vector<float, N> constant;
#pragma unroll
    for (int i = 0; i < N; ++i) constant[i] = fallback;
    return constant;
  }
};

// Every thread gets the sums of its row. Calls that follow each other alternate `buffer`, and so need no
// second barrier.
__device__ inline float2 row_sum(float2 sums, int buffer) {
  sums = sum_over_lanes(sums, blockDim.x);
  if (blockDim.x <= 32) return sums;
  __shared__ float2 warps[2][kSampleThreads / 32];
  const int per_row = blockDim.x / 32;
  float2* own_row = warps[buffer] + threadIdx.y * per_row;
  if (threadIdx.x % 32 == 0) own_row[threadIdx.x / 32] = sums;
  __syncthreads();
  return sum_over_lanes(own_row[threadIdx.x & (per_row - 1)], per_row);
}

template <class T, int N>
__global__ __launch_bounds__(kSampleThreads,
                             4) void rows_forward_kernel(const __grid_constant__ LayerParams p) {
  using Share = RowShare<T, N>;
  const SampleTensors& t = p.tensors;
  const int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  const Share share(p.tiling, row);
  const float inverse_count = p.tiling.inverse_count;
  await_previous_kernel();
  Vector<T, N> x[Share::kVectors] = {};
  share.each([&](int k) { x[k] = share.read(t.x, k); });

  // The first sum gives a rough mean. The distances from it give the variance, and what the mean lacks.
  Vector<float, N> distances[Share::kVectors];
  float2 sums{};
#pragma unroll
  for (int k = 0; k < Share::kVectors; ++k) {
    distances[k] = widen(x[k]);
#pragma unroll
    for (int i = 0; i < N; ++i) sums.x += distances[k][i];
  }
  const float origin = row_sum(sums, 0).x * inverse_count;
  sums = {};
  share.each([&](int k) {
#pragma unroll
    for (float& distance : distances[k].values) distance -= origin, sums += {distance, distance * distance};
  });
  sums = row_sum(sums, 1);
  const Moments<float> moments(origin, sums, inverse_count);
  const float inverse = moments.inverse_deviation(t.eps);
  if (threadIdx.x == 0 && share.channels > 0) {
    static_cast<float*>(t.mean.data)[row] = moments.mean;
    static_cast<float*>(t.inverse.data)[row] = inverse;
  }

  const float shift = -sums.x * inverse_count * inverse;
  share.each([&](int k) {
    auto values = distances[k];
    const auto weights = Share::parameter(t.weight, k, 1), biases = Share::parameter(t.bias, k, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fma(fma(values[i], inverse, shift), weights[i], biases[i]);
    share.write(t.output, k, values);
  });
}

// With n for the normalised x, and g for the gradient times the weight: dx = (g - mean(g) - n * mean(g * n))
// / deviation.
template <class T, int N>
__global__ __launch_bounds__(kSampleThreads,
                             2) void rows_backward_kernel(const __grid_constant__ LayerParams p) {
  using Share = RowShare<T, N>;
  const SampleTiling& s = p.tiling;
  const SampleTensors& t = p.tensors;
  const float inverse_count = s.inverse_count;
  await_previous_kernel();
  if (p.partials) let_next_kernel_start();
  // Those of the weight and of the bias.
  float2 by_parameters[Share::kVectors][N] = {};
  int buffer = 0;
#pragma unroll 1
  for (int64_t first = int64_t(blockIdx.x) * blockDim.y; first < s.outer; first += gridDim.x * blockDim.y) {
    const int64_t row = min(first + threadIdx.y, s.outer - 1);
    const Share share(s, first + threadIdx.y);
    Vector<T, N> x[Share::kVectors] = {}, grads[Share::kVectors] = {};
    share.each([&](int k) { x[k] = share.read(t.x, k), grads[k] = share.read(t.grad, k); });
    const float mean = static_cast<const float*>(t.mean.data)[row],
                inverse = static_cast<const float*>(t.inverse.data)[row];

    float2 sums{};
    share.each([&](int k) {
      const auto values = widen(x[k]), own = widen(grads[k]), weights = Share::parameter(t.weight, k, 1);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float normalised = (values[i] - mean) * inverse, weighted = own[i] * weights[i];
        by_parameters[k][i] += {own[i] * normalised, own[i]};
        sums += {weighted, weighted * normalised};
      }
    });
    if (!t.output) continue;
    sums = row_sum(sums, buffer ^= 1);
    const float offset = sums.x * inverse_count, slope = sums.y * inverse_count * inverse;
    share.each([&](int k) {
      const auto values = widen(x[k]), weights = Share::parameter(t.weight, k, 1);
      auto own = widen(grads[k]);
#pragma unroll
      for (int i = 0; i < N; ++i)
        own[i] = (own[i] * weights[i] - offset - slope * (values[i] - mean)) * inverse;
      share.write(t.output, k, own);
    });
  }

  if (!p.partials) return;
  // Eight at a time, which bounds the shared memory.
  float2* partials = static_cast<float2*>(p.partials) + blockIdx.x * s.channels;
#pragma unroll
  for (int k = 0; k < Share::kVectors; k += 8 / N) {
    float2 some[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) some[i] = by_parameters[k + i / N][i % N];
    if (k > 0) __syncthreads();
    sum_over_rows<8>(some, [&](int i, float2 total) {
      const int channel = Share::channel(k + i / N) + i % N;
      if (channel < s.channels) partials[channel] = total;
    });
  }
}

}  // namespace tch_ops::norm
