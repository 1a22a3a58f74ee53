// What all norms share: the sums behind a mean and a variance.
#pragma once

#include "common/per_channel.cuh"
#include "common/reduce.cuh"
#include "kernels/norm/walk.cuh"

namespace tch_ops::norm {

// y = (x - mean) * scale + bias. The backward pass repeats it bit for bit, to find where a ReLU passed.
template <class A>
struct Line {
  A mean, scale, bias;

  __device__ A operator()(A x) const { return fma(x - mean, scale, bias); }
};

// Every norm takes two sums at once.
template <class A>
using Pair = std::conditional_t<is_double<A>, double2, float2>;

__device__ inline void operator+=(double2& sum, double2 more) { sum.x += more.x, sum.y += more.y; }
__device__ inline void operator+=(float2& sum, float2 more) { sum.x += more.x, sum.y += more.y; }

// Each lane gets the sum over its group of `lanes` neighbours, a power of two. The whole warp calls it.
template <class Sums>
__device__ Sums sum_over_lanes(Sums sums, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
    sums += Sums{__shfl_xor_sync(kAllLanes, sums.x, distance), __shfl_xor_sync(kAllLanes, sums.y, distance)};
  }
  return sums;
}

// Adds each of N sums over the rows of a block. For each i, one thread of a column calls `use(i, total)`. A
// barrier must come before the next call.
template <int N, class Sums, class Use>
__device__ __forceinline__ void sum_over_rows(const Sums* own, Use&& use) {
  // A narrow block's warp reads several of the N at once, which the padding puts in different banks.
  __shared__ Sums all[N * (kColumnThreads + 16)];
  auto at = [&](int i, int row) -> Sums& {
    return all[i * (kColumnThreads + blockDim.x % 16) + row * blockDim.x + threadIdx.x];
  };
#pragma unroll
  for (int i = 0; i < N; ++i) at(i, threadIdx.y) = own[i];
  __syncthreads();
  // In two steps, since a narrow block has up to 256 rows: first each run of rows, into its first one.
  constexpr int kRun = 16;
  auto add_rows = [&](int i, int first, int end, int step) {
    Sums total{};
#pragma unroll 4
    for (int row = first; row < end; row += step) total += at(i, row);
    return total;
  };
  for (int task = threadIdx.y; task / N * kRun < blockDim.y; task += blockDim.y) {
    const int i = task % N, first = task / N * kRun;
    at(i, first) = add_rows(i, first, min(first + kRun, blockDim.y), 1);
  }
  __syncthreads();
  for (int i = threadIdx.y; i < N; i += blockDim.y) use(i, add_rows(i, 0, blockDim.y, kRun));
}

// For each lane of the walk: the sums of the distances from `origin(lane)`, and of their squares. A thread
// measures from its own first value, so that neither a large mean nor an outlier costs f32 its digits.
template <class T, int N, Schedule schedule, class Origin>
__device__ __forceinline__ void sum_distances(const Walk<N, schedule>& walk, const T* x, Origin&& origin,
                                              double2* totals) {
  using A = Acc<T>;
  constexpr int kLanes = Walk<N, schedule>::kLanes;
  Vector<A, kLanes> start{};
  if (walk.count > 0)
    start =
        widen(load<kLanes>(schedule == Schedule::Resident ? walk.template kept<T>(0, 0) : x + walk.place));
  A sums[kLanes] = {}, squares[kLanes] = {};
  walk.template each<(schedule == Schedule::Resident                        ? 4
                      : schedule == Schedule::Columns || N * sizeof(T) < 16 ? 8
                                                                            : 4)>(
      [&](int64_t place, int index) { return walk.template read<T>(0, x, place, index); },
      [&](int64_t, int, const Vector<T, N>& vector) {
        const auto values = widen(vector);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const A distance = values[i] - start[i % kLanes];
          sums[i % kLanes] += distance, squares[i % kLanes] += distance * distance;
        }
      });
  const double count = max(walk.count, 0) * (N / kLanes);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const double offset = double(start[i]) - origin(i);
    totals[i] = {sums[i] + count * offset, squares[i] + offset * (2 * double(sums[i]) + count * offset)};
  }
}

template <class A>
struct Moments {
  A mean, var;

  // From the sums of the distances from `origin`, and of their squares.
  template <class Sums, class Share>
  __device__ Moments(A origin, Sums total, Share inverse_count) {
    const auto distance = total.x * inverse_count;
    mean = origin + distance, var = relu(total.y * inverse_count - distance * distance);
  }

  __device__ A inverse_deviation(double eps) const { return rsqrt(var + A(eps)); }
};

}  // namespace tch_ops::norm
