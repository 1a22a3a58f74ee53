// Both passes of batch norm take two sums over each channel, finish them, and then map each element. This
// file has a kernel for each `Schedule` of abi/norm.h. forward.cu and backward.cu each give a `Pass` with the
// formulas: what is `given` of a channel, its `sum`, how to `finish` that into the `Constants` of the `map`,
// how to read those back once `finished`, and what a launch without sums does `after_map`. It also names the
// tensors to `keep` in shared memory, or to `prefetch_start` while it waits for a channel's numbers.
//
// Tile:   One split of one channel; or by columns, up to 32 vectors of every `splits`-th group of rows.
// Loads:  Each thread its own vectors, four to eight ahead. A resident block copies its split by cp.async.
// Math:   f32 within a thread, and f64 between threads.
// Shared: A resident block's split, up to 98 KB. Otherwise the threads' sums, and each column's numbers.
// Bound:  Memory. A resident block reads its data once; the others read it twice, the second time partly from
//         L2.
#pragma once

#include <cooperative_groups.h>

#include "common/partial_sums.cuh"
#include "epilogue/activation.cuh"
#include "kernels/norm/statistics.cuh"
#include "ptx/cluster.cuh"

namespace tch_ops::norm {

template <class T>
__device__ Acc<T> inverse_deviation_of(const Normalisation& norm, int64_t channel) {
  const Acc<T> stored = get<T>(norm.var, channel);
  return norm.is_inverted ? stored : rsqrt(stored + Acc<T>(norm.eps));
}

template <class T>
__device__ Line<Acc<T>> line_of(const Normalisation& norm, int64_t channel) {
  return {get<T>(norm.mean, channel),
          get<T>(norm.weight, channel, 1) * inverse_deviation_of<T>(norm, channel),
          get<T>(norm.bias, channel)};
}

__device__ inline double2* partials_of(const Tiling& s) { return static_cast<double2*>(s.partials); }

// Every thread gets the block's sum. Calls that follow each other alternate `buffer`, and so need no second
// barrier.
__device__ inline double2 block_sum(double2 sum, int buffer = 0) {
  __shared__ double2 warps[2][kNchwThreads / 32];
  sum = {warp_sum(sum.x), warp_sum(sum.y)};
  if (threadIdx.x % 32 == 0) warps[buffer][threadIdx.x / 32] = sum;
  __syncthreads();
  sum = threadIdx.x % 16 < blockDim.x / 32 ? warps[buffer][threadIdx.x % 16] : double2{};
  return {warp_sum<16>(sum.x), warp_sum<16>(sum.y)};
}

// With both `sums` and `maps`, a block has a whole channel, and reads it the second time from its cache.
// A launch that only maps runs backwards, from the data that L2 still holds.
template <class Pass, int N>
__global__ __launch_bounds__(kNchwThreads, 2) void nchw_kernel(const __grid_constant__ Pass pass, bool sums,
                                                               bool maps) {
  await_previous_kernel();
  const Tiling& s = pass.p.tiling;
  const Walk<N, Schedule::Nchw> walk(s, {sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x});
  const int64_t channel = walk.first_column;
  typename Pass::Constants constants;
  if (sums) {
    const auto given = pass.given(channel);
    double2 total;
    pass.sum(walk, &given, &total);
    total = block_sum(total);
    if (threadIdx.x == 0 && s.partials) partials_of(s)[walk.split * s.channels + channel] = total;
    if (!s.partials) constants = pass.finish(channel, given, total, threadIdx.x == 0);
  } else {
    constants = pass.finished(channel);
  }
  if (maps) pass.map(walk, &constants);
  if (!sums) pass.after_map();
}

// The second stage of a channel's sums, for common/partial_sums.cuh. By columns, each of its columns has
// some.
template <class Pass>
struct ChannelSums {
  using Params = Pass;
  const Pass& pass;
  int64_t channel;
  int per_split, count;

  __device__ ChannelSums(const Pass& pass, int64_t channel)
      : pass(pass),
        channel(channel),
        per_split(pass.p.tiling.by_columns() ? pass.p.tiling.inner : 1),
        count(channel < pass.p.tiling.channels ? pass.p.tiling.splits * per_split : 0) {}

