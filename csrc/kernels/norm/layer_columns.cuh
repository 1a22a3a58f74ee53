// Layer norm along any axis, of any length. A column is the channels of one place in one sample.
//
// Tile:   All channels of 1 to 32 vectors of neighbouring columns. The block's rows take the channels round
//         robin, and backward the blocks take the tiles round robin.
// Loads:  Each thread its own vectors, four to eight ahead.
// Math:   f32, but f64 between the threads that share a column's statistics.
// Shared: The threads' sums, and the two numbers that each column's map needs.
// Bound:  Memory. A tile is read twice, the second time from L1 or L2 unless the axis is very long.
#pragma once

#include "abi/sample_norm.h"
#include "kernels/norm/statistics.cuh"

namespace tch_ops::norm {

// A thread's N columns. Those beyond the last repeat it, and must write nothing.
template <int N>
struct Columns {
  int64_t first, start;
  bool are_present;

  __device__ Columns(const SampleTiling& s, int64_t tile) {
    const int64_t own = (tile * blockDim.x + threadIdx.x) * N;
    first = min(own, s.outer * s.inner - N), are_present = own == first;
    start = first + first / s.inner * (s.channels - 1) * s.inner;
  }

  __device__ static int64_t channel(int index) { return int64_t(index) * blockDim.y + threadIdx.y; }

  // Over those of this thread's channels that are below `end`.
  __device__ Walk<N, Schedule::Columns> walk(const SampleTiling& s, int64_t end) const {
    return {start + threadIdx.y * s.inner, blockDim.y * s.inner,
            int(ceil_div(end - threadIdx.y, blockDim.y))};
  }
};

// What a thread reads of one channel.
template <class T, int N>
struct ChannelValues {
  Vector<T, N> x, grads;
  Acc<T> weight, bias;
};

template <class T, int N>
__global__ __launch_bounds__(kSampleThreads,
                             2) void columns_forward_kernel(const __grid_constant__ LayerParams p) {
  using A = Acc<T>;
  const SampleTiling& s = p.tiling;
  const SampleTensors& t = p.tensors;
  const T* x = static_cast<const T*>(t.x);
  const Columns<N> columns(s, blockIdx.x);
  const auto walk = columns.walk(s, s.channels);
  await_previous_kernel();

  const auto origins = widen(load<N>(x + columns.start));
  double2 own[N];
  sum_distances(walk, x, [&](int i) { return origins[i]; }, own);
  __shared__ Pair<A> finished[N][32];
  sum_over_rows<N>(own, [&](int i, double2 total) {
    const Moments<A> moments(widen(x[columns.start + i]), total, s.inverse_count);
    const A inverse = moments.inverse_deviation(t.eps);
    finished[i][threadIdx.x] = {moments.mean, inverse};
    if (!columns.are_present) return;
    static_cast<A*>(t.mean.data)[columns.first + i] = moments.mean;
    static_cast<A*>(t.inverse.data)[columns.first + i] = inverse;
  });
  __syncthreads();
  if (!columns.are_present) return;

  Pair<A> statistics[N];
#pragma unroll
  for (int i = 0; i < N; ++i) statistics[i] = finished[i][threadIdx.x];
  walk.template each<4>(
      [&](int64_t place, int index) {
        const int64_t channel = columns.channel(index);
        return ChannelValues<T, N>{
            load<N>(x + place), {}, get<T>(t.weight, channel, 1), get<T>(t.bias, channel)};
      },
      [&](int64_t place, int, const ChannelValues<T, N>& read) {
        auto values = widen(read.x);
#pragma unroll
        for (int i = 0; i < N; ++i)
          values[i] = fma((values[i] - statistics[i].x) * statistics[i].y, read.weight, read.bias);
        store(static_cast<T*>(t.output) + place, narrow<T>(values));
      });
}

// The formula is that of layer_rows.cuh.
template <class T, int N>
__global__ __launch_bounds__(kSampleThreads,
                             2) void columns_backward_kernel(const __grid_constant__ LayerParams p) {
  using A = Acc<T>;
  const SampleTiling& s = p.tiling;
  const SampleTensors& t = p.tensors;
  await_previous_kernel();
  if (p.partials) let_next_kernel_start();
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile * blockDim.x * N < s.outer * s.inner; tile += gridDim.x) {
    const Columns<N> columns(s, tile);
    const auto means = load<N>(static_cast<const A*>(t.mean.data) + columns.first),
               inverses = load<N>(static_cast<const A*>(t.inverse.data) + columns.first);
    auto read_channel = [&](int64_t place, int index) {
      const int64_t channel = columns.channel(index);
      if (!columns.are_present || channel >= s.channels) return ChannelValues<T, N>{};
      return ChannelValues<T, N>{load<N>(static_cast<const T*>(t.x) + place),
                                 load<N>(static_cast<const T*>(t.grad) + place),
                                 get<T>(t.weight, channel, 1)};
    };

    // All threads take the same number of steps, since each step shuffles.
    Pair<A> sums[N] = {};
    columns.walk(s, round_up(s.channels, blockDim.y))
        .template each<4>(read_channel, [&](int64_t, int index, const ChannelValues<T, N>& read) {
          const auto values = widen(read.x), grads = widen(read.grads);
          Pair<A> by_parameters{};
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const A product = grads[i] * (values[i] - means[i]) * inverses[i];
            by_parameters += {product, grads[i]};
            sums[i] += {grads[i] * read.weight, product * read.weight};
          }
          if (!p.partials) return;
          by_parameters = sum_over_lanes(by_parameters, blockDim.x);
          if (threadIdx.x > 0 || columns.channel(index) >= s.channels) return;
          Pair<A>& partial =
              static_cast<Pair<A>*>(p.partials)[blockIdx.x * s.channels + columns.channel(index)];
          if (tile != blockIdx.x) by_parameters += partial;
          partial = by_parameters;
        });
    if (!t.output) continue;

    __shared__ Pair<A> finished[N][32];
    sum_over_rows<N>(sums, [&](int i, Pair<A> total) { finished[i][threadIdx.x] = total; });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Pair<A> total = finished[i][threadIdx.x];
      sums[i] = {total.x * A(s.inverse_count), total.y * A(s.inverse_count) * inverses[i]};
    }
    columns.walk(s, columns.are_present ? s.channels : 0)
        .template each<4>(read_channel, [&](int64_t place, int, const ChannelValues<T, N>& read) {
          const auto values = widen(read.x);
          auto grads = widen(read.grads);
#pragma unroll
          for (int i = 0; i < N; ++i)
            grads[i] =
                (grads[i] * read.weight - sums[i].x - sums[i].y * (values[i] - means[i])) * inverses[i];
          store(static_cast<T*>(t.output) + place, narrow<T>(grads));
        });
  }
}

}  // namespace tch_ops::norm
