// The shift convolution of NCHW images whose planes are whole vectors, and its wgrad. A lane makes a shifted
// vector from two aligned ones, whose place inside or outside the image gives the zeros. If a vector `Wraps`
// into the next row, a mask gives those beside the image.
//
// Tile:   A warp has eight vectors of pixels (M) and 16 or 64 filters (N). In wgrad, M is 32 channels and K
//         the pixels.
// Loads:  Each lane its own vectors, from global memory, with prefetches two K tiles ahead.
// Math:   mma.sync.
// Shared: The channels' moves, and two buffers in which the vectors change lanes. Nothing in wgrad.
// Bound:  Memory for few filters; otherwise the loads of the weights, which come from L1 for each tile.
#include "abi/shift.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/shift.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::shift {

namespace {

constexpr int kThreads = 128;

using Words = Vector<uint32_t, 4>;

template <class T>
constexpr int kVector = 16 / sizeof(T);

// `offset` and `ahead` count vectors, of the sample and of the plane. It starts so many `bytes` into one. `x`
// counts pixels, and without wrapping only those of whole vectors.
struct alignas(16) Move {
  int offset, ahead, x, bytes;
};

__device__ int plane_vectors(const NchwParams& p) { return p.plane_vectors.divisor; }

template <class T>
__device__ Move move_of(const NchwParams& p, int channel) {
  if (channel >= p.channels) return {0, plane_vectors(p)};
  const auto [x, y] = shift_of(p.distances, channel, p.height, p.width.divisor);
  const int pixels = y * int(p.width.divisor) + x, within = pixels & (kVector<T> - 1),
            ahead = (pixels - within) / kVector<T>;
  return {channel * plane_vectors(p) + ahead, ahead, p.wraps ? x : x - within, within * int(sizeof(T))};
}

// A lane's vector of pixels.
template <class T>
struct Position {
  uint32_t sample, vector, x;
  bool exists;

  __device__ Position(const NchwParams& p, uint32_t index) : sample(index), exists(index < p.vectors) {
    vector = p.plane_vectors.divmod(sample);
    uint32_t pixel = vector * kVector<T>;
    x = p.width.divmod(pixel);
  }

  __device__ Words* in(const NchwParams& p, const void* image, int channels) const {
    return settled(static_cast<Words*>(const_cast<void*>(image)) +
                   int64_t(sample) * (channels * plane_vectors(p)) + vector);
  }
};

template <class T, bool Wraps>
struct Shifted {
  Words low, high;
  int bytes;
  uint32_t outside;  // a bit for each pixel that would come from another row

  Shifted() = default;

  __device__ Shifted(const NchwParams& p, const Position<T>& at, const Words* first, const Move& move)
      : bytes(move.bytes) {
    const int width = p.width.divisor;
    auto has = [&](int i) {
      return at.exists && at.vector + move.ahead + i < plane_vectors(p) &&
             (Wraps || at.x + move.x + i * kVector<T> < width);
    };
    low = load_if_prefetching(has(0), first + move.offset);
    high = load_if_prefetching(has(1) && bytes, first + move.offset + 1);
    if constexpr (Wraps) {
      // They lie on one side of this row's end, and of the next row's end or this one's start.
      auto before = [](int pixel) { return __funnelshift_lc(~0u, 0, max(pixel, 0)); };
      auto around = [&](int edge) { return before(edge) ^ before(edge - move.x); };
      const int end = width - at.x;
      outside = around(end) | around(move.x > 0 ? end + width : end - width);
    }
  }

