// Both passes of batch norm take two sums over each channel, finish them, and then map each element.
// This file has the kernels; forward.cu and backward.cu each give a `Pass` with the formulas:
// what is `given` of a channel, its `sum`, how to `finish` that into the `Constants` of the `map`, and how to
// read those back once `finished`.
#pragma once

#include <cooperative_groups.h>

#include "common/reduce.cuh"
#include "ops/batch_norm/walk.cuh"

namespace tch_ops::batch_norm {

// One value per channel, of the data's type or of its accumulator's. It may be absent.
struct PerChannel {
  void* data;
  int32_t is_wide;

  template <class T>
  __device__ Acc<T> get(int64_t channel, Acc<T> fallback = 0) const {
    if (!data) return fallback;
    return is_wide ? static_cast<const Acc<T>*>(data)[channel] : widen(static_cast<const T*>(data)[channel]);
  }

  template <class T>
  __device__ void set(int64_t channel, Acc<T> value) const {
    if (data && is_wide) static_cast<Acc<T>*>(data)[channel] = value;
    if (data && !is_wide) static_cast<T*>(data)[channel] = T(value);
  }
};

// y = (x - mean) * scale + bias. The backward pass repeats it bit for bit, to find where the ReLU passed.
template <class A>
struct Line {
  A mean, scale, bias;

  __device__ A operator()(A x) const { return fma(x - mean, scale, bias); }
};

struct Normalisation {
  PerChannel weight, bias, mean, var;
  double eps, ceiling;  // the ReLU's, or NaN, which no value reaches

  template <class A>
  __device__ A inverse_deviation(A variance) const {
    return rsqrt(variance + A(eps));
  }

  template <class T>
  __device__ Line<Acc<T>> line(int64_t channel) const {
    return {mean.get<T>(channel), weight.get<T>(channel, 1) * inverse_deviation(var.get<T>(channel)),
            bias.get<T>(channel)};
  }
};

constexpr int kPlaneThreads = 512, kColumnThreads = 256, kResidentThreads = 256;

__device__ inline void operator+=(double2& sum, double2 more) { sum.x += more.x, sum.y += more.y; }

// Every thread gets the block's sum. Calls that follow each other alternate `turn`, and so need no second
// barrier.
__device__ inline double2 block_sum(double2 sum, int turn = 0) {
  __shared__ double2 warps[2][kPlaneThreads / 32];
  sum = {warp_sum(sum.x), warp_sum(sum.y)};
  if (threadIdx.x % 32 == 0) warps[turn][threadIdx.x / 32] = sum;
  __syncthreads();
  sum = threadIdx.x % 16 < blockDim.x / 32 ? warps[turn][threadIdx.x % 16] : double2{};
  return {warp_sum<16>(sum.x), warp_sum<16>(sum.y)};
}

// With both `sums` and `maps`, a block has a whole channel, and reads it the second time from its cache.
// A launch that only maps runs backwards, from the data that L2 still holds.
template <class Pass, int N>
__global__ __launch_bounds__(kPlaneThreads, 2) void planes_kernel(const __grid_constant__ Pass pass,
                                                                  bool sums, bool maps) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  const Walk<N, Mode::Planes> walk(s, {sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x}, !sums);
  const int64_t channel = walk.first_column;
  typename Pass::Constants constants;
  if (sums) {
    const auto given = pass.given(channel);
    double2 total;
    pass.sum(walk, &given, &total);
    total = block_sum(total);
    if (threadIdx.x == 0 && s.partials) s.partials[walk.part * s.channels + channel] = total;
    if (!s.partials) constants = pass.finish(channel, given, total, threadIdx.x == 0);
  } else {
    constants = pass.finished(channel);
  }
  if (maps) pass.map(walk, &constants);
}

