// The shift convolution of contiguous images whose rows are whole packs, at stride 1 with zero fill. A lane
// makes a shifted pack from two aligned ones, whose place inside or outside the image gives the zeros.
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "common/shift.cuh"

namespace tch_ops {

// All are dense and aligned, the channels are whole packs, and a sample has fewer than 2^29 elements.
struct PlanesParams {
  const void* x;
  void *y, *weight;  // for the weight gradient: the output's gradient, and sums as gemm/parts.cu reads them
  const void* bias;
  const int64_t* distances;
  Divisor across, down;  // the packs in a row, and the rows
  int32_t packs;         // in one channel of the whole batch
  int32_t channels, filters, columns,
      parts;  // a warp has `columns` times 8 filters; the forward pass has no parts
};

namespace {

constexpr int kThreads = 128;

using Words = Pack<uint32_t, 4>;

template <class T>
constexpr int kPack = 16 / sizeof(T);

// In packs, but for the bytes by which it starts into one.
struct alignas(16) Move {
  int offset, y, x, bytes;
};

__device__ int plane_packs(const PlanesParams& p) { return p.across.divisor * p.down.divisor; }

template <class T>
__device__ Move move_of(const PlanesParams& p, int channel) {
  const int height = p.down.divisor, width = p.across.divisor * kPack<T>;
  if (channel >= p.channels) return {0, height};
  const auto [x, y] = shift_of(p.distances, channel, height, width);
  const int within = x & (kPack<T> - 1), packs = (x - within) / kPack<T>;
  return {channel * plane_packs(p) + y * int(p.across.divisor) + packs, y, packs, within * int(sizeof(T))};
}

__device__ inline Words load_words(bool present, const Words* source) {
  Words words{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(source), "r"(uint32_t(present)));
  return words;
}

// A lane's pack of pixels.
struct Position {
  int sample, y, x;
  bool exists;

  __device__ Position(const PlanesParams& p, uint32_t pack) : exists(pack < p.packs) {
    x = p.across.split(pack), y = p.down.split(pack), sample = pack;
  }

  __device__ Words* in(const PlanesParams& p, const void* image, int channels) const {
    return settled(static_cast<Words*>(const_cast<void*>(image)) +
                   int64_t(sample) * (channels * plane_packs(p)) + (y * p.across.divisor + x));
  }
};

struct Shifted {
  Words low, high;
  int bytes;

  Shifted() = default;

  __device__ Shifted(const PlanesParams& p, const Position& at, const Words* first, const Move& move)
      : bytes(move.bytes) {
    const bool has_row = at.exists && unsigned(at.y + move.y) < p.down.divisor;
    low = load_words(has_row && unsigned(at.x + move.x) < p.across.divisor, first + move.offset);
    high = load_words(has_row && bytes && unsigned(at.x + move.x + 1) < p.across.divisor,
                      first + move.offset + 1);
  }

