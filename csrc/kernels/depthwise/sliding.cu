// The wgrad of large depthwise kernels at stride 1, in f32 and NCHW: a correlation of the input with the
// output's gradient.
//
// Tile:   Up to 32 x 32 pixels of the gradient in one channel, in one or more samples.
// Loads:  All threads stage the window, by cp.async.
// Math:   FFMA. A thread has eight neighbouring accumulators, and slides along the window's rows.
// Shared: The windows, and the gradient's tiles, up to 96 KB.
// Bound:  FFMA: 64 for each four vector loads from shared memory.
#include "common/reduce.cuh"
#include "kernels/depthwise/staging.cuh"

namespace tch_ops::depthwise {
namespace {

using Tiling = SlidingTiling;

// accumulators[i] += Σ factors[k] * values[i + k], for k below `count`
__device__ __forceinline__ void correlate(float (&accumulators)[kRun], const float* values,
                                          const float* factors, int count) {
  Vector<float, kRun> low = load<kRun>(values);
  auto step = [&](int start, int taps) {
    const auto high = load<kRun>(values + start + kRun), w = load<kRun>(factors + start);
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      if (k >= taps) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        accumulators[i] += w[k] * (i + k < kRun ? low[i + k] : high[i + k - kRun]);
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

  __device__ Task(const Conv& p, const Tiling& t, Digits index) {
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

__global__ __launch_bounds__(kSlidingThreads, 2) void sliding_wgrad_kernel(const __grid_constant__ Conv p,
                                                                           const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  float *grads = reinterpret_cast<float*>(dynamic_shared), *tile = grads + t.planes * t.grads.plane_pitch;
  const Place own(t);
  const bool active = own.slice < t.slices && own.row < p.y.kernel;
  const Share share(t.tasks, block.rest, p.splits);
  float totals[kRun] = {}, bias = 0;
#pragma unroll 1
  for (uint32_t index = share.first; index < share.end; ++index) {
    const Task task(p, t, {index});
    if (index == share.first || t.tiles_across * t.tiles_down > 1) {
      clear_stage(t.grads, grads, t.planes, threadIdx.x, blockDim.x);
      clear_stage(t.window, tile, t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    const int top = task.top - p.y.padding;
    copy_stage(t.grads, grads, p.target, task.sample, task.planes, channel, task.top, task.left, threadIdx.x,
               blockDim.x);
    copy_stage(t.window, tile, p.source, task.sample, task.planes, channel, top, task.left - p.x.padding,
               threadIdx.x, blockDim.x);
    await_stage();
    __syncthreads();
    for (int i = threadIdx.x; i < task.planes * t.grads.plane_pitch; i += blockDim.x) bias += grads[i];

    const int first_row = top + own.row / 8 * 8, width = min(t.width, p.target.width - task.left);
    const int end = min(min(t.height, p.target.height - task.top), p.source.height - first_row);
    float accumulators[kRun] = {};
#pragma unroll 1
    for (int plane = 0; active && plane < task.planes; ++plane) {
      const float* values = tile + plane * t.window.plane_pitch + own.row * t.window.pitch + own.column;
#pragma unroll 1
      for (int y = max(0, -first_row - 7) + own.slice; y < end; y += t.slices) {
        correlate(accumulators, values + y * t.window.pitch,
                  grads + plane * t.grads.plane_pitch + y * t.grads.pitch, width);
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) totals[i] += accumulators[i];
    __syncthreads();
  }

  float *all = reinterpret_cast<float*>(dynamic_shared),
        *partials = p.partials_of<float>(block.rest, channel);
#pragma unroll
  for (int i = 0; i < kRun; ++i) all[i * blockDim.x + threadIdx.x] = totals[i];
  __syncthreads();
  for (int i = 0; active && own.slice == 0 && i < min(kRun, p.x.kernel - own.column); ++i) {
    float sum = 0;
    for (int slice = 0; slice < t.slices; ++slice)
      sum += all[i * blockDim.x + slice * 8 * t.runs * t.row_groups + threadIdx.x];
    partials[own.row * p.x.kernel + own.column + i] = sum;
  }
  bias = block_sum(bias, all);
  if (threadIdx.x == 0) partials[p.taps()] = bias;
}

template <class T>
Error launch_sliding(const SlidingParams& p, const Target& target) {
  if (!std::is_same_v<T, float> || p.conv.pass != Pass::Wgrad) return no_instantiation();
  return launch_grid<sliding_wgrad_kernel>(target, p.grid, p.conv, p.tiling);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_sliding, SlidingParams, launch_sliding)

}  // namespace tch_ops::depthwise
