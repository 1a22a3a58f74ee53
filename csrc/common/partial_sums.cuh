// The second stage of every sum that several blocks began: adds their partial sums, always in the same order.
//
// Tile:   256 / `sharers` neighbouring results.
// Loads:  The `sharers` threads of a result take its partial sums round robin, and lanes read neighbours.
// Shared: One total for each thread, which a tree then adds.
// Bound:  Latency: one round trip to L2 for every four partial sums of a thread.
#pragma once

#include "common/launch.cuh"

namespace tch_ops {

template <class A, int N>
__device__ __forceinline__ void add_to(Vector<A, N>& total, const Vector<A, N>& more) {
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] += more[i];
}

// Leaves the first of `sharers` threads, a power of two, with the sum of their totals. Neighbouring sharers
// are `distance` threads apart, and the whole block calls it.
template <class A, int N>
__device__ __forceinline__ void sum_over_sharers(Vector<A, N>& total, unsigned sharer, unsigned sharers,
                                                 unsigned distance) {
  __shared__ Vector<A, N> totals[kPartialSumThreads];
  // The upper half of the sharers hands its totals to the lower half, until one is left.
  Vector<A, N>* own = totals + threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (int half = sharers / 2; half > 0; half /= 2) {
    if (sharer >= half && sharer < 2 * half) *own = total;
    __syncthreads();
    if (sharer < half) add_to(total, own[half * distance]);
  }
}

// Which of its neighbours the kernel runs beside. The previous one must then touch neither the sums nor their
// results. The next gains if it has much to set up.
enum class Beside { Neither, Previous, Next };

// A `Result` is made from the `Params` and an index. It has the `count` of its partial sums, which is 0 if it
// does not exist; `load(i)`, which gives one as a Vector; and `store(total)`.
template <class Result>
__global__ __launch_bounds__(kPartialSumThreads) void partial_sums_kernel(const __grid_constant__
                                                                          typename Result::Params p,
                                                                          Beside beside) {
  const Result result(p, int64_t(blockIdx.x) * blockDim.x + threadIdx.x);
  decltype(result.load(0)) total = {};
  if (beside != Beside::Previous) await_previous_kernel();
  if (beside == Beside::Next) let_next_kernel_start();
#pragma unroll 4
  for (int i = threadIdx.y; i < result.count; i += blockDim.y) add_to(total, result.load(i));
  sum_over_sharers(total, threadIdx.y, blockDim.y, blockDim.x);
  if (threadIdx.y == 0 && result.count > 0) result.store(total);
  if (beside == Beside::Previous) await_previous_kernel();
}

// `sharers` is a power of two, up to all threads of a block.
template <class Result>
Error launch_partial_sums(const typename Result::Params& p, int64_t results, int sharers,
                          const Target& target, Beside beside = Beside::Neither) {
  const int width = kPartialSumThreads / sharers;
  return launch<partial_sums_kernel<Result>>(target, ceil_div(results, width), dim3(width, sharers), 0, p,
                                             beside);
}

}  // namespace tch_ops
