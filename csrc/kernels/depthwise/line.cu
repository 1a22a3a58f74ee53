// Depthwise kernels of one short row in NCHW, at stride 1 and with rows that keep their width.
//
// Tile:   A warp has one channel. A lane has `kAhead` vectors of 16 bytes in each round.
// Loads:  Each lane, straight from global memory: its vectors, and through L1 four elements on either side.
// Math:   FFMA, with the channel's weights, or in wgrad an accumulator for each tap, in registers.
// Shared: None.
// Bound:  Memory.
#include "common/reduce.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kReach = kLineReach, kTaps = 2 * kReach + 1, kAhead = kLineAhead;
using Tiling = LineTiling;

template <class T>
constexpr int kWidth = 16 / sizeof(T);

struct Warp {
  int channel, split;

  __device__ explicit Warp(const Conv& p) {
    Digits warp{blockIdx.x * kLineWarps + threadIdx.x / 32};
    channel = warp.next(p.channels), split = warp.rest;
  }
};

// What one vector of results reads.
template <class T>
struct Window {
  Vector<T, kWidth<T>> middle;
  Vector<T, kReach> left, right;
  int64_t offset;  // of the middle from the channel's start, in both images
  bool exists;

  __device__ __forceinline__ void fetch(const Conv& p, const Tiling& t, const T* source, uint32_t index) {
    exists = index < t.vectors;
    const uint32_t column = t.columns.divmod(index), row = t.rows.divmod(index);
    offset = index * p.source.sample + row * p.source.row + column * kWidth<T>;
    source = settled(source + offset);
    middle = load_if<kWidth<T>>(exists, source);
    left = load_if<kReach>(exists && column > 0, source - kReach);
    right = load_if<kReach>(exists && column + 1 < t.columns.divisor, source + kWidth<T>);
  }

  // Calls `meet(column, tap, value)` for each product. The middle tap is always `kReach`.
  template <class Meet>
  __device__ __forceinline__ void run(int reach, Meet&& meet) const {
    const auto before = widen(left), after = widen(right);
    const auto own = widen(middle);
    auto run_tap = [&](int distance) {
#pragma unroll
      for (int c = 0; c < kWidth<T>; ++c) {
        const int at = c + distance;
        meet(c, kReach + distance,
             at < 0           ? before[at + kReach]
             : at < kWidth<T> ? own[at]
                              : after[at - kWidth<T>]);
      }
    };
    run_tap(0);
#pragma unroll
    for (int distance = 1; distance <= kReach; ++distance) {
      if (distance > reach) break;
      run_tap(-distance), run_tap(distance);
    }
  }
};

// Calls `work(windows)` for each round of this lane.
template <class T, class Work>
__device__ __forceinline__ void for_rounds(const Conv& p, const Tiling& t, const Warp& own, Work&& work) {
  const T* source = p.source.at<T>(0, own.channel);
  const Share share(t.rounds, own.split, p.splits);
#pragma unroll 1
  for (uint32_t round = share.first; round < share.end; ++round) {
    Window<T> windows[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k)
      windows[k].fetch(p, t, source, (round * kAhead + k) * 32 + threadIdx.x % 32);
    work(windows);
  }
}

template <class T>
__global__ __launch_bounds__(32 * kLineWarps,
                             kLineBlocks) void line_kernel(const __grid_constant__ Conv p,
                                                           const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const Warp own(p);
  if (own.split >= p.splits) return;
  const int reach = p.x.kernel / 2;
  float weights[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    weights[tap] = widen(p.flipped_weight<T>(own.channel, min(max(tap - kReach + reach, 0), 2 * reach)));
  const auto norm = affine_of<T>(p.norm, own.channel);
  const Affine<float> affine{norm.scale, norm(bias_of<T>(p, own.channel))};
  T* target = p.target.at<T>(0, own.channel);
  for_rounds<T>(p, t, own, [&](const auto& windows) {
#pragma unroll
    for (const auto& window : windows) {
      Vector<float, kWidth<T>> results{};
      window.run(reach, [&](int c, int tap, float value) { results[c] += weights[tap] * value; });
#pragma unroll
      for (int c = 0; c < kWidth<T>; ++c) results[c] = affine(results[c]);
      with_ending<T>(p.ending, [&](auto put) { put(window.exists, target + window.offset, results); });
    }
  });
}

template <class T>
__global__ __launch_bounds__(32 * kLineWarps,
                             kLineBlocks) void line_wgrad_kernel(const __grid_constant__ Conv p,
                                                                 const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  const Warp own(p);
  if (own.split >= p.splits) return;
  const int reach = p.x.kernel / 2;
  const T* target = p.target.at<T>(0, own.channel);
  float accumulators[kTaps + 1] = {};
  for_rounds<T>(p, t, own, [&](const auto& windows) {
    Vector<T, kWidth<T>> loaded[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k)
      loaded[k] = load_if<kWidth<T>>(windows[k].exists, target + windows[k].offset);
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      const auto grads = widen(loaded[k]);
      windows[k].run(reach, [&](int c, int tap, float value) {
        accumulators[tap] += grads[c] * value;
        if (tap == kReach) accumulators[kTaps] += grads[c];
      });
    }
  });
  float* partials = p.partials_of<float>(own.split, own.channel);
#pragma unroll
  for (int tap = 0; tap <= kTaps; ++tap) {
    if (tap < kTaps && abs(tap - kReach) > reach) continue;
    const float sum = warp_sum(accumulators[tap]);
    if (threadIdx.x % 32 == 0) partials[tap < kTaps ? tap - kReach + reach : p.x.kernel] = sum;
  }
}

template <class T>
Error launch_line(const LineParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    return p.conv.pass == Pass::Wgrad ? launch_grid<line_wgrad_kernel<T>>(target, p.grid, p.conv, p.tiling)
                                      : launch_grid<line_kernel<T>>(target, p.grid, p.conv, p.tiling);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_line, LineParams, launch_line)

}  // namespace tch_ops::depthwise
