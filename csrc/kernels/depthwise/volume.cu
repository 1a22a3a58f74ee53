// 3x3x3 and 5x5x5 depthwise kernels on NCDHW halves, at stride 1 and with rows that keep their width.
//
// Tile:   A block has one channel. A thread has eight columns of two rows, or of one for 5x5x5, and slides
//         through a run of slices, so that each slice that it loads meets all its taps.
// Loads:  Each thread, straight from global memory: a vector of each row, and a pair on either side.
// Math:   FFMA, into the accumulators of as many slices as the kernel has. Wgrad keeps that many slices of
//         the gradient, and an accumulator for each tap.
// Shared: The weights, or wgrad's accumulators on their way out.
// Bound:  FFMA.
#include "common/reduce.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kVolumeThreads, kColumns = kVolumeColumns;
using Tiling = VolumeTiling;
using Line = Vector<float, kColumns>;

template <int K>
constexpr int kRows = K == 3 ? 2 : 1;

// A thread's first result.
struct Column {
  int channel, split, x, y, z, slices;
  uint32_t sample;

  // Beyond the last sample it has no slices.
  __device__ Column(const Conv& p, const Tiling& t)
      : channel(blockIdx.x / p.splits), split(blockIdx.x % p.splits), sample(split * kThreads + threadIdx.x) {
    x = t.columns.divmod(sample) * kColumns, y = t.row_groups.divmod(sample) * t.rows;
    z = t.runs.divmod(sample) * t.run;
    slices = sample < p.batch ? min(t.run, p.target.depth - z) : 0;
  }
};

// Calls `meet(row, ky, values)` for each row of results and each row of taps, with the source's row that
// they meet in slice `z`. Tap kx of result c is at c + kx + 2 - K / 2.
template <class T, int K, class Meet>
__device__ __forceinline__ void for_rows(const Conv& p, const Column& own, int z, Meet&& meet) {
  constexpr int kSpan = kRows<K> + K - 1;
  const Image& source = p.source;
  // The branch costs the small kernel more than it saves.
  if (K > 3 && unsigned(z) >= source.depth) return;
  const int top = own.y - p.padding(p.y);
  const T* first = settled(source.at<T>(own.sample, own.channel, top, own.x, z));
  Vector<T, kColumns> middles[kSpan];
  Vector<T, 2> sides[kSpan][2];
#pragma unroll
  for (int r = 0; r < kSpan; ++r) {
    const bool has_row = unsigned(z) < source.depth && unsigned(top + r) < source.height;
    const T* row = first + r * source.width;
    middles[r] = load_if<kColumns>(has_row, row);
    sides[r][0] = load_if<2>(has_row && own.x > 0, row - 2);
    sides[r][1] = load_if<2>(has_row && own.x + kColumns < source.width, row + kColumns);
  }
#pragma unroll
  for (int r = 0; r < kSpan; ++r) {
    const auto middle = widen(middles[r]);
    const auto left = widen(sides[r][0]), right = widen(sides[r][1]);
    float values[kColumns + 4];
#pragma unroll
    for (int c = 0; c < kColumns + 4; ++c)
      values[c] = c < 2 ? left[c % 2] : c < kColumns + 2 ? middle[(c + 6) % kColumns] : right[c % 2];
#pragma unroll
    for (int row = 0; row < kRows<K>; ++row) {
      if (r >= row && r < row + K) meet(row, r - row, values + 2 - K / 2);
    }
  }
}

