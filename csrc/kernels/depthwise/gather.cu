// Depthwise convolution of any geometry, with one load for each product. It suits few taps, however far apart
// they lie. Both images have under 2^31 elements.
//
// Tile:   A thread has four rows of one column, which meet the same taps, in a vector of N channels. Without
//         vectors it has one pixel of eight channels. In wgrad it has the rows, and up to nine taps. In NHWC
//         the threads along x have neighbouring channels; those along y have neighbouring columns.
// Loads:  Each thread, straight from global memory. L1 serves the overlap of the windows.
// Math:   FFMA.
// Shared: The block's weights as [tap][channel], or wgrad's accumulators on their way out.
// Bound:  Memory up to about nine taps with vectors of 16 bytes, and else the instructions around each load.
#include "common/reduce.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kGatherThreads;
using Tiling = GatherTiling;

// A thread's first result. Its others lie a period of y apart.
template <int Rows>
struct Place {
  int x, y, z;
  uint32_t sample;

  __device__ Place(const Tiling& t, uint32_t index) : sample(index) {
    x = t.columns.divmod(sample), y = Rows > 1 ? t.row_phases.divmod(sample) : 0;
    y += t.row_groups.divmod(sample) * (Rows > 1 ? Rows * t.axes[1].period : 1);
    z = t.slices.divmod(sample);
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads, N == 8 ? 2 : 3) void gather_kernel(const __grid_constant__ Conv p,
                                                                          const __grid_constant__ Tiling t) {
  constexpr int kRows = N > 1 ? kGatherRows : 1, kChannels = N > 1 ? N : kGatherSpread;
  // So many taps of a row are loaded before the first is used.
  constexpr int kAhead = N * sizeof(T) == 16 ? 2 : 3;
  const PairedStart paired(p);
  const Reach &along_z = t.axes[0], &along_y = t.axes[1], &along_x = t.axes[2];
  // Vectors have no multiplier.
  const int summed = N > 1 ? 1 : p.per_target.divisor, channels = p.per_target.quotient(p.filters());
  const int width = settled(blockDim.x * kChannels);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * width;
  // Single channels are interleaved, so that neighbouring lanes still load neighbours.
  auto channel_of = [&](int lane, int i) { return first + (N > 1 ? lane * N + i : lane + i * blockDim.x); };

  // As [summed channel][tap, and then the bias][lane][its channel].
  float* staged = reinterpret_cast<float*>(dynamic_shared);
  const int taps = summed * p.taps(), sharers = blockDim.y / kChannels;
  if (threadIdx.y < sharers * kChannels) {
    const int i = threadIdx.y % kChannels, channel = min(channel_of(threadIdx.x, i), channels - 1);
    const T* weights = static_cast<const T*>(p.weight) + int64_t(channel) * taps;
    float* own = staged + threadIdx.x * kChannels + i;
    if (threadIdx.y < kChannels) own[taps * width] = bias_of<T>(p, channel);
#pragma unroll 4
    for (int tap = threadIdx.y / kChannels; tap < taps; tap += sharers)
      own[tap * width] = widen(weights[tap]);
  }
  __syncthreads();
  const int channel = channel_of(threadIdx.x, 0);
  if (channel >= channels) return;
  staged += threadIdx.x * kChannels;

  const T* source = static_cast<const T*>(p.source.data);
  const Share share(t.rounds, block.rest, p.splits);
  const uint32_t end = min(share.end * blockDim.y, t.places);
#pragma unroll 1
  for (uint32_t index = share.first * blockDim.y + threadIdx.y; index < end; index += blockDim.y) {
    const Place<kRows> own(t, index);
    int first_z, first_y, first_x;
    const int first_kz = along_z.first_tap(own.z, first_z);
    int first_ky = along_y.first_tap(own.y, first_y), first_kx = along_x.first_tap(own.x, first_x);
    // A kernel that is larger than the image lies mostly in the padding.
    const bool skips = N == 1 && p.x.kernel > kAhead;
    auto skip_padding = [](const Reach& along, int& tap, int& pixel, uint32_t size) {
#pragma unroll 1
      while (tap < along.kernel && pixel >= size) tap += along.tap_step, pixel += along.source_step;
    };
    if (skips) {
      skip_padding(along_y, first_ky, first_y, p.source.height);
      skip_padding(along_x, first_kx, first_x, p.source.width);
    }
    Vector<float, kChannels> accumulators[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) accumulators[r] = load<kChannels>(staged + taps * width);

#pragma unroll 1
    for (int copy = 0; copy < summed; ++copy) {
      // Of each row, or each single channel.
      uint32_t offsets[kRows * kChannels / N];
#pragma unroll
      for (int i = 0; i < kRows * kChannels / N; ++i) {
        const int filter = min(channel_of(threadIdx.x, i), channels - 1) * summed + copy;
        offsets[i] = N > 1 ? p.source.offset(0, channel, 0, uint32_t(i) * along_y.advance, 0)
                           : p.source.offset(0, p.per_source.quotient(filter), 0, 0, 0);
        offsets[i] = settled(offsets[i]);
      }
#pragma unroll 1
      for (int kz = first_kz, z = first_z; kz < p.z.kernel;
           kz += along_z.tap_step, z += along_z.source_step) {
        if (unsigned(z) >= p.source.depth) continue;
#pragma unroll 1
        for (int ky = first_ky, y = first_y; ky < p.y.kernel;
             ky += along_y.tap_step, y += along_y.source_step) {
          if (kRows == 1 && unsigned(y) >= p.source.height) {
            if (skips) break;
            continue;
          }
          const uint32_t row = settled(p.source.offset(own.sample, 0, z, y, 0));
          const uint32_t first_tap =
              settled(uint32_t(((copy * p.z.kernel + kz) * p.y.kernel + ky) * p.x.kernel));
#pragma unroll 1
          for (int kx = first_kx, x = first_x; kx < p.x.kernel;
               kx += kAhead * along_x.tap_step, x += kAhead * along_x.source_step) {
            if (skips && unsigned(x) >= p.source.width) break;
            Vector<T, kChannels> pixels[kAhead][kRows];
            bool is_inside[kAhead];
#pragma unroll
            for (int k = 0; k < kAhead; ++k) {
              const uint32_t column = x + uint32_t(k) * along_x.source_step;
              is_inside[k] = kx + uint32_t(k) * along_x.tap_step < p.x.kernel && column < p.source.width;
              if (!is_inside[k]) continue;
              const uint32_t pixel = row + p.source.offset(0, 0, 0, 0, column);
#pragma unroll
              for (int i = 0; i < kRows * kChannels / N; ++i) {
                const T* from = source + (pixel + offsets[i]);
                if constexpr (N > 1)
                  pixels[k][i] = load_if<N>(y + uint32_t(i) * along_y.advance < p.source.height, from);
                if constexpr (N == 1) pixels[k][0][i] = *from;
              }
            }
#pragma unroll
            for (int k = 0; k < kAhead; ++k) {
              if (!is_inside[k]) continue;
              const auto weight = load<kChannels>(staged + (first_tap + kx + k * along_x.tap_step) * width);
#pragma unroll
              for (int r = 0; r < kRows; ++r) {
                const auto values = N > 1 ? widen(pixels[k][r]) : Vector<float, kChannels>{};
#pragma unroll
                for (int i = 0; i < kChannels; ++i)
                  accumulators[r][i] += weight[i] * (N > 1 ? values[i] : widen(pixels[k][r][i]));
              }
            }
          }
        }
      }
    }

    T* target = static_cast<T*>(p.target.data);
    const uint32_t result = p.target.offset(own.sample, channel, own.z, own.y, own.x);
    normalise<T, kRows * kChannels, kChannels>(
        p.norm, [&](int k) -> float& { return accumulators[k / kChannels][k % kChannels]; },
        [&](int i) { return min(channel_of(threadIdx.x, i), channels - 1); });
    with_ending<T>(p.ending, [&](auto put) {
#pragma unroll
      for (int i = 0; i < kRows * kChannels / N; ++i) {
        if constexpr (N > 1) {
          const uint32_t below = uint32_t(i) * along_y.period;
          put(own.y + below < p.target.height, target + (result + p.target.offset(0, 0, 0, below, 0)),
              accumulators[i]);
        } else {
          put(channel + i * blockDim.x < channels,
              target + (result + p.target.offset(0, i * blockDim.x, 0, 0, 0)),
              Vector<float, 1>{accumulators[0][i]});
        }
      }
    });
  }
}

// A block has one chunk of the taps. Its width is a power of two, and in NCHW one.
template <class T, int N>
__global__ __launch_bounds__(kThreads,
                             N == 4 ? 2 : 4) void gather_wgrad_kernel(const __grid_constant__ Conv p,
                                                                      const __grid_constant__ Tiling t) {
  constexpr int kRows = kGatherRows, kBias = kGatherTaps;
  const PairedStart paired(p);
  const int width = blockDim.x * N, thread = threadIdx.y * blockDim.x + threadIdx.x;
  Digits block{blockIdx.x};
  const int first_tap = block.next(t.chunks) * t.chunk_taps, taps = min(t.chunk_taps, p.taps() - first_tap);
  const int first = block.next(t.groups) * width, filter = first + threadIdx.x * N, split = block.rest;

  // Where each tap lies from a result's own pixel. Those beyond the chunk lie outside any image.
  struct alignas(16) Tap {
    uint32_t x, y, z, offset;
  };
  __shared__ Tap chunk[kGatherTaps];
  if (thread < kGatherTaps) {
    Digits tap{uint32_t(first_tap + thread)};
    const uint32_t x = tap.next(p.x.kernel) * p.x.dilation - p.x.padding,
                   y = tap.next(p.y.kernel) * p.y.dilation - p.y.padding,
                   z = tap.rest * p.z.dilation - p.z.padding;
    chunk[thread] = {thread < taps ? x : 1u << 31, y, z, p.source.offset(0, 0, z, y, x)};
  }
  __syncthreads();

  const T *source = static_cast<const T*>(p.source.data), *grad = static_cast<const T*>(p.target.data);
  Vector<float, N> accumulators[kBias + 1] = {};
  const Share share(t.rounds, split, p.splits);
  const uint32_t end = filter < p.filters() ? min(share.end * blockDim.y, t.places) : 0;
#pragma unroll 1
  for (uint32_t index = share.first * blockDim.y + threadIdx.y; index < end; index += blockDim.y) {
    const Place<kRows> own(t, index);
    const uint32_t result = p.target.offset(own.sample, p.per_target.quotient(filter), own.z, own.y, own.x);
    Vector<T, N> narrow_grads[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      narrow_grads[r] =
          load_if<N>(own.y + r < p.target.height, grad + (result + p.target.offset(0, 0, 0, r, 0)));
    const uint32_t x = own.x * p.x.stride, y = own.y * p.y.stride, z = own.z * p.z.stride;
    const uint32_t pixel = p.source.offset(own.sample, p.per_source.quotient(filter), z, y, x);
    Vector<float, N> grads[kRows];
    // Three taps at a time, so that twelve loads are under way.
#pragma unroll
    for (int start = 0; start < kGatherTaps; start += 3) {
      if (start > 0 && start >= taps) break;
      Vector<T, N> pixels[3][kRows];
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        const Tap tap = chunk[start + k];
        const bool has_column = x + tap.x < p.source.width && z + tap.z < p.source.depth;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const uint32_t below = uint32_t(r) * p.y.stride;
          pixels[k][r] = load_if<N>(has_column && y + tap.y + below < p.source.height,
                                    source + (pixel + tap.offset + p.source.offset(0, 0, 0, below, 0)));
        }
      }
#pragma unroll
      for (int i = 0; i < 3 * kRows; ++i) {
        const int r = i % kRows;
        if (start == 0 && i < kRows) grads[r] = widen(narrow_grads[r]);
        const auto values = widen(pixels[i / kRows][r]);
#pragma unroll
        for (int n = 0; n < N; ++n) {
          accumulators[start + i / kRows][n] += grads[r][n] * values[n];
          if (start == 0 && i < kRows) accumulators[kBias][n] += grads[r][n];
        }
      }
    }
  }