  __device__ Words words() const {
    uint32_t all[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
#pragma unroll
    for (int i = 0; i < 6; ++i) all[i] = bytes & 8 ? all[i + 2] : all[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) all[i] = bytes & 4 ? all[i + 1] : all[i];
    Words result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result[i] = sizeof(T) == 2 ? __funnelshift_r(all[i], all[i + 1], bytes * 8) : all[i];
      if (Wraps && outside >> i * kVector<T> / 4 & 1) result[i] &= sizeof(T) == 2 ? 0xffff0000 : 0;
      if (Wraps && sizeof(T) == 2 && outside >> (2 * i + 1) & 1) result[i] &= 0xffff;
    }
    return round_to_tf32<T>(result);
  }
};

__device__ inline Words from_lane(const Words& words, int lane) {
  return {__shfl_sync(kAllLanes, words[0], lane), __shfl_sync(kAllLanes, words[1], lane),
          __shfl_sync(kAllLanes, words[2], lane), __shfl_sync(kAllLanes, words[3], lane)};
}

// A K tile is four vectors of channels. Memory is quickest with eight neighbouring lanes on one channel, but
// for the tensor cores a quad of lanes has one vector of pixels. So the vectors change lanes through shared
// memory, where `sharers` warps with different filters each fetch one K tile for all.
template <class T, int NTiles, bool Wraps>
__global__ __launch_bounds__(kThreads,
                             sizeof(T) == 4 && NTiles == 2 && !Wraps
                                 ? 6
                                 : 0) void shift_conv_nchw_kernel(const __grid_constant__ NchwParams p) {
  const int sharers = p.sharers;
  constexpr int kMTiles = kVector<T> / 2, kPerWord = 4 / sizeof(T), kTileK = 4 * kVector<T>;
  __shared__ Words exchange[2][kThreads / 32][kVector<T>][32];
  Move* moves = reinterpret_cast<Move*>(dynamic_shared);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0),
            share = warp % sharers;
  Digits index{blockIdx.x * (kThreads / 32) + warp};
  const int first_filter = index.next(round_up(ceil_div(p.filters, 8 * NTiles), sharers)) * 8 * NTiles;
  const Position<T> at(p, index.rest * 8 + lane % 8);
  const Words* x = at.in(p, p.x, p.channels);
  const T* weight = static_cast<const T*>(p.weight) + int64_t(first_filter + lane / 4) * p.channels;
  auto slot = [](int pixels, int channels) { return channels * 8 + (pixels ^ 2 * channels); };
  auto prefetch_k_tile = [&](int first) {
    const int channel = first + share * kTileK + lane / 8 * kVector<T>;
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i) {
      if (at.exists && channel < p.channels) prefetch(x + (channel + i) * plane_vectors(p));
    }
  };
  await_previous_kernel();
  prefetch_k_tile(0), prefetch_k_tile(sharers * kTileK);
  for (int channel = threadIdx.x; channel < round_up(p.channels, sharers * kTileK); channel += kThreads)
    moves[channel] = move_of<T>(p, channel);
  __syncthreads();

  float accumulators[kMTiles][NTiles][4] = {};
#pragma unroll 1
  for (int first = 0, buffer = 0; first < p.channels; first += sharers * kTileK, buffer ^= 1) {
    Shifted<T, Wraps> loaded[kVector<T>];
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i)
      loaded[i] = Shifted<T, Wraps>(p, at, x, moves[first + share * kTileK + lane / 8 * kVector<T> + i]);
    prefetch_k_tile(first + 2 * sharers * kTileK);
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i)
      exchange[buffer][warp][i][slot(lane % 8, lane / 8)] = loaded[i].words();
    sharers > 1 ? __syncthreads() : __syncwarp();

#pragma unroll 1
    for (int k_tile = 0; k_tile < sharers; ++k_tile) {
      const int channel = first + k_tile * kTileK + lane % 4 * kVector<T>;
      Words weights[NTiles];
#pragma unroll
      for (int j = 0; j < NTiles; ++j) {
        const bool exists = channel < p.channels && first_filter + j * 8 + lane / 4 < p.filters;
        weights[j] = round_to_tf32<T>(load_if_prefetching(
            exists, reinterpret_cast<const Words*>(weight + (j * 8 * p.channels + channel))));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Words pixels[2 * kPerWord];
#pragma unroll
        for (int i = 0; i < 2 * kPerWord; ++i)
          pixels[i] =
              exchange[buffer][warp - share + k_tile][half * 2 * kPerWord + i][slot(lane / 4, lane % 4)];
#pragma unroll
        for (int i = 0; i < kMTiles; ++i) {
          // Two neighbouring pixels are the rows of a tile that this lane holds.
          Words rows;
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            if constexpr (sizeof(T) == 2) {
              rows[k] = __byte_perm(pixels[k / 2 * 2][i], pixels[k / 2 * 2 + 1][i], k % 2 ? 0x7632 : 0x5410);
            } else {
              rows[k] = pixels[k / 2][2 * i + k % 2];
            }
          }
#pragma unroll
          for (int j = 0; j < NTiles; ++j)
            mma<T>(accumulators[i][j], rows, weights[j][2 * half], weights[j][2 * half + 1]);
        }
      }
    }
  }

  Words* y = at.in(p, p.y, p.filters);
#pragma unroll
  for (int j = 0; j < 2 * NTiles; ++j) {
    const int first = first_filter + j / 2 * 8 + j % 2, filter = first + lane / 8 * 2;
    const float bias =
        p.bias ? widen(static_cast<const T*>(p.bias)[min(first + lane % 4 * 2, p.filters - 1)]) : 0;
    Vector<float, kVector<T>> values;
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i) values[i] = accumulators[i / 2][j / 2][i % 2 * 2 + j % 2] + bias;
    const auto results = narrow<T>(values);
    Words words;
    memcpy(&words, &results, sizeof(words));
    words = from_lane(words, lane % 8 * 4 + lane / 8);
    if (at.exists && filter < p.filters)
      store(reinterpret_cast<uint32_t*>(y + filter * plane_vectors(p)), words);
  }
}