template <class T, int K>
__global__ __launch_bounds__(kThreads, 4) void volume_kernel(const __grid_constant__ Conv p,
                                                             const __grid_constant__ Tiling t) {
  constexpr int kPitch = round_up(K * K, 4);
  __shared__ Vector<float, kPitch> weights[K];  // as [ky][kz][kx]
  const PairedStart paired(p);
  const Column own(p, t);
  static_assert(K * K * K <= kThreads);
  if (const int tap = threadIdx.x; tap < K * K * K)
    weights[tap / K % K][tap / (K * K) * K + tap % K] = widen(p.flipped_weight<T>(own.channel, tap));
  const float bias = bias_of<T>(p, own.channel);
  __syncthreads();
  if (own.slices == 0) return;

  // By the kz that the present slice has for them. Those before the run are not stored.
  Line accumulators[K][kRows<K>] = {};
  T* results = p.target.at<T>(own.sample, own.channel, own.y, own.x, own.z - (K - 1));
#pragma unroll 1
  for (int step = 0; step < own.slices + K - 1; ++step, results += p.target.slice) {
#pragma unroll
    for (int i = K * kRows<K> * kColumns - 1; i >= 0; --i) {
      const int kz = i / (kRows<K> * kColumns), row = i / kColumns % kRows<K>, c = i % kColumns;
      accumulators[kz][row][c] = kz > 0 ? accumulators[kz - 1][row][c] : bias;
    }
    for_rows<T, K>(p, own, own.z - p.padding(p.z) + step, [&](int row, int ky, const float* values) {
      const auto taps = load<kPitch>(weights[ky].values);
#pragma unroll
      for (int i = 0; i < K * K * kColumns; ++i) {
        const int kz = K - 1 - i / (K * kColumns), kx = i / kColumns % K, c = i % kColumns;
        accumulators[kz][row][c] += taps[kz * K + kx] * values[c + kx];
      }
    });
    with_ending<T>(p.ending, [&](auto put) {
#pragma unroll
      for (int row = 0; row < kRows<K>; ++row)
        put(step >= K - 1 && own.y + row < p.target.height, results + row * p.target.width,
            accumulators[K - 1][row]);
    });
  }
}

template <class T, int K>
__global__ __launch_bounds__(kThreads,
                             K == 3 ? 4 : 2) void volume_wgrad_kernel(const __grid_constant__ Conv p,
                                                                      const __grid_constant__ Tiling t) {
  constexpr int kTaps = K * K * K, kSums = round_up(kTaps + 1, 32);
  const PairedStart paired(p);
  const Column own(p, t);
  float accumulators[kSums] = {};
  Line grads[K][kRows<K>] = {};
  const T* next = p.target.at<T>(own.sample, own.channel, own.y, own.x, own.z);
#pragma unroll 1
  for (int step = 0; own.slices > 0 && step < own.slices + K - 1; ++step, next += p.target.slice) {
#pragma unroll
    for (int row = 0; row < kRows<K>; ++row) {
#pragma unroll
      for (int kz = K - 1; kz > 0; --kz) grads[kz][row] = grads[kz - 1][row];
      grads[0][row] = widen(
          load_if<kColumns>(step < own.slices && own.y + row < p.target.height, next + row * p.target.width));
    }
    for_rows<T, K>(p, own, own.z - p.z.padding + step, [&](int row, int ky, const float* values) {
#pragma unroll
      for (int i = 0; i < kColumns * K * K; ++i) {
        const int c = i / (K * K), kz = i / K % K, kx = i % K;
        accumulators[(kz * K + ky) * K + kx] += grads[kz][row][c] * values[c + kx];
      }
    });
#pragma unroll
    for (int i = 0; i < kRows<K> * kColumns; ++i) accumulators[kTaps] += grads[0][i / kColumns][i % kColumns];
  }

  __shared__ float of_warps[kThreads / 32][kSums];
  const int lane = threadIdx.x % 32;
  warp_sum_each<kSums>(accumulators, lane);
#pragma unroll
  for (int i = 0; i < kSums / 32; ++i) of_warps[threadIdx.x / 32][lane * (kSums / 32) + i] = accumulators[i];
  __syncthreads();
  if (threadIdx.x > kTaps) return;
  float sum = 0;
#pragma unroll
  for (const auto& sums : of_warps) sum += sums[threadIdx.x];
  p.partials_of<float>(own.split, own.channel)[threadIdx.x] = sum;
}

template <class T, int K>
Error launch_side(const VolumeParams& p, const Target& target) {
  if (p.tiling.rows != kRows<K>) return no_instantiation();
  return p.conv.pass == Pass::Wgrad ? launch_grid<volume_wgrad_kernel<T, K>>(target, p.grid, p.conv, p.tiling)
                                    : launch_grid<volume_kernel<T, K>>(target, p.grid, p.conv, p.tiling);
}

template <class T>
Error launch_volume(const VolumeParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    if (p.conv.x.kernel == 3) return launch_side<T, 3>(p, target);
    if (p.conv.x.kernel == 5) return launch_side<T, 5>(p, target);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_volume, VolumeParams, launch_volume)

}  // namespace tch_ops::depthwise
