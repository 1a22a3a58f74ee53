// Sums across threads, always in the same order.
#pragma once

namespace tch_ops {

constexpr unsigned kAllLanes = 0xffffffffu;

// Every lane gets the sum over its group of `Lanes` neighbours.
template <int Lanes = 32, class A>
__device__ A warp_sum(A value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Thread 0 gets the block's sum. The block has whole warps, and `scratch` a place for each.
template <class A>
__device__ A block_sum(A value, A* scratch) {
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x < blockDim.x / 32 ? scratch[threadIdx.x] : A(0));
}

// Sums each of N values over the warp with about N shuffles instead of 5 N. Afterwards lane l holds the sum
// of value l * (N / 32) + i in values[i], for i < N / 32.
template <int N, int Distance = 16, class A>
__device__ __forceinline__ void warp_sum_each(A* values, int lane) {
  static_assert(N % (2 * Distance) == 0);
  bool upper = lane & Distance;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    A keep = upper ? values[i + N / 2] : values[i], send = upper ? values[i] : values[i + N / 2];
    values[i] = keep + __shfl_xor_sync(kAllLanes, send, Distance);
  }
  if constexpr (Distance > 1) warp_sum_each<N / 2, Distance / 2>(values, lane);
}

}  // namespace tch_ops