  __device__ Vector<double, 2> load(int i) const {
    const Tiling& s = pass.p.tiling;
    const double2 sums = partials_of(s)[(i / per_split * s.channels + channel) * per_split + i % per_split];
    return {sums.x, sums.y};
  }

  __device__ void store(const Vector<double, 2>& total) const {
    pass.finish(channel, pass.given(channel), {total[0], total[1]}, true);
  }
};

// Adds the totals of a cluster's blocks, in the same order in each. A `cluster_sync` must follow before the
// block ends.
template <int N>
__device__ double2 sum_over_cluster(double2 total, int blocks) {
  __shared__ double2 totals[N][32];
  double2* own = &totals[threadIdx.y % N][threadIdx.x];
  if (threadIdx.y < N) *own = total;
  cluster_sync();
  total = {};
#pragma unroll
  for (int rank = 0; rank < kMaxNormCluster; ++rank) {
    if (threadIdx.y < N && rank < blocks) total += *in_block(own, rank);
  }
  return total;
}

// All blocks run together, and each whole warp finishes some channels.
template <class Pass>
__device__ __forceinline__ void finish_across_grid(const Pass& pass) {
  const Tiling& s = pass.p.tiling;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int warp = thread / 32, warps = blockDim.x * blockDim.y / 32;
  cooperative_groups::this_grid().sync();
  for (int channel = warp * gridDim.x + blockIdx.x; warp < warps && channel < s.channels;
       channel += warps * gridDim.x) {
    const auto given = pass.given(channel);
    double2 sum{};
#pragma unroll 4
    for (int split = thread % 32; split < s.splits; split += 32)
      sum += partials_of(s)[split * s.channels + channel];
    pass.finish(channel, given, {warp_sum(sum.x), warp_sum(sum.y)}, thread % 32 == 0);
  }
  cooperative_groups::this_grid().sync();
}

// With both `sums` and `maps`, a channel is one column, and a block, a cluster or the grid finishes the sums
// between the two. The map runs backwards, from the data that L2 still holds.
//
// Each of the block's columns has an *owner* in its first N rows, which reads and works out that column's
// numbers for all. A thread that did so for its own N would wait for N times as many loads in turn.
template <class Pass, int N>
__global__ __launch_bounds__(kColumnThreads, 2) void columns_kernel(const __grid_constant__ Pass pass,
                                                                    bool sums, bool maps) {
  __shared__ typename Pass::Given givens[N][32];
  __shared__ typename Pass::Constants finished[N][32];
  const Tiling& s = pass.p.tiling;
  Walk<N, Schedule::Columns> walk(s, {sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x});
  const int x = threadIdx.x, y = threadIdx.y;
  const bool owns = y < N, is_present = walk.first_column < s.columns();
  const bool is_clustered = s.schedule == Schedule::WholeColumns && s.splits > 1;
  auto take = [&](auto& own, const auto& shared) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = shared[i][x];
  };
  if (!sums) walk.reverse();
  await_previous_kernel();
  pass.prefetch_start(walk);

  if (sums) {
    if (owns) givens[y][x] = pass.given(walk.channel(s, y));
    typename Pass::Given given[N];
    take(given, givens);
    double2 own[N], total;
    pass.sum(walk, given, own);
    sum_over_rows<N>(own, [&](int, double2 sum) { total = sum; });
    if (is_clustered) total = sum_over_cluster<N>(total, s.splits);
    if (owns && s.partials && is_present)
      partials_of(s)[walk.split * s.columns() + walk.first_column + y] = total;
    if (owns && !s.partials)
      finished[y][x] = pass.finish(walk.first_column + y, givens[y][x], total, is_present && walk.split == 0);
    if (!maps) return;
    if (s.partials) finish_across_grid(pass);
    // Made anew, which frees its registers for the sums.
    walk = {s, {settled(blockIdx.x)}};
    walk.reverse();
  }
  if (owns && (!sums || s.partials)) finished[y][x] = pass.finished(walk.channel(s, y));
  typename Pass::Constants constants[N];
  take(constants, finished);
  pass.map(walk, constants);
  if (is_clustered) cluster_sync();
  if (!sums) pass.after_map();
}

