// Any other kernel at stride 1 in f32. A thread has eight neighbouring sums, and slides along rows in shared
// memory. The weight gradient is the same correlation, with the output's gradient in the weights' place.
#include "common/reduce.cuh"
#include "ops/depthwise/staging.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kTile = 32, kRun = 8, kMostThreads = 512, kMostShared = 96 * 1024;

struct Tiling {
  Stage window, factors;
  int height, width, planes, tiles_across, tiles_down, parts;
  // The sums that the threads share: the tile's pixels, or the taps. Eight rows at a time go to neighbouring
  // lanes.
  int runs, row_groups;
  uint32_t tasks;
};

// sums[i] += Σ factors[k] * values[i + k], for k below `count`
__device__ __forceinline__ void correlate(float (&sums)[kRun], const float* values, const float* factors,
                                          int count) {
  Pack<float, kRun> low = load<kRun>(values);
  auto step = [&](int start, int taps) {
    const auto high = load<kRun>(values + start + kRun), w = load<kRun>(factors + start);
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      if (k >= taps) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] += w[k] * (i + k < kRun ? low[i + k] : high[i + k - kRun]);
    }
    low = high;
  };
  int start = 0;
#pragma unroll 1
  for (; start + 2 * kRun <= count; start += 2 * kRun) step(start, kRun), step(start + kRun, kRun);
  if (start + kRun <= count) step(start, kRun), start += kRun;
  if (start < count) step(start, count - start);
}

struct Task {
  int64_t sample;
  int planes, top, left;

  __device__ Task(const Params& p, const Tiling& t, Digits index) {
    left = index.next(t.tiles_across) * t.width, top = index.next(t.tiles_down) * t.height;
    sample = int64_t(index.rest) * t.planes, planes = min(p.batch - sample, int64_t(t.planes));
  }
};

struct Place {
  int row, column, slice;

  __device__ explicit Place(const Tiling& t) {
    Digits thread{threadIdx.x};
    row = thread.next(8), column = thread.next(t.runs) * kRun, row += thread.next(t.row_groups) * 8,
    slice = thread.rest;
  }
};

__global__ __launch_bounds__(kMostThreads, 2) void large_kernel(const __grid_constant__ Params p,
                                                                const __grid_constant__ Tiling t) {
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  const Task task(p, t, block);
  float *weights = reinterpret_cast<float*>(dynamic_shared), *tile = weights + t.factors.plane_pitch;
  t.window.clear(tile, task.planes, threadIdx.x, blockDim.x);
  __syncthreads();
  const int top = task.top - p.padding(p.y);
  t.window.copy(tile, p.source, task.sample, task.planes, channel, top, task.left - p.padding(p.x),
                threadIdx.x, blockDim.x);
#pragma unroll 4
  for (int tap = threadIdx.x; tap < p.taps(); tap += blockDim.x) {
    weights[tap / p.x.kernel * t.factors.pitch + tap % p.x.kernel] = p.flipped_weight<float>(channel, tap);
  }
  const float bias = p.bias_of<float>(channel);
  await_stage();
  __syncthreads();

  const Place own(t);
  const int y = task.top + own.row, x = task.left + own.column;
  if (own.slice >= task.planes || !p.target.has(y, x)) return;
  float sums[kRun] = {};
  const float* values = tile + own.slice * t.window.plane_pitch + own.row * t.window.pitch + own.column;
  // Rows in the padding are skipped, by all eight rows together so that they keep sharing their weights.
  const int first_row = top + own.row / 8 * 8;
#pragma unroll 1
  for (int ky = max(0, -first_row - 7); ky < min(p.y.kernel, p.source.height - first_row); ++ky) {
    correlate(sums, values + ky * t.window.pitch, weights + ky * t.factors.pitch, p.x.kernel);
  }
  float* result = p.target.at<float>(task.sample + own.slice, channel, y, x);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (x + i < p.target.width) result[i * p.target.column] = sums[i] + bias;
  }
}

