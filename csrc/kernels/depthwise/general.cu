// Depthwise convolution for what no other kernel takes: f64, and sizes beyond their indices or shared memory.
//
// Tile:   A thread has one result in four samples; in wgrad, ten taps of one filter.
// Loads:  Each thread, one element at a time, through L1.
// Math:   FFMA.
// Shared: Only wgrad's accumulators on their way out.
// Bound:  Load instructions: one for each multiply-add.
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kGeneralThreads, kSamples = kGeneralSamples, kTapsAtOnce = kGeneralTaps;

// Calls `visit(tap, pixel)` for each tap that the result meets inside a source of that size.
template <class Visit>
__device__ __forceinline__ void for_each_tap(const Reach& reach, int result, int size, Visit&& visit) {
#pragma unroll 1
  for (int pixel, tap = reach.first_tap(result, pixel); tap < reach.kernel;
       tap += reach.tap_step, pixel += reach.source_step) {
    if (unsigned(pixel) < size) visit(tap, pixel);
  }
}

// A thread has one pixel of one channel in several samples, which share its weights and its index arithmetic.
template <class T>
__global__ __launch_bounds__(kThreads) void general_kernel(const __grid_constant__ GeneralParams params) {
  const Conv& p = params.conv;
  const PairedStart paired(p);
  const Image &source = p.source, &results = p.target;
  const Reach &along_z = params.axes[0], &along_y = params.axes[1], &along_x = params.axes[2];
  const int summed = p.per_target.divisor, channels = p.filters() / summed;
  DigitsOf<uint64_t> index{thread_index()};
  int channel = p.is_nhwc ? index.next(channels) : 0;
  const int own_x = index.next(results.width), own_y = index.next(results.height),
            own_z = index.next(results.depth);
  if (!p.is_nhwc) channel = index.next(channels);
  const int64_t sample = index.rest * kSamples;
  if (sample >= p.batch) return;
  const int samples = min(p.batch - sample, int64_t(kSamples));

  Acc<T> accumulators[kSamples] = {};
  for (int filter = channel * summed; filter < (channel + 1) * summed; ++filter) {
    const T* weights = static_cast<const T*>(p.weight) + int64_t(filter) * p.taps();
    for_each_tap(along_z, own_z, source.depth, [&](int kz, int z) {
      for_each_tap(along_y, own_y, source.height, [&](int ky, int y) {
        for_each_tap(along_x, own_x, source.width, [&](int kx, int x) {
          const Acc<T> weight = widen(weights[(kz * p.y.kernel + ky) * p.x.kernel + kx]);
          const T* pixel = source.at<T>(sample, p.per_source.quotient(filter), y, x, z);
#pragma unroll
          for (int k = 0; k < kSamples; ++k)
            accumulators[k] += weight * widen(pixel[k < samples ? k * source.sample : 0]);
        });
      });
    });
  }
#pragma unroll
  for (int k = 0; k < kSamples; ++k) {
    if (k >= samples) break;
    call_store_ended<T, 1>(p.ending, results.at<T>(sample + k, channel, own_y, own_x, own_z),
                           {affine_of<T>(p.norm, channel)(accumulators[k] + bias_of<T>(p, channel))});
  }
}

// A block has some taps, where the bias counts as the last, of `blockDim.x` channels. Its threads along y
// share the pixels.
template <class T>
__global__ __launch_bounds__(kThreads) void general_wgrad_kernel(const __grid_constant__ Conv p) {
  const PairedStart paired(p);
  const int filters = p.filters();
  Digits block{blockIdx.x};
  const int first_tap = block.next(p.taps() / kTapsAtOnce + 1) * kTapsAtOnce;
  const int filter = block.next(ceil_div(filters, blockDim.x)) * blockDim.x + threadIdx.x;
  int dz[kTapsAtOnce], dy[kTapsAtOnce], dx[kTapsAtOnce];
#pragma unroll
  for (int i = 0; i < kTapsAtOnce; ++i) {
    Digits tap{uint32_t(min(first_tap + i, p.taps() - 1))};
    dx[i] = tap.next(p.x.kernel) * p.x.dilation - p.x.padding;
    dy[i] = tap.next(p.y.kernel) * p.y.dilation - p.y.padding;
    dz[i] = tap.rest * p.z.dilation - p.z.padding;
  }

  Acc<T> accumulators[kTapsAtOnce] = {};
  const uint64_t pixels = p.batch * p.target.depth * p.target.height * p.target.width,
                 share = ceil_div(pixels, p.splits);
  const uint64_t end = filter < filters ? min(pixels, share * (block.rest + 1)) : 0;
  for (uint64_t pixel = share * block.rest + threadIdx.y; pixel < end; pixel += blockDim.y) {
    DigitsOf<uint64_t> index{pixel};
    const int x = index.next(p.target.width), y = index.next(p.target.height), z = index.next(p.target.depth);
    const Acc<T> grad = widen(*p.target.at<T>(index.rest, p.per_target.quotient(filter), y, x, z));
    const T* plane = p.source.at<T>(index.rest, p.per_source.quotient(filter));
#pragma unroll
    for (int i = 0; i < kTapsAtOnce; ++i) {
      const int slice = z * p.z.stride + dz[i], row = y * p.y.stride + dy[i], column = x * p.x.stride + dx[i];
      const bool is_inside = unsigned(slice) < p.source.depth && p.source.has(row, column);
      const Acc<T> value =
          is_inside ? widen(plane[slice * p.source.slice + row * p.source.row + column * p.source.column])
                    : 0;
      accumulators[i] += first_tap + i == p.taps() ? grad : grad * value;
    }
  }

  __shared__ Acc<T> all[kTapsAtOnce][kThreads + 1];
#pragma unroll
  for (int i = 0; i < kTapsAtOnce; ++i) all[i][threadIdx.y * blockDim.x + threadIdx.x] = accumulators[i];
  __syncthreads();
  for (int i = threadIdx.y; i < kTapsAtOnce && first_tap + i <= p.taps() && filter < filters;
       i += blockDim.y) {
    Acc<T> sum = 0;
    for (int y = 0; y < blockDim.y; ++y) sum += all[i][y * blockDim.x + threadIdx.x];
    p.partials_of<Acc<T>>(block.rest, filter)[first_tap + i] = sum;
  }
}

template <class T>
Error launch_general(const GeneralParams& p, const Target& target) {
  if (p.conv.pass == Pass::Wgrad) return launch_grid<general_wgrad_kernel<T>>(target, p.grid, p.conv);
  return launch_grid<general_kernel<T>>(target, p.grid, p);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_general, GeneralParams, launch_general)

}  // namespace tch_ops::depthwise
