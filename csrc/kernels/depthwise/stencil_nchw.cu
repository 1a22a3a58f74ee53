// Small depthwise kernels on NCHW, fully unrolled. A block has one channel, and many *tasks*.
//
// Tile:   A task is up to 128 columns (1,024 in 1D) and some rows of one or more samples. A thread has a
//         register tile of 4 or 7 rows and 4 columns (8 in strided dgrad).
// Loads:  All threads stage the next task's window, by cp.async, while they work on this one.
// Math:   FFMA, with the channel's weights in registers; in wgrad, an accumulator for each tap.
// Shared: Two windows of up to 24 KB.
// Bound:  Memory for 3x3, and FFMA from 5x5 in halves and 7x7 in f32.
#include "common/reduce.cuh"
#include "kernels/depthwise/staging.cuh"
#include "kernels/depthwise/stencil.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kStencilThreads;
using Tiling = StencilNchwTiling;

// The window starts this far into a vector of four, so that the usual padding keeps the vectors aligned in
// the image.
template <class S>
constexpr int kOffset = (4 - S::X::kLead % 4) % 4;

// Calls `work(sample, row, column, read)` for this thread's register tile of each task, after
// `prepare(sample, row, column)`.
template <class T, class S, class Prepare, class Work>
__device__ __forceinline__ void for_tiles(const Conv& p, const Tiling& t, int channel, int split,
                                          Prepare&& prepare, Work&& work) {
  using Y = typename S::Y;
  using X = typename S::X;
  T* tile = reinterpret_cast<T*>(dynamic_shared);
  Digits thread{threadIdx.x};
  const int column = thread.next(t.across), row = thread.next(t.down), plane = thread.rest;
  const T* own =
      tile + plane * t.stage.plane_pitch + row * Y::kAdvance * t.stage.pitch + column * X::kAdvance;
  const Share share(t.tasks, split, p.splits);
  struct Task {
    int64_t sample;
    int planes, top, left;
  };
  auto buffer_of = [&](uint32_t index) { return (index - share.first) % 2 * t.planes * t.stage.plane_pitch; };
  auto fetch = [&](uint32_t index) {
    Digits digits{index};
    Task task;
    task.left = digits.next(t.tiles_across) * t.across, task.top = digits.next(t.tiles_down) * t.down;
    task.sample = int64_t(digits.rest) * t.planes,
    task.planes = min(p.batch - task.sample, int64_t(t.planes));
    if (index < share.first + 2 || t.tiles_across * t.tiles_down > 1) {
      clear_stage(t.stage, tile + buffer_of(index), t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    copy_stage(t.stage, tile + buffer_of(index), p.source, task.sample, task.planes, channel,
               task.top * Y::kAdvance + t.y.origin, task.left * X::kAdvance + t.x.origin - kOffset<S>,
               threadIdx.x, blockDim.x);
    return task;
  };
  // The first round only fetches. The next task's tile then arrives during the work on each.
  Task next{};
#pragma unroll 1
  for (uint32_t ahead = share.first; ahead <= share.end; ++ahead) {
    const auto [sample, planes, top, left] = next;
    const bool active = plane < planes && top + row < t.y.count && left + column < t.x.count;
    const int y = (top + row) * Y::kCount - t.y.shift, x = (left + column) * X::kCount - t.x.shift;
    if (active) prepare(sample + plane, y, x);
    await_stage();
    __syncthreads();
    if (ahead < share.end) next = fetch(ahead);
    if (!active) continue;
    const T* window = own + buffer_of(ahead - 1);
    work(sample + plane, y, x, [&](int r, float* values) {
#pragma unroll
      for (int start = 0; start < kOffset<S> + X::kSpan; start += 4) {
        const auto vector = widen(load<4>(window + r * t.stage.pitch + start));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (start + i >= kOffset<S> && start + i < kOffset<S> + X::kSpan)
            values[start + i - kOffset<S>] = vector[i];
        }
      }
    });
  }
}

// Calls `visit(n, row, column, address)` for each vector of a register tile that lies in the image.
template <class T, class S, class Visit>
__device__ __forceinline__ void for_vectors(const Image& image, int vector, int64_t sample, int channel,
                                            int y, int x, Visit&& visit) {
  T* first = settled(image.at<T>(sample, channel, y, x));
  auto run = [&](auto n) {
#pragma unroll
    for (int r = 0; r < S::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < S::kColumns; c += n()) {
        if (image.has(y + r, x + c)) visit(n, r, c, first + r * image.row + c);
      }
    }
  };
  vector == 4 ? run(Int<4>()) : vector == 2 ? run(Int<2>()) : run(Int<1>());
}

template <class S>
constexpr int kBlocks = S::kTaps <= 9   ? 4
                        : S::kRows == 4 ? 3
                                        : 2;