  template <class T>
  __device__ Words words() const {
    uint32_t all[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
#pragma unroll
    for (int i = 0; i < 6; ++i) all[i] = bytes & 8 ? all[i + 2] : all[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) all[i] = bytes & 4 ? all[i + 1] : all[i];
    Words result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result[i] = sizeof(T) == 2 ? __funnelshift_r(all[i], all[i + 1], bytes * 8) : all[i];
    return as_operand<T>(result);
  }
};

__device__ inline Words from_lane(const Words& words, int lane) {
  return {__shfl_sync(kAllLanes, words[0], lane), __shfl_sync(kAllLanes, words[1], lane),
          __shfl_sync(kAllLanes, words[2], lane), __shfl_sync(kAllLanes, words[3], lane)};
}

// A step is four packs of channels. Memory is quickest with eight neighbouring lanes on one channel, but for
// the tensor cores a quad of lanes has one pack of pixels. So the packs change lanes through shared memory,
// where `sharers` warps with different filters each fetch one step for all.
template <class T, int Columns>
__global__ __launch_bounds__(kThreads) void planes_kernel(const __grid_constant__ PlanesParams p,
                                                          int sharers) {
  constexpr int kRowTiles = kPack<T> / 2, kPerWord = 4 / sizeof(T), kStep = 4 * kPack<T>;
  __shared__ Words exchange[2][kThreads / 32][kPack<T>][32];
  Move* moves = reinterpret_cast<Move*>(dynamic_shared);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0),
            share = warp % sharers;
  Digits index{blockIdx.x * (kThreads / 32) + warp};
  const int first_filter = index.next(round_up(ceil_div(p.filters, 8 * Columns), sharers)) * 8 * Columns;
  const Position at(p, index.rest * 8 + lane % 8);
  const Words* x = at.in(p, p.x, p.channels);
  const T* weight = static_cast<const T*>(p.weight) + int64_t(first_filter + lane / 4) * p.channels;
  auto slot = [](int pixels, int channels) { return channels * 8 + (pixels ^ 2 * channels); };
  auto prefetch_step = [&](int first) {
    const int channel = first + share * kStep + lane / 8 * kPack<T>;
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      if (at.exists && channel < p.channels) prefetch(x + (channel + i) * plane_packs(p));
    }
  };
  await_previous_kernel();
  prefetch_step(0), prefetch_step(sharers * kStep);
  for (int channel = threadIdx.x; channel < round_up(p.channels, sharers * kStep); channel += kThreads)
    moves[channel] = move_of<T>(p, channel);
  __syncthreads();

  float sums[kRowTiles][Columns][4] = {};
#pragma unroll 1
  for (int first = 0, turn = 0; first < p.channels; first += sharers * kStep, turn ^= 1) {
    Shifted loaded[kPack<T>];
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i)
      loaded[i] = Shifted(p, at, x, moves[first + share * kStep + lane / 8 * kPack<T> + i]);
    prefetch_step(first + 2 * sharers * kStep);
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i)
      exchange[turn][warp][i][slot(lane % 8, lane / 8)] = loaded[i].template words<T>();
    sharers > 1 ? __syncthreads() : __syncwarp();

#pragma unroll 1
    for (int step = 0; step < sharers; ++step) {
      const int channel = first + step * kStep + lane % 4 * kPack<T>;
      Words weights[Columns];
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        const bool exists = channel < p.channels && first_filter + j * 8 + lane / 4 < p.filters;
        weights[j] = as_operand<T>(
            load_words(exists, reinterpret_cast<const Words*>(weight + (j * 8 * p.channels + channel))));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Words pixels[2 * kPerWord];
#pragma unroll
        for (int i = 0; i < 2 * kPerWord; ++i)
          pixels[i] = exchange[turn][warp - share + step][half * 2 * kPerWord + i][slot(lane / 4, lane % 4)];
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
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
          for (int j = 0; j < Columns; ++j)
            multiply_add<T>(sums[i][j], rows, weights[j][2 * half], weights[j][2 * half + 1]);
        }
      }
    }
  }

  Words* y = at.in(p, p.y, p.filters);
#pragma unroll
  for (int j = 0; j < 2 * Columns; ++j) {
    const int first = first_filter + j / 2 * 8 + j % 2, filter = first + lane / 8 * 2;
    const float bias =
        p.bias ? widen(static_cast<const T*>(p.bias)[min(first + lane % 4 * 2, p.filters - 1)]) : 0;
    Pack<float, kPack<T>> values;
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) values[i] = sums[i / 2][j / 2][i % 2 * 2 + j % 2] + bias;
    const auto results = narrow<T>(values);
    Words words;
    memcpy(&words, &results, sizeof(words));
    words = from_lane(words, lane % 8 * 4 + lane / 8);
    if (at.exists && filter < p.filters)
      store(reinterpret_cast<uint32_t*>(y + filter * plane_packs(p)), words);
  }
}

