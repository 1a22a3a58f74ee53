// Depthwise convolution for any geometry, multiplier, layout and type.
//
// Tile:   A thread has one result in four samples; in wgrad, ten taps of one filter.
// Loads:  Each thread, one element at a time, through L1.
// Math:   FFMA.
// Shared: Only wgrad's accumulators on their way out.
// Bound:  Load instructions: one for each multiply-add.
#include "common/window.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kGeneralThreads, kSamples = kGeneralSamples, kTapsAtOnce = kGeneralTaps;

// A thread has one pixel of one channel in several samples, which share its weights and its index arithmetic.
template <class T>
__global__ __launch_bounds__(kThreads) void general_kernel(const __grid_constant__ Conv p, Period down,
                                                           Period across) {
  const PairedStart paired(p);
  const Image &source = p.source, &results = p.target;
  const int channels = p.is_dgrad() ? p.channels : p.channels * p.multiplier;
  DigitsOf<uint64_t> index{thread_index()};
  int channel = p.is_nhwc ? index.next(channels) : 0;
  const int x = index.next(results.width), y = index.next(results.height);
  if (!p.is_nhwc) channel = index.next(channels);
  const int64_t sample = index.rest * kSamples;
  if (sample >= p.batch) return;
  const int samples = min(p.batch - sample, int64_t(kSamples));

  // Along one axis: `count` taps from `tap` on, `taps` apart, meet the pixels from `pixel` on, `pixels`
  // apart.
  struct Run {
    int tap, taps, pixel, pixels, count;
  };
  auto run_of = [&](int at, const Axis& axis, Period period) -> Run {
    if (p.is_dgrad()) {
      const Meetings meetings(at, axis, period);
      return {meetings.tap, period.taps, meetings.output, -period.outputs, meetings.count};
    }
    const int start = at * axis.stride - axis.padding,
              first = start < 0 ? ceil_div(-start, axis.dilation) : 0;
    const int end = min(axis.kernel, start < axis.size ? ceil_div(axis.size - start, axis.dilation) : 0);
    return {first, 1, start + first * axis.dilation, axis.dilation, end - first};
  };
  const Run rows = run_of(y, p.y, down), columns = run_of(x, p.x, across);

  Acc<T> accumulators[kSamples] = {};
  for (int copy = 0; copy < (p.is_dgrad() ? p.multiplier : 1); ++copy) {
    const int filter = p.is_dgrad() ? channel * p.multiplier + copy : channel;
    for (int r = 0; r < rows.count; ++r) {
      const T* pixel = source.at<T>(sample, p.is_dgrad() ? filter : channel / p.multiplier,
                                    rows.pixel + r * rows.pixels, columns.pixel);
      const T* weight = static_cast<const T*>(p.weight) + int64_t(filter) * p.taps() +
                        (rows.tap + r * rows.taps) * p.x.kernel + columns.tap;
#pragma unroll 3
      for (int c = 0; c < columns.count;
           ++c, pixel += columns.pixels * source.column, weight += columns.taps) {
#pragma unroll
        for (int k = 0; k < kSamples; ++k)
          accumulators[k] += widen(*weight) * widen(pixel[k < samples ? k * source.sample : 0]);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kSamples; ++k) {
    if (k < samples) *results.at<T>(sample + k, channel, y, x) = T(accumulators[k] + bias_of<T>(p, channel));
  }
}

// A block has some taps, where the bias counts as the last, of `blockDim.x` channels. Its threads along y
// share the pixels.
template <class T>
__global__ __launch_bounds__(kThreads) void general_wgrad_kernel(const __grid_constant__ Conv p) {
  const PairedStart paired(p);
  const int filters = p.channels * p.multiplier;
  Digits block{blockIdx.x};
  const int first_tap = block.next(p.taps() / kTapsAtOnce + 1) * kTapsAtOnce;
  const int filter = block.next(ceil_div(filters, blockDim.x)) * blockDim.x + threadIdx.x;
  int dy[kTapsAtOnce], dx[kTapsAtOnce];
#pragma unroll
  for (int i = 0; i < kTapsAtOnce; ++i) {
    const int tap = min(first_tap + i, p.taps() - 1);
    dy[i] = tap / p.x.kernel * p.y.dilation - p.y.padding,
    dx[i] = tap % p.x.kernel * p.x.dilation - p.x.padding;
  }

  Acc<T> accumulators[kTapsAtOnce] = {};
  const uint64_t pixels = p.batch * p.target.height * p.target.width, share = ceil_div(pixels, p.splits);
  const uint64_t end = filter < filters ? min(pixels, share * (block.rest + 1)) : 0;
  for (uint64_t pixel = share * block.rest + threadIdx.y; pixel < end; pixel += blockDim.y) {
    DigitsOf<uint64_t> index{pixel};
    const int x = index.next(p.target.width), y = index.next(p.target.height);
    const Acc<T> grad = widen(*p.target.at<T>(index.rest, filter, y, x));
    const T* plane = p.source.at<T>(index.rest, filter / p.multiplier);
#pragma unroll
    for (int i = 0; i < kTapsAtOnce; ++i) {
      const int row = y * p.y.stride + dy[i], column = x * p.x.stride + dx[i];
      const Acc<T> value =
          p.source.has(row, column) ? widen(plane[row * p.source.row + column * p.source.column]) : 0;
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
  return launch_grid<general_kernel<T>>(target, p.grid, p.conv, Period(p.conv.y), Period(p.conv.x));
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_general, GeneralParams, launch_general)

}  // namespace tch_ops::depthwise