__global__ __launch_bounds__(kMostThreads, 2) void large_weights_kernel(const __grid_constant__ Params p,
                                                                        const __grid_constant__ Tiling t,
                                                                        int slices) {
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  float *grads = reinterpret_cast<float*>(dynamic_shared), *tile = grads + t.planes * t.factors.plane_pitch;
  const Place own(t);
  const bool active = own.slice < slices && own.row < p.y.kernel;
  const Share share(t.tasks, block.rest, t.parts);
  float totals[kRun] = {}, bias = 0;
#pragma unroll 1
  for (uint32_t index = share.first; index < share.end; ++index) {
    const Task task(p, t, {index});
    if (index == share.first || t.tiles_across * t.tiles_down > 1) {
      t.factors.clear(grads, t.planes, threadIdx.x, blockDim.x);
      t.window.clear(tile, t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    const int top = task.top - p.y.padding;
    t.factors.copy(grads, p.target, task.sample, task.planes, channel, task.top, task.left, threadIdx.x,
                   blockDim.x);
    t.window.copy(tile, p.source, task.sample, task.planes, channel, top, task.left - p.x.padding,
                  threadIdx.x, blockDim.x);
    await_stage();
    __syncthreads();
    for (int i = threadIdx.x; i < task.planes * t.factors.plane_pitch; i += blockDim.x) bias += grads[i];

    const int first_row = top + own.row / 8 * 8, width = min(t.width, p.target.width - task.left);
    const int end = min(min(t.height, p.target.height - task.top), p.source.height - first_row);
    float sums[kRun] = {};
#pragma unroll 1
    for (int plane = 0; active && plane < task.planes; ++plane) {
      const float* values = tile + plane * t.window.plane_pitch + own.row * t.window.pitch + own.column;
#pragma unroll 1
      for (int y = max(0, -first_row - 7) + own.slice; y < end; y += slices) {
        correlate(sums, values + y * t.window.pitch,
                  grads + plane * t.factors.plane_pitch + y * t.factors.pitch, width);
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) totals[i] += sums[i];
    __syncthreads();
  }

  float *all = reinterpret_cast<float*>(dynamic_shared),
        *partials = p.partials_of<float>(block.rest, channel);
#pragma unroll
  for (int i = 0; i < kRun; ++i) all[i * blockDim.x + threadIdx.x] = totals[i];
  __syncthreads();
  for (int i = 0; active && own.slice == 0 && i < min(kRun, p.x.kernel - own.column); ++i) {
    float sum = 0;
    for (int slice = 0; slice < slices; ++slice)
      sum += all[i * blockDim.x + slice * 8 * t.runs * t.row_groups + threadIdx.x];
    partials[own.row * p.x.kernel + own.column + i] = sum;
  }
  bias = block_sum(bias, all);
  if (threadIdx.x == 0) partials[p.taps()] = bias;
}

}  // namespace

Attempt try_large(const Params& p, const Target& target, int& parts) {
  const Image& results = p.target;
  const bool for_weights = p.pass == Pass::WeightGradient;
  if (std::max(p.y.kernel, p.x.kernel) > 256) return {};
  Tiling t{};
  t.height = round_up(even_piece(results.height, kTile), 8),
  t.width = round_up(even_piece(results.width, kTile), kRun);
  t.tiles_down = ceil_div(results.height, t.height), t.tiles_across = ceil_div(results.width, t.width);
  const int kernel_width = round_up(p.x.kernel, kRun), columns = t.width + kernel_width,
            rows = t.height + p.y.kernel - 1;
  // An odd number of packs keeps eight rows on different banks.
  t.window = {rows, columns, columns + 4, rows * (columns + 4),
              results.column == 1 ? p.source.pack<float>(p.padding(p.x)) : 1};
  t.factors = for_weights ? Stage{t.height, t.width, t.width, t.height * t.width, p.target.pack<float>()}
                          : Stage{0, 0, kernel_width, p.y.kernel * kernel_width};
  t.runs = (for_weights ? kernel_width : t.width) / kRun,
  t.row_groups = ceil_div(for_weights ? p.y.kernel : t.height, 8);
  const int sharers = 8 * t.runs * t.row_groups, slices = std::max(1, (for_weights ? 256 : 128) / sharers);
  t.planes = even_piece(p.batch, for_weights ? kTile * kTile / (t.height * t.width) : slices);
  t.planes = std::clamp(kMostShared / 8 / t.window.plane_pitch, 1, t.planes);

  const int64_t tasks = ceil_div(p.batch, t.planes) * t.tiles_across * t.tiles_down;
  const int threads = round_up(sharers * (for_weights ? slices : t.planes), 32);
  const size_t shared = sizeof(float) * std::max(t.planes * t.window.plane_pitch +
                                                     (for_weights ? t.planes : 1) * t.factors.plane_pitch,
                                                 kRun * threads);
  if (threads > kMostThreads || shared > kMostShared || tasks * p.channels > INT32_MAX) return {};
  t.tasks = tasks;
  if (!for_weights) return launch<large_kernel>(target, tasks * p.channels, threads, shared, p, t);
  parts = t.parts = p.parts(tasks, p.channels, kProcessors * (2 * kMostThreads / threads), 4);
  return launch<large_weights_kernel>(target, int64_t(p.channels) * parts, threads, shared, p, t, slices);
}

}  // namespace tch_ops::depthwise
