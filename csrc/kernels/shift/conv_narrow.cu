// The shift convolution's forward pass for small results or few filters, with zero fill, at any stride and in
// either layout. Its blocks are small and their warps split K, so many loads are in flight without scratch.
//
// Tile:   A block has 64 filters (M) and 32 pixels (N). Its four warps take K tiles of 16 channels in turn.
// Loads:  Each lane its own fragments, through L1: single elements of the image, and vectors of the weight.
// Math:   mma.sync.
// Shared: The channels' distances, and each warp's sums of 16 filters at a time.
// Bound:  The latency of the loads: a small layer fills about a tenth of the card's warps.
#include "abi/shift.h"
#include "common/launch.cuh"
#include "common/shift.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::shift {

namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kMTiles = kNarrowFilters / 16, kNTiles = kNarrowPixels / 8;

// The order within K is free, so each lane of a quad has four neighbouring channels.
constexpr int kOwn = 4, kTileK = 4 * kOwn;

template <class T>
using Fragment = Vector<uint32_t, kOwn * sizeof(T) / 4>;

template <class T>
__device__ Fragment<T> fragment_of(const Vector<T, kOwn>& values) {
  Fragment<T> words;
  memcpy(&words, &values, sizeof(words));
  if constexpr (sizeof(T) == 4) words = round_to_tf32<T>(words);
  return words;
}

// Where a pixel of the result lies in the image. It is unsigned, so that sums with a distance wrap.
struct Position {
  uint32_t offset, y, x;
};

// Adds the warps' sums of the 16 filters from `first_filter` on, in a fixed order.
template <class T>
__device__ void write_filters(const NarrowParams& p, const float (&accumulators)[kNTiles][4],
                              int first_filter, uint32_t first_pixel) {
  __shared__ float sums[kWarps][16][kNarrowPixels + 8];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4 * kNTiles; ++i)
    sums[threadIdx.x / 32][lane / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
        accumulators[i / 4][i % 4];
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < 16 * kNarrowPixels; i += kThreads) {
    const int row = p.is_nhwc ? i % 16 : i / kNarrowPixels, column = p.is_nhwc ? i / 16 : i % kNarrowPixels;
    const int filter = first_filter + row;
    const uint32_t pixel = first_pixel + column;
    if (filter >= p.filters || pixel >= p.pixels) continue;
    float sum = p.bias ? widen(static_cast<const T*>(p.bias)[filter]) : 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][row][column];
    uint32_t sample = pixel;
    const uint32_t within = p.plane.divmod(sample);
    static_cast<T*>(p.y)[p.is_nhwc ? int64_t(pixel) * p.filters + filter
                                   : (int64_t(sample) * p.filters + filter) * p.plane.divisor + within] =
        T(sum);
  }
  __syncthreads();
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             3) void shift_conv_narrow_kernel(const __grid_constant__ NarrowParams p) {
  int2* distances = reinterpret_cast<int2*>(dynamic_shared);
  const int lane = threadIdx.x % 32;
  Digits block{blockIdx.x};
  const int first_filter = block.next(ceil_div(p.filters, kNarrowFilters)) * kNarrowFilters;
  const uint32_t first_pixel = block.rest * kNarrowPixels;
  const uint32_t area = p.height * p.width, per_pixel = p.is_nhwc ? p.channels : 1,
                 per_channel = p.is_nhwc ? 1 : area;
  Position at[kNTiles];
#pragma unroll
  for (int n = 0; n < kNTiles; ++n) {
    // Lanes beyond the last pixel repeat it.
    uint32_t sample = min(first_pixel + n * 8 + lane / 4, p.pixels - 1), row = p.plane.divmod(sample);
    const uint32_t x = p.columns.divmod(row) * p.stride_x, y = row * p.stride_y;
    at[n] = {sample * p.channels * area + (y * p.width + x) * per_pixel, y, x};
  }
  await_previous_kernel();
  // The channels that fill the last K tile read below the image, and so zeros.
  for (int channel = threadIdx.x; channel < round_up(p.channels, kTileK); channel += kThreads)
    distances[channel] =
        channel < p.channels ? shift_of(p.distances, channel, p.height, p.width) : int2{0, p.height};
  __syncthreads();

  const T *image = settled(static_cast<const T*>(p.x)), *weight = settled(static_cast<const T*>(p.weight));
  float accumulators[kMTiles][kNTiles][4] = {};
#pragma unroll 1
  for (int first = threadIdx.x / 32 * kTileK; first < p.channels; first += kWarps * kTileK) {
    const int channel = first + lane % 4 * kOwn;
    Vector<T, kOwn> pixels[kNTiles], weights[2 * kMTiles];
    // Before the pixels, since packing single halves waits for their loads.
    auto load_weights = [&](auto&& read) {
#pragma unroll
      for (int i = 0; i < 2 * kMTiles; ++i) {
        const int filter = first_filter + i * 8 + lane / 4;
        weights[i] =
            read(weight + (filter * p.channels + channel), filter < p.filters ? p.channels - channel : 0);
      }
    };
    if (p.weight_has_vectors) {
      load_weights([](const T* source, int count) { return load_if<kOwn>(count > 0, source); });
    } else {
      load_weights([](const T* source, int count) { return load_some<kOwn, false>(source, count); });
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int2 d = distances[channel + i];
      const uint32_t offset = (channel + i) * per_channel + (uint32_t(d.y) * p.width + d.x) * per_pixel;
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) {
        const bool is_inside = at[n].y + d.y < uint32_t(p.height) && at[n].x + d.x < uint32_t(p.width);
        pixels[n][i] = load_if<1>(is_inside, image + (at[n].offset + offset))[0];
      }
    }

    Fragment<T> b[kNTiles];
#pragma unroll
    for (int n = 0; n < kNTiles; ++n) b[n] = fragment_of(pixels[n]);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      if (first_filter + m * 16 >= p.filters) break;
      const Fragment<T> upper = fragment_of(weights[2 * m]), lower = fragment_of(weights[2 * m + 1]);
#pragma unroll
      for (int i = 0; i < kNTiles * int(sizeof(T)) / 2; ++i) {
        const int n = i % kNTiles, k = i / kNTiles * 2;
        mma<T>(accumulators[m][n], {upper[k], lower[k], upper[k + 1], lower[k + 1]}, b[n][k], b[n][k + 1]);
      }
    }
  }
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) {
    if (first_filter + m * 16 < p.filters)
      write_filters<T>(p, accumulators[m], first_filter + m * 16, first_pixel);
  }
}

template <class T>
Error launch_narrow(const NarrowParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    const int64_t blocks = int64_t(ceil_div(p.pixels, kNarrowPixels)) * ceil_div(p.filters, kNarrowFilters);
    return launch<shift_conv_narrow_kernel<T>>(target, blocks, kThreads,
                                               round_up(p.channels, kTileK) * sizeof(int2), p);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(shift_conv_narrow, NarrowParams, launch_narrow)

}  // namespace tch_ops::shift