// A warp has 32 channels, and in each step four packs of pixels: one for each lane of a quad. Without a count
// of blocks, ptxas saves registers by waiting for each load in turn.
template <class T, int Columns>
__global__ __launch_bounds__(kThreads, Columns == 2 ? 3 : 2) void planes_weights_kernel(
    const __grid_constant__ PlanesParams p) {
  await_previous_kernel();
  const int lane = threadIdx.x % 32;
  Digits warp{blockIdx.x * (kThreads / 32) + threadIdx.x / 32};
  const int first_filter = warp.next(ceil_div(p.filters, 8 * Columns)) * 8 * Columns,
            first_channel = warp.next(ceil_div(p.channels, 32)) * 32 + lane / 4;
  const int part = warp.rest;
  if (part >= p.parts) return;
  Move moves[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) moves[i] = move_of<T>(p, first_channel + i * 8);

  float sums[2][Columns][4] = {};
  // The parts take short runs of steps in turn, so that together they read whole pages of memory.
  constexpr int kRun = 4, kAtOnce = Columns == 2 ? 2 : 1;
  const int count = ceil_div(p.packs, 4 * kRun * p.parts) * kRun;
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    Shifted loaded[kAtOnce][4];
    Words grads[kAtOnce][Columns];
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      const Position at(p, ((first / kRun * p.parts + part) * kRun + first % kRun + step) * 4 + lane % 4);
      const Words *x = at.in(p, p.x, p.channels), *grad = at.in(p, p.y, p.filters);
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[step][i] = Shifted(p, at, x, moves[i]);
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        const int filter = first_filter + j * 8 + lane / 4;
        grads[step][j] = load_words(at.exists && filter < p.filters, grad + filter * plane_packs(p));
      }
    }
#pragma unroll
    for (int tile = 0; tile < 2 * kAtOnce; ++tile) {
      const int step = tile / 2, i = tile % 2;
      const Words upper = loaded[step][2 * i].template words<T>(),
                  lower = loaded[step][2 * i + 1].template words<T>();
#pragma unroll
      for (int n = 0; n < 2 * Columns; ++n) {
        const int j = n % Columns, k = n / Columns * 2;
        multiply_add<T>(sums[i][j], {upper[k], lower[k], upper[k + 1], lower[k + 1]},
                        as_operand<T>(grads[step][j][k]), as_operand<T>(grads[step][j][k + 1]));
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 8 * Columns; ++n) {
    const int i = n / 4 / Columns, j = n / 4 % Columns, k = n % 4;
    const int channel = first_channel + i * 16 + k / 2 * 8,
              filter = first_filter + j * 8 + lane % 4 * 2 + k % 2;
    if (channel < p.channels && filter < p.filters)
      static_cast<float*>(p.weight)[(int64_t(part) * p.filters + filter) * p.channels + channel] =
          sums[i][j][k];
  }
}

template <class T, int Columns>
Error launch_columns(const PlanesParams& p, const Target& target) {
  const int64_t filter_tiles = ceil_div(p.filters, 8 * Columns);
  if (p.parts > 0) {
    const int64_t warps = filter_tiles * ceil_div(p.channels, 32) * p.parts;
    return launch<planes_weights_kernel<T, Columns>>(target, ceil_div(warps, kThreads / 32), kThreads, 0, p);
  }
  const int sharers = filter_tiles > 2 ? 4 : filter_tiles;
  const int64_t warps = round_up(filter_tiles, sharers) * ceil_div(p.packs, 8);
  return launch<planes_kernel<T, Columns>>(target, ceil_div(warps, kThreads / 32), kThreads,
                                           round_up(p.channels, 128) * sizeof(Move), p, sharers);
}

template <class T>
Error launch_planes(const PlanesParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.columns == 2) return launch_columns<T, 2>(p, target);
    if (p.columns == 8) return launch_columns<T, 8>(p, target);
  }
  return strdup("no shift convolution for this type and tile");
}

}  // namespace

TCH_OPS_KERNEL(shift_planes, PlanesParams, launch_planes)

}  // namespace tch_ops