template <class T, class S>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S>) void stencil_nchw_kernel(const __grid_constant__ Conv p,
                                                                  const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  const float bias = bias_of<T>(p, channel);
  const T* own = settled(static_cast<const T*>(p.weight) + int64_t(channel) * S::kTaps);
  const bool flips = !S::kUp && p.is_dgrad();
  T weights[S::kTaps];
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap) weights[tap] = own[flips ? S::kTaps - 1 - tap : tap];

  for_tiles<T, S>(
      p, t, channel, block.rest, [](int64_t, int, int) {},
      [&](int64_t sample, int y, int x, auto&& read) {
        float accumulators[S::kRows][S::kColumns];
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i)
          accumulators[i / S::kColumns][i % S::kColumns] = bias;
        S::template run<float>(read, [&](int r, int c, int tap, float value) {
          accumulators[r][c] += widen(weights[tap]) * value;
        });
        if constexpr (S::kRows <= 4)
          normalise<T, S::kRows * S::kColumns>(
              p.norm, [&](int k) -> float& { return accumulators[k / S::kColumns][k % S::kColumns]; },
              [&](int) { return channel; });
        auto write = [&](bool is_ended) {
          for_vectors<T, S>(
              p.target, t.result_vector, sample, channel, y, x, [&](auto n, int r, int c, T* place) {
                Vector<float, n()> values;
#pragma unroll
                for (int i = 0; i < n(); ++i) values[i] = accumulators[r][c + i];
                if (is_ended) return call_store_ended(p.ending, place, values);
                S::kUp ? store_global(place, narrow<T>(values)) : store(place, narrow<T>(values));
              });
        };
        // The tiles of seven rows are bound by their instructions, and take no ending.
        S::kRows > 4 || p.ending.is_empty() ? write(false) : write(true);
      });
}

template <class T, class S>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S>) void stencil_nchw_wgrad_kernel(const __grid_constant__ Conv p,
                                                                        const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  constexpr int kAccumulators = round_up(S::kTaps + 1, 32);
  float accumulators[kAccumulators] = {};
  T grads[S::kRows][S::kColumns];
  for_tiles<T, S>(
      p, t, channel, block.rest,
      [&](int64_t sample, int y, int x) {
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i) grads[i / S::kColumns][i % S::kColumns] = T(0.f);
        for_vectors<T, S>(p.target, t.result_vector, sample, channel, y, x,
                          [&](auto n, int r, int c, const T* place) {
                            const auto vector = load<n()>(place);
#pragma unroll
                            for (int i = 0; i < n(); ++i) grads[r][c + i] = vector[i];
                          });
      },
      [&](int64_t, int, int, auto&& read) {
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i)
          accumulators[S::kTaps] += widen(grads[i / S::kColumns][i % S::kColumns]);
        S::template run<float>(read, [&](int r, int c, int tap, float value) {
          accumulators[tap] += widen(grads[r][c]) * value;
        });
      });

  __shared__ float warps[kThreads / 32][kAccumulators];
  const int lane = threadIdx.x % 32;
  warp_sum_each<kAccumulators>(accumulators, lane);
#pragma unroll
  for (int i = 0; i < kAccumulators / 32; ++i)
    warps[threadIdx.x / 32][lane * (kAccumulators / 32) + i] = accumulators[i];
  __syncthreads();
  for (int tap = threadIdx.x; tap <= S::kTaps; tap += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warps[warp][tap];
    p.partials_of<float>(block.rest, channel)[tap] = sum;
  }
}

template <class T, class S>
Error launch_stencil(const StencilNchwParams& p, const Target& target) {
  if (!S::matches(p.tiling)) return no_instantiation();
  if constexpr (!S::kUp) {
    if (p.conv.pass == Pass::Wgrad)
      return launch_grid<stencil_nchw_wgrad_kernel<T, S>>(target, p.grid, p.conv, p.tiling);
  }
  return launch_grid<stencil_nchw_kernel<T, S>>(target, p.grid, p.conv, p.tiling);
}

template <class T>
Error launch_nchw(const StencilNchwParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    if (p.conv.y.kernel == 1) return launch_stencil<T, Stencil<1, 3, 1, 1, 4, 4, false>>(p, target);
    return with_stencil_shape(p.conv, [&](auto kh, auto kw, auto sh, auto sw, auto up) {
      constexpr int kRows = sh() == 1 && kh() > 3 ? 7 : 4;
      return launch_stencil<T, Stencil<kh(), kw(), sh(), sw(), kRows, up() ? 4 * sw() : 4, up()>>(p, target);
    });
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_stencil_nchw, StencilNchwParams, launch_nchw)

}  // namespace tch_ops::depthwise
