// The end of a kernel in which each thread kept to a vector of N channels: adds up the block's threads along
// y, for wgrad or for batch norm.
#pragma once

#include "epilogue/moments.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// `first` is the block's first channel. `sums[i]` belongs to the partial sum `place_of(i)`, if not negative.
template <int Threads, int Count, int N, class PlaceOf>
__device__ __forceinline__ void store_tap_sums(const Conv& p, const Vector<float, N> (&sums)[Count],
                                               int first, int split, PlaceOf&& place_of) {
  // Some at a time, to stay within little shared memory.
  constexpr int kRound = 10;
  __shared__ float all[kRound][Threads * N + 1];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * N;
#pragma unroll
  for (int start = 0; start < Count; start += kRound) {
    if (start > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kRound * N; ++i) {
      if (start + i / N < Count) all[i / N][thread * N + i % N] = sums[start + i / N][i % N];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < kRound * min(width, p.channels - first); i += blockDim.x * blockDim.y) {
      const int place = start + i % kRound < Count ? place_of(start + i % kRound) : -1;
      if (place < 0) continue;
      float sum = 0;
#pragma unroll 4
      for (int y = 0; y < blockDim.y; ++y) sum += all[i % kRound][y * width + i / kRound];
      p.partials_of<float>(split, first + i / kRound)[place] = sum;
    }
  }
}

// This thread has measured `count` results of each channel.
template <int Threads, int N>
__device__ __forceinline__ void store_moments(const Conv& p, const Moments<N>& moments, int count, int first,
                                              int split) {
  __shared__ double2 totals[Threads * N];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * N;
#pragma unroll
  for (int i = 0; i < N; ++i) totals[thread * N + i] = moments.totals(i, count);
  __syncthreads();
  for (int i = thread; i < min(width, p.channels - first); i += blockDim.x * blockDim.y) {
    static_cast<double2*>(p.moments)[int64_t(split) * p.channels + first + i] =
        total_over(blockDim.y, i, [&](int y) { return totals + y * width; });
  }
}

}  // namespace tch_ops::depthwise