  __shared__ float warps[kThreads / 32][kBias + 1][kGatherMaxWidth * N];
#pragma unroll 1
  for (int distance = 16; distance >= blockDim.x; distance /= 2) {
#pragma unroll
    for (int i = 0; i < (kBias + 1) * N; ++i)
      accumulators[i / N][i % N] += __shfl_xor_sync(kAllLanes, accumulators[i / N][i % N], distance);
  }
  if (thread % 32 < blockDim.x) {
#pragma unroll
    for (int i = 0; i < (kBias + 1) * N; ++i)
      warps[thread / 32][i / N][threadIdx.x * N + i % N] = accumulators[i / N][i % N];
  }
  __syncthreads();
  for (int i = thread; i < (kBias + 1) * min(width, p.filters() - first); i += blockDim.x * blockDim.y) {
    const int tap = i % (kBias + 1), lane = i / (kBias + 1);
    if (tap == kBias ? first_tap > 0 : tap >= taps) continue;
    float sum = 0;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x * blockDim.y / 32; ++warp) sum += warps[warp][tap][lane];
    p.partials_of<float>(split, first + lane)[tap == kBias ? p.taps() : first_tap + tap] = sum;
  }
}

template <class T>
Error launch_gather(const GatherParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    return with_vector<T>(p.tiling.vector, [&](auto n) {
      if (p.conv.pass != Pass::Wgrad)
        return launch_grid<gather_kernel<T, n()>>(target, p.grid, p.conv, p.tiling);
      if constexpr (n() <= 4)
        return launch_grid<gather_wgrad_kernel<T, n()>>(target, p.grid, p.conv, p.tiling);
      return no_instantiation();
    });
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_gather, GatherParams, launch_gather)

}  // namespace tch_ops::depthwise