// This thread's share of a channel's partial sums, which `threads` share.
__device__ inline double2 sum_partials(const Split& s, int64_t channel, int thread, int threads) {
  const int per_part = s.by_columns ? s.inner : 1;
  double2 sum{};
#pragma unroll 4
  for (int i = thread; i < s.parts * per_part; i += threads)
    sum += s.partials[(i / per_part * s.channels + channel) * per_part + i % per_part];
  return sum;
}

// With both `sums` and `maps`, all blocks run together, and between the two each whole warp finishes some
// channels. That spares the host two launches. The map runs backwards, from the data that L2 still holds.
template <class Pass, int N>
__global__ __launch_bounds__(kColumnThreads, 2) void columns_kernel(const __grid_constant__ Pass pass,
                                                                    bool sums, bool maps) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (sums) {
    const Walk<N, Mode::Columns> walk(s, {blockIdx.x}, false);
    typename Pass::Given given[N];
    double2 own[N];
#pragma unroll
    for (int i = 0; i < N; ++i) given[i] = pass.given(walk.channel(s, i));
    pass.sum(walk, given, own);
    __shared__ double2 all[N][kColumnThreads];
#pragma unroll
    for (int i = 0; i < N; ++i) all[i][thread] = own[i];
    __syncthreads();
    for (int i = threadIdx.y; i < N && walk.first_column < s.columns(); i += blockDim.y) {
      double2 total{};
      for (int row = 0; row < blockDim.y; ++row) total += all[i][row * blockDim.x + threadIdx.x];
      s.partials[walk.part * s.columns() + walk.first_column + i] = total;
    }
  }
  if (!maps) return;
  if (sums) {
    const int warp = thread / 32, warps = blockDim.x * blockDim.y / 32;
    cooperative_groups::this_grid().sync();
    for (int channel = warp * gridDim.x + blockIdx.x; warp < warps && channel < s.channels;
         channel += warps * gridDim.x) {
      const auto given = pass.given(channel);
      const double2 sum = sum_partials(s, channel, thread % 32, 32);
      pass.finish(channel, given, {warp_sum(sum.x), warp_sum(sum.y)}, thread % 32 == 0);
    }
    cooperative_groups::this_grid().sync();
  }
  const Walk<N, Mode::Columns> walk(s, {sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x}, true);
  typename Pass::Constants constants[N];
#pragma unroll
  for (int i = 0; i < N; ++i) constants[i] = pass.finished(walk.channel(s, i));
  pass.map(walk, constants);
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

// Reads the data once. A channel's parts wait for each other, so with several all blocks must be running
// together. They take the parts in order, and there are at least as many blocks as a channel has parts. A
// load queues behind the other blocks' data, so nothing but the partial sums is read between the two halves.
template <class Pass, int N>
__global__ __launch_bounds__(kResidentThreads, 2) void resident_kernel(const __grid_constant__ Pass pass) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  for (uint32_t task = blockIdx.x; task < s.channels * s.parts; task += gridDim.x) {
    const Walk<N, Mode::Resident> walk(s, {task}, false);
    const int64_t channel = walk.first_column;
    pass.keep(walk);
    commit_copies();
    const auto given = pass.given(channel);
    await_copies<0>();
    double2 total;
    pass.sum(walk, &given, &total);
    total = block_sum(total);
    if (s.parts > 1) {
      double2* partials = s.partials + channel * s.parts;
      if (threadIdx.x == 0) publish(partials[walk.part].x, total.x), publish(partials[walk.part].y, total.y);
      total = {};
      for (int part = threadIdx.x; part < s.parts; part += blockDim.x) total += receive(partials[part]);
      total = block_sum(total, 1);
    }
    const auto constants = pass.finish(channel, given, total, threadIdx.x == 0 && walk.part == 0);
    pass.map(walk, &constants);
  }
}

// A block adds up the partial sums of one channel.
template <class Pass>
__global__ void finish_kernel(const __grid_constant__ Pass pass) {
  await_previous_kernel();
  const auto given = pass.given(blockIdx.x);
  const double2 sum = sum_partials(pass.p.split, blockIdx.x, threadIdx.x, blockDim.x);
  pass.finish(blockIdx.x, given, block_sum(sum), threadIdx.x == 0);
}