// A sum travels between running blocks as its inverted bits, so that zero can mean "not yet".
__device__ inline void publish(double& place, double value) {
  *reinterpret_cast<volatile uint64_t*>(&place) = max(~uint64_t(__double_as_longlong(value)), uint64_t(1));
}

__device__ inline double2 receive(const double2& place) {
  const auto* words = reinterpret_cast<const volatile uint64_t*>(&place);
  uint64_t x, y;
  do x = words[0], y = words[1];
  while (x == 0 || y == 0);
  return {__longlong_as_double(~x), __longlong_as_double(~y)};
}

// Reads the data once. A channel's splits wait for each other, so with several all blocks must be running
// together. They take the splits in order, and there are at least as many blocks as a channel has splits. A
// load queues behind the other blocks' data, so nothing but the partial sums is read between the two halves.
template <class Pass, int N>
__global__ __launch_bounds__(kResidentThreads, 2) void resident_kernel(const __grid_constant__ Pass pass) {
  await_previous_kernel();
  const Tiling& s = pass.p.tiling;
  for (uint32_t task = blockIdx.x; task < s.channels * s.splits; task += gridDim.x) {
    const Walk<N, Schedule::Resident> walk(s, {task});
    const int64_t channel = walk.first_column;
    pass.keep(walk);
    cp_async_commit();
    const auto given = pass.given(channel);
    cp_async_wait<0>();
    double2 total;
    pass.sum(walk, &given, &total);
    total = block_sum(total);
    if (s.splits > 1) {
      double2* partials = partials_of(s) + channel * s.splits;
      if (threadIdx.x == 0)
        publish(partials[walk.split].x, total.x), publish(partials[walk.split].y, total.y);
      total = {};
      for (int split = threadIdx.x; split < s.splits; split += blockDim.x) total += receive(partials[split]);
      total = block_sum(total, 1);
    }
    const auto constants = pass.finish(channel, given, total, threadIdx.x == 0 && walk.split == 0);
    pass.map(walk, &constants);
  }
}

template <class T, int N, class Pass>
Error launch_schedule(const Pass& pass, bool sums, bool maps, const Target& target) {
  const Tiling& s = pass.p.tiling;
  if (s.schedule == Schedule::CooperativeColumns)
    return launch_grid<columns_kernel<Pass, N>, Start::Cooperative>(target, s.grid, pass, true, true);
  if (s.schedule == Schedule::WholeColumns) {
    return launch_clusters<columns_kernel<Pass, N>>(
        target, s.splits, s.grid.blocks, dim3(s.grid.threads[0], s.grid.threads[1]), 0, pass, true, true);
  }
  if (s.schedule == Schedule::Resident) {
    if constexpr (N > 1) {
      constexpr auto kKernel = resident_kernel<Pass, N>;
      if (s.splits == 1) return launch_grid<kKernel>(target, s.grid, pass);
      Grid grid = s.grid;
      const int room = instantiation<kKernel>.resident_blocks(target, grid.threads[0], grid.shared_bytes);
      grid.blocks = std::min<int64_t>(grid.blocks, std::max(room / s.splits, 1) * s.splits);
      return launch_grid<kKernel, Start::Cooperative>(target, grid, pass);
    }
    return no_instantiation();
  }
  auto run = [&](bool sums, bool maps) {
    return s.by_columns() ? launch_grid<columns_kernel<Pass, N>>(target, s.grid, pass, sums, maps)
                          : launch_grid<nchw_kernel<Pass, N>>(target, s.grid, pass, sums, maps);
  };
  if (!s.partials) return run(sums, maps);
  if (Error error = run(true, false)) return error;
  if (Error error = launch_partial_sums<ChannelSums<Pass>>(pass, s.channels, s.sharers, target,
                                                           maps ? Beside::Next : Beside::Neither))
    return error;
  return maps ? run(false, true) : nullptr;
}

template <class T, class Pass>
Error launch_pass(const Pass& pass, bool sums, bool maps, const Target& target) {
  return with_vector<T>(pass.p.tiling.vector,
                        [&](auto n) { return launch_schedule<T, n()>(pass, sums, maps, target); });
}

}  // namespace tch_ops::norm
