// A depthwise convolution and the layer norm over its channels, as in ConvNeXt, in one launch and without
// rounding between the two. It is for inference at small batches.
//
// Tile:   `Rows` x 2 pixels with all their channels. A thread has one word of each pixel: two halves, or a
//         float. A block has a few tiles.
// Loads:  Each thread its whole window at once, straight into registers. All share the weights' copy.
// Math:   FFMA. The variance is a second sum, of the distances from the mean.
// Shared: All weights as they lie in memory; and the segments' sums for each pixel.
// Bound:  Latency. Beyond one wave, instructions, of which under a third are multiply-adds.
#include "abi/depthwise_layer_norm.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kSegment = kLayerNormSegment, kColumns = kLayerNormColumns;

// Every thread of a tile gets each pixel's mean over the channels. `sums` has a place for each segment.
template <int Pixels>
__device__ __forceinline__ Vector<float, Pixels> mean_over_channels(const LayerNormParams& p,
                                                                    Vector<float, Pixels> terms,
                                                                    Vector<float, Pixels>* sums) {
  const int segments = blockDim.x / kSegment;
  sums += threadIdx.y * segments;
#pragma unroll
  for (float& term : terms.values) term = warp_sum<kSegment>(term);
  if (threadIdx.x % kSegment == 0) sums[threadIdx.x / kSegment] = terms;
  __syncthreads();
  Vector<float, Pixels> means{};
#pragma unroll 4
  for (int segment = 0; segment < segments; ++segment) {
    const auto more = sums[segment];
#pragma unroll
    for (int i = 0; i < Pixels; ++i) means[i] += more[i];
  }
#pragma unroll
  for (float& mean : means.values) mean *= p.inverse_channels;
  return means;
}

template <class T, int Kernel, int Rows>
__global__ __launch_bounds__(kLayerNormThreads,
                             1) void layer_norm_kernel(const __grid_constant__ LayerNormParams p) {
  constexpr int N = 4 / sizeof(T), kVector = 16 / sizeof(T), kLine = 128 / sizeof(T);
  constexpr int kTaps = Kernel * Kernel, kPixels = Rows * kColumns;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  uint32_t sample = blockIdx.x * blockDim.y + threadIdx.y;
  const bool exists = threadIdx.x * N < p.channels && sample < p.tiles;
  const int channel = exists ? threadIdx.x * N : 0;
  const int left = p.tiles_across.divmod(sample) * kColumns, top = p.tiles_down.divmod(sample) * Rows;
  const T* weight = static_cast<const T*>(p.weight);

  // L2 is coherent, so this is right even if the previous kernel still writes them.
  const uint32_t line = blockIdx.x * threads + thread;
  prefetch_if(line < ceil_div(p.channels * kTaps, kLine), weight + int64_t(line) * kLine);
  for (const void* values : {p.bias, p.scale, p.offset})
    prefetch_if(values && line == threadIdx.x, static_cast<const T*>(values) + channel);
  await_previous_kernel();
  let_next_kernel_start();

  // All loads are issued before any value is used.
  auto own = [&](const void* values) {
    return load_if<N>(!!values, static_cast<const T*>(values) + channel);
  };
  const auto bias = own(p.bias), scale = own(p.scale), offset = own(p.offset);
  Vector<T, N> window[Rows + Kernel - 1][kColumns + Kernel - 1];
#pragma unroll
  for (int r = 0; r < Rows + Kernel - 1; ++r) {
    const int y = top + r - p.down.padding, first_x = left - p.across.padding;
    const bool has_row = exists && unsigned(y) < p.down.size;
    const int pixel = (sample * p.down.size + y) * p.across.size + first_x;
    const T* row = settled(static_cast<const T*>(p.x) + (int64_t(pixel) * p.channels + channel));
#pragma unroll
    for (int c = 0; c < kColumns + Kernel - 1; ++c)
      window[r][c] = load_if<N>(has_row & unsigned(first_x + c) < p.across.size, row + c * p.channels);
  }
  // These come last, or ptxas would move the wait for them ahead of the other loads.
  T* staged = reinterpret_cast<T*>(dynamic_shared);
#pragma unroll 4
  for (int i = thread * kVector; i < p.channels * kTaps; i += threads * kVector)
    cp_async<kVector>(staged + i, weight + i);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();

  // An odd number of words lies between two lanes' weights, so they meet in no bank.
  const T* own_weights = staged + channel * kTaps;
  float values[kPixels][N] = {};
#pragma unroll
  for (int i = 0; i < kTaps * N; ++i) {
    const int tap = i / N, c = i % N, place = c * kTaps + tap;
    const float factor = widen(load<N>(own_weights + place / N * N))[place % N];
#pragma unroll
    for (int k = 0; k < kPixels; ++k)
      values[k][c] += factor * widen(window[tap / Kernel + k / kColumns][tap % Kernel + k % kColumns])[c];
  }

  __shared__ Vector<float, kPixels> sums[2][kLayerNormThreads / kSegment];
  auto mean_of = [&](int buffer, auto term) {
    Vector<float, kPixels> terms{};
#pragma unroll
    for (int i = 0; i < kPixels * N; ++i) terms[i / N] += exists ? term(values[i / N][i % N]) : 0;
    return mean_over_channels(p, terms, sums[buffer]);
  };
#pragma unroll
  for (int i = 0; i < kPixels * N; ++i) values[i / N][i % N] += widen(bias)[i % N];
  const auto means = mean_of(0, [](float value) { return value; });
#pragma unroll
  for (int i = 0; i < kPixels * N; ++i) values[i / N][i % N] -= means[i / N];
  const auto variances = mean_of(1, [](float distance) { return distance * distance; });

#pragma unroll
  for (int k = 0; k < kPixels; ++k) {
    const int y = top + k / kColumns, x = left + k % kColumns;
    const uint32_t pixel = (sample * p.down.outputs + y) * p.across.outputs + x;
    const float inverse = rsqrtf(variances[k] + p.eps);
    Vector<float, N> results;
#pragma unroll
    for (int c = 0; c < N; ++c)
      results[c] = values[k][c] * inverse * (p.scale ? widen(scale)[c] : 1) + widen(offset)[c];
    store_if(exists && y < p.down.outputs && x < p.across.outputs,
             static_cast<T*>(p.y) + (pixel * p.channels + channel), narrow<T>(results));
  }
}

template <class T, int Kernel>
Error launch_kernel_size(const LayerNormParams& p, const Target& target) {
  return p.tile_rows == 1 ? launch_grid<layer_norm_kernel<T, Kernel, 1>>(target, p.grid, p)
                          : launch_grid<layer_norm_kernel<T, Kernel, 2>>(target, p.grid, p);
}

template <class T>
Error launch_layer_norm(const LayerNormParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.kernel == 3) return launch_kernel_size<T, 3>(p, target);
    if (p.kernel == 5) return launch_kernel_size<T, 5>(p, target);
    if (p.kernel == 7) return launch_kernel_size<T, 7>(p, target);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_layer_norm, LayerNormParams, launch_layer_norm)

}  // namespace tch_ops::depthwise