// A warp has 32 channels, and in each K tile four vectors of pixels: one for each lane of a quad. Without a
// count of blocks, ptxas saves registers by waiting for each load in turn.
template <class T, int NTiles, bool Wraps>
__global__ __launch_bounds__(kThreads, NTiles == 2 ? 3 : 2) void shift_conv_nchw_wgrad_kernel(
    const __grid_constant__ NchwParams p) {
  await_previous_kernel();
  const int lane = threadIdx.x % 32;
  Digits warp{blockIdx.x * (kThreads / 32) + threadIdx.x / 32};
  const int first_filter = warp.next(ceil_div(p.filters, 8 * NTiles)) * 8 * NTiles,
            first_channel = warp.next(ceil_div(p.channels, 32)) * 32 + lane / 4;
  const int split = warp.rest;
  if (split >= p.splits) return;
  Move moves[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) moves[i] = move_of<T>(p, first_channel + i * 8);

  float accumulators[2][NTiles][4] = {};
  // The splits take short runs of K tiles round robin, so that together they read whole pages of memory.
  constexpr int kRun = 4, kAtOnce = NTiles == 2 ? 2 : 1;
  const int count = ceil_div(p.vectors, 4 * kRun * p.splits) * kRun;
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    Shifted<T, Wraps> loaded[kAtOnce][4];
    Words grads[kAtOnce][NTiles];
#pragma unroll
    for (int k_tile = 0; k_tile < kAtOnce; ++k_tile) {
      const Position<T> at(p,
                           ((first / kRun * p.splits + split) * kRun + first % kRun + k_tile) * 4 + lane % 4);
      const Words *x = at.in(p, p.x, p.channels), *grad = at.in(p, p.y, p.filters);
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[k_tile][i] = Shifted<T, Wraps>(p, at, x, moves[i]);
#pragma unroll
      for (int j = 0; j < NTiles; ++j) {
        const int filter = first_filter + j * 8 + lane / 4;
        grads[k_tile][j] =
            load_if_prefetching(at.exists && filter < p.filters, grad + filter * plane_vectors(p));
      }
    }
#pragma unroll
    for (int tile = 0; tile < 2 * kAtOnce; ++tile) {
      const int k_tile = tile / 2, i = tile % 2;
      const Words upper = loaded[k_tile][2 * i].words(), lower = loaded[k_tile][2 * i + 1].words();
#pragma unroll
      for (int n = 0; n < 2 * NTiles; ++n) {
        const int j = n % NTiles, k = n / NTiles * 2;
        mma<T>(accumulators[i][j], {upper[k], lower[k], upper[k + 1], lower[k + 1]},
               round_to_tf32<T>(grads[k_tile][j][k]), round_to_tf32<T>(grads[k_tile][j][k + 1]));
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 8 * NTiles; ++n) {
    const int i = n / 4 / NTiles, j = n / 4 % NTiles, k = n % 4;
    const int channel = first_channel + i * 16 + k / 2 * 8,
              filter = first_filter + j * 8 + lane % 4 * 2 + k % 2;
    if (channel < p.channels && filter < p.filters)
      static_cast<float*>(p.weight)[(int64_t(split) * p.filters + filter) * p.channels + channel] =
          accumulators[i][j][k];
  }
}

template <class T, int NTiles, bool Wraps>
Error launch_tiles(const NchwParams& p, const Target& target) {
  const int64_t filter_tiles = ceil_div(p.filters, 8 * NTiles);
  if (p.splits > 0) {
    const int64_t warps = filter_tiles * ceil_div(p.channels, 32) * p.splits;
    return launch<shift_conv_nchw_wgrad_kernel<T, NTiles, Wraps>>(target, ceil_div(warps, kThreads / 32),
                                                                  kThreads, 0, p);
  }

  const int64_t warps = round_up(filter_tiles, p.sharers) * ceil_div(p.vectors, 8);
  return launch<shift_conv_nchw_kernel<T, NTiles, Wraps>>(target, ceil_div(warps, kThreads / 32), kThreads,
                                                          round_up(p.channels, 128) * sizeof(Move), p);
}

template <class T>
Error launch_nchw(const NchwParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    return with_flag(p.wraps, [&](auto wraps) {
      if (p.n_tiles == 2) return launch_tiles<T, 2, wraps()>(p, target);
      return p.n_tiles == 8 ? launch_tiles<T, 8, wraps()>(p, target) : no_instantiation();
    });
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(shift_conv_nchw, NchwParams, launch_nchw)

}  // namespace tch_ops::shift