template <class Pass>
Error launch_finish(const Pass& pass, const Target& target) {
  const Split& s = pass.p.split;
  // With one column to a channel, a warp adds in the order of `columns_kernel`.
  const int64_t threads = s.by_columns && s.inner == 1 ? 32 : s.parts * (s.by_columns ? s.inner : 1);
  return launch<finish_kernel<Pass>>(target, s.channels, std::min<int64_t>(288, round_up(threads, 32)), 0,
                                     pass);
}

// `run(sums, maps)` launches a kernel that cannot finish its partial sums.
template <class Pass, class Run>
Error launch_in_steps(const Pass& pass, bool sums, bool maps, const Target& target, Run&& run) {
  if (!sums || !pass.p.split.partials) return run(sums, maps);
  if (Error error = run(true, false)) return error;
  if (Error error = launch_finish(pass, target)) return error;
  return maps ? run(false, true) : nullptr;
}

template <int N, class Pass>
Error launch_columns(const Pass& pass, bool sums, bool maps, const Target& target) {
  constexpr auto kKernel = columns_kernel<Pass, N>;
  const Split& s = pass.p.split;
  const int64_t packs = s.columns() / N, across = ceil_div(packs, 32), width = ceil_div(packs, across),
                blocks = across * s.parts;
  const dim3 threads(width, kColumnThreads / width);
  if (sums && maps && s.inner == 1 && blocks <= resident_blocks<kKernel>(target, threads.x * threads.y, 0))
    return launch<kKernel, Start::Together>(target, blocks, threads, 0, pass, true, true);
  return launch_in_steps(pass, sums, maps, target, [&](bool sums, bool maps) {
    return launch<kKernel>(target, blocks, threads, 0, pass, sums, maps);
  });
}

template <class T, int N, class Pass>
Error launch_planes(const Pass& pass, bool sums, bool maps, const Target& target) {
  const Split& s = pass.p.split;
  const int64_t tasks = s.channels * s.parts;
  [[maybe_unused]] const size_t shared = Pass::kKept * s.share(N) * N * sizeof(T);
  if constexpr (N > 1) {
    if (sums && maps && (s.parts == 1 || s.may_wait) && tasks <= INT32_MAX) {
      constexpr auto kKernel = resident_kernel<Pass, N>;
      const int threads = std::min<int64_t>(shared > 56 * 1024 ? kResidentThreads : kResidentThreads / 2,
                                            round_up(ceil_div(s.share(N), 4), 32));
      if (const int64_t room = resident_blocks<kKernel>(target, threads, shared); room >= s.parts) {
        if (s.parts == 1) return launch<kKernel>(target, tasks, threads, shared, pass);
        return launch<kKernel, Start::Together>(target, std::min(tasks, room / s.parts * s.parts), threads,
                                                shared, pass);
      }
    }
  }
  const int threads =
      std::min<int64_t>(kPlaneThreads, round_up(ceil_div(s.outer * s.inner / N, 4 * s.parts), 32));
  return launch_in_steps(pass, sums, maps, target, [&](bool sums, bool maps) {
    return launch<planes_kernel<Pass, N>>(target, tasks, threads, 0, pass, sums, maps);
  });
}

// `tensors` are all that have the data's shape.
template <class T, class Pass>
Error launch_pass(const Pass& pass, bool sums, bool maps, std::initializer_list<const void*> tensors,
                  const Target& target) {
  const Split& s = pass.p.split;
  return with_widest_pack<T>(alignment_of<T>(tensors, s.by_columns ? s.columns() : s.inner), [&](auto n) {
    return s.by_columns ? launch_columns<n()>(pass, sums, maps, target)
                        : launch_planes<T, n()>(pass, sums, maps, target);
  });
}

}  // namespace tch_ops::batch_norm
