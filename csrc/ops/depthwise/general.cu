// The entry point, and the kernels for whatever the other families leave: any geometry, multiplier, layout
// and type.
#include "ops/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = 256, kSamples = 4, kTapsAtOnce = 10;

// A thread has one pixel of one channel in several samples, which share its weights and its index arithmetic.
template <class T>
__global__ __launch_bounds__(kThreads) void general_kernel(const __grid_constant__ Params p, Period down,
                                                           Period across) {
  const Turn turn(p);
  const Image &source = p.source, &results = p.target;
  const int channels = p.transposed() ? p.channels : p.channels * p.multiplier;
  DigitsOf<uint64_t> index{thread_index()};
  int channel = p.channels_last ? index.next(channels) : 0;
  const int x = index.next(results.width), y = index.next(results.height);
  if (!p.channels_last) channel = index.next(channels);
  const int64_t sample = index.rest * kSamples;
  if (sample >= p.batch) return;
  const int samples = min(p.batch - sample, int64_t(kSamples));

  // Along one axis: `count` taps from `tap` on, `taps` apart, meet the pixels from `pixel` on, `pixels`
  // apart.
  struct Run {
    int tap, taps, pixel, pixels, count;
  };
  auto run_of = [&](int at, const Axis& axis, Period period) -> Run {
    if (p.transposed()) {
      const Meetings meetings(at, axis, period);
      return {meetings.tap, period.taps, meetings.output, -period.outputs, meetings.count};
    }
    const int start = at * axis.stride - axis.padding,
              first = start < 0 ? ceil_div(-start, axis.dilation) : 0;
    const int end = min(axis.kernel, start < axis.size ? ceil_div(axis.size - start, axis.dilation) : 0);
    return {first, 1, start + first * axis.dilation, axis.dilation, end - first};
  };
  const Run rows = run_of(y, p.y, down), columns = run_of(x, p.x, across);

  Acc<T> sums[kSamples] = {};
  for (int copy = 0; copy < (p.transposed() ? p.multiplier : 1); ++copy) {
    const int filter = p.transposed() ? channel * p.multiplier + copy : channel;
    for (int r = 0; r < rows.count; ++r) {
      const T* pixel = source.at<T>(sample, p.transposed() ? filter : channel / p.multiplier,
                                    rows.pixel + r * rows.pixels, columns.pixel);
      const T* weight = static_cast<const T*>(p.weight) + int64_t(filter) * p.taps() +
                        (rows.tap + r * rows.taps) * p.x.kernel + columns.tap;
#pragma unroll 3
      for (int c = 0; c < columns.count;
           ++c, pixel += columns.pixels * source.column, weight += columns.taps) {
#pragma unroll
        for (int k = 0; k < kSamples; ++k)
          sums[k] += widen(*weight) * widen(pixel[k < samples ? k * source.sample : 0]);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kSamples; ++k) {
    if (k < samples) *results.at<T>(sample + k, channel, y, x) = T(sums[k] + p.bias_of<T>(channel));
  }
}

// A block has some taps, where the bias counts as the last, of `blockDim.x` channels. Its threads along y
// share the pixels.
template <class T>
__global__ __launch_bounds__(kThreads) void general_weights_kernel(const __grid_constant__ Params p,
                                                                   int parts) {
  const Turn turn(p);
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

  Acc<T> sums[kTapsAtOnce] = {};
  const uint64_t pixels = p.batch * p.target.height * p.target.width, share = ceil_div(pixels, parts);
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
      sums[i] += first_tap + i == p.taps() ? grad : grad * value;
    }
  }

  __shared__ Acc<T> all[kTapsAtOnce][kThreads + 1];
#pragma unroll
  for (int i = 0; i < kTapsAtOnce; ++i) all[i][threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();
  for (int i = threadIdx.y; i < kTapsAtOnce && first_tap + i <= p.taps() && filter < filters;
       i += blockDim.y) {
    Acc<T> sum = 0;
    for (int y = 0; y < blockDim.y; ++y) sum += all[i][y * blockDim.x + threadIdx.x];
    p.partials_of<Acc<T>>(block.rest, filter)[first_tap + i] = sum;
  }
}

// Each lane has one value, and the warps share the parts.
template <class T>
__global__ void sum_kernel(const __grid_constant__ Params p, int parts) {
  __shared__ Acc<T> sums[8][32];
  await_previous_kernel();
  const int64_t index = int64_t(blockIdx.x) * 32 + threadIdx.x, filter = index / (p.taps() + 1),
                tap = index % (p.taps() + 1);
  const bool wanted = filter < p.channels * p.multiplier && (tap == p.taps() ? p.bias : p.weight);
  Acc<T> sum = 0;
#pragma unroll 4
  for (int part = threadIdx.y; wanted && part < parts; part += blockDim.y)
    sum += p.partials_of<Acc<T>>(part, 0)[index];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !wanted) return;
  for (int warp = 1; warp < blockDim.y; ++warp) sum += sums[warp][threadIdx.x];
  (tap == p.taps() ? static_cast<T*>(p.bias)[filter] : static_cast<T*>(p.weight)[filter * p.taps() + tap]) =
      T(sum);
}

template <class T>
Error launch_general(const Params& p, const Target& target, int& parts) {
  const int filters = p.channels * p.multiplier;
  if (p.pass != Pass::WeightGradient) {
    const Image& results = p.target;
    const int64_t threads = ceil_div(p.batch, kSamples) * (p.transposed() ? p.channels : filters) *
                            results.height * results.width;
    return launch<general_kernel<T>>(target, ceil_div(threads, kThreads), kThreads, 0, p, Period(p.y),
                                     Period(p.x));
  }
  const int width = p.channels_last ? std::min(filters, 32) : 1, height = kThreads / width;
  const int64_t groups = int64_t(p.taps() / kTapsAtOnce + 1) * ceil_div(filters, width);
  parts =
      p.parts(ceil_div(p.batch * p.target.height * p.target.width, 8 * height), groups, 3 * kProcessors, 8);
  return launch<general_weights_kernel<T>>(target, groups * parts, dim3(width, height), 0, p, parts);
}

template <class T>
Error launch_depthwise(const Params& p, const Target& target) {
  Attempt attempt;
  int parts = 0;
  if constexpr (!is_double<T>) {
    if (p.multiplier == 1 && p.y.dilation == 1 && p.x.dilation == 1) {
      attempt = p.channels_last ? try_small_channels_last<T>(p, target, parts)
                                : try_small_planes<T>(p, target, parts);
      // These read channels-last tensors one element at a time, which only many taps pay for.
      if (!attempt && p.is_unit_stride() && p.taps() > (p.channels_last ? 49 : 9)) {
        if constexpr (sizeof(T) == 2) {
          attempt = try_toeplitz<T>(p, target, parts);
        } else {
          attempt = try_large(p, target, parts);
        }
      }
    }
  }
  const Error error = attempt ? *attempt : launch_general<T>(p, target, parts);
  if (error || p.pass != Pass::WeightGradient) return error;
  const int64_t values = int64_t(p.channels) * p.multiplier * (p.taps() + 1);
  return launch<sum_kernel<T>>(target, ceil_div(values, 32), dim3(32, std::min(8, ceil_div(parts, 4))), 0, p,
                               parts);
}

}  // namespace

TCH_OPS_KERNEL(depthwise, Params, launch_depthwise)

}  // namespace tch_ops::depthwise
