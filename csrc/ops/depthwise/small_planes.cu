// Small kernels on contiguous planes. A block has one channel. Its task is one tile in some samples, staged
// in shared memory, and each thread has a block of that tile.
#include "common/reduce.cuh"
#include "ops/depthwise/staging.cuh"
#include "ops/depthwise/stencil.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = 256;

template <class S>
struct Tiling {
  // The window starts this far into a pack of four, so that the usual padding keeps the packs aligned in the
  // image.
  static constexpr int kOffset = (4 - S::X::kLead % 4) % 4;
  typename S::Y::Blocks y;
  typename S::X::Blocks x;
  Stage stage;
  int across, down, planes, tiles_across, tiles_down, parts, result_pack;
  uint32_t tasks;
};

// Calls `work(sample, row, column, read)` for this thread's block of each task, after `prepare(sample, row,
// column)`.
template <class T, class S, class Prepare, class Work>
__device__ __forceinline__ void for_blocks(const Params& p, const Tiling<S>& t, int channel, int part,
                                           Prepare&& prepare, Work&& work) {
  using Y = typename S::Y;
  using X = typename S::X;
  T* tile = reinterpret_cast<T*>(dynamic_shared);
  Digits thread{threadIdx.x};
  const int column = thread.next(t.across), row = thread.next(t.down), plane = thread.rest;
  const T* own =
      tile + plane * t.stage.plane_pitch + row * Y::kAdvance * t.stage.pitch + column * X::kAdvance;
  const Share share(t.tasks, part, t.parts);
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
      t.stage.clear(tile + buffer_of(index), t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    t.stage.copy(tile + buffer_of(index), p.source, task.sample, task.planes, channel,
                 task.top * Y::kAdvance + t.y.origin, task.left * X::kAdvance + t.x.origin - t.kOffset,
                 threadIdx.x, blockDim.x);
    return task;
  };
  // The first turn only fetches. The next task's tile then arrives during the work on each.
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
      for (int start = 0; start < t.kOffset + X::kSpan; start += 4) {
        const auto pack = widen(load<4>(window + r * t.stage.pitch + start));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (start + i >= t.kOffset && start + i < t.kOffset + X::kSpan)
            values[start + i - t.kOffset] = pack[i];
        }
      }
    });
  }
}

// Calls `visit(n, row, column, address)` for each pack of a block that lies in the image.
template <class T, class S, class Visit>
__device__ __forceinline__ void for_packs(const Image& image, int pack, int64_t sample, int channel, int y,
                                          int x, Visit&& visit) {
  T* first = settled(image.at<T>(sample, channel, y, x));
  auto run = [&](auto n) {
#pragma unroll
    for (int r = 0; r < S::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < S::kColumns; c += n()) {
        if (image.has(y + r, x + c)) visit(n, r, c, first + int64_t(r) * image.width + c);
      }
    }
  };
  pack == 4 ? run(Int<4>()) : pack == 2 ? run(Int<2>()) : run(Int<1>());
}

template <class S>
constexpr int kBlocks = S::kTaps <= 9   ? 4
                        : S::kRows == 4 ? 3
                                        : 2;

template <class T, class S>
__global__ __launch_bounds__(kThreads, kBlocks<S>) void planes_kernel(const __grid_constant__ Params p,
                                                                      const __grid_constant__ Tiling<S> t) {
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  const float bias = p.bias_of<T>(channel);
  const T* own = settled(static_cast<const T*>(p.weight) + int64_t(channel) * S::kTaps);
  const bool flips = !S::kUp && p.transposed();
  T weights[S::kTaps];
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap) weights[tap] = own[flips ? S::kTaps - 1 - tap : tap];

  for_blocks<T>(
      p, t, channel, block.rest, [](int64_t, int, int) {},
      [&](int64_t sample, int y, int x, auto&& read) {
        float sums[S::kRows][S::kColumns];
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i) sums[i / S::kColumns][i % S::kColumns] = bias;
        S::template run<float>(
            read, [&](int r, int c, int tap, float value) { sums[r][c] += widen(weights[tap]) * value; });
        for_packs<T, S>(p.target, t.result_pack, sample, channel, y, x, [&](auto n, int r, int c, T* place) {
          Pack<float, n()> values;
#pragma unroll
          for (int i = 0; i < n(); ++i) values[i] = sums[r][c + i];
          store(place, narrow<T>(values));
        });
      });
}

template <class T, class S>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S>) void planes_weights_kernel(const __grid_constant__ Params p,
                                                                    const __grid_constant__ Tiling<S> t) {
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels);
  constexpr int kSums = round_up(S::kTaps + 1, 32);
  float sums[kSums] = {};
  T grads[S::kRows][S::kColumns];
  for_blocks<T>(
      p, t, channel, block.rest,
      [&](int64_t sample, int y, int x) {
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i) grads[i / S::kColumns][i % S::kColumns] = T(0.f);
        for_packs<T, S>(p.target, t.result_pack, sample, channel, y, x,
                        [&](auto n, int r, int c, const T* place) {
                          const auto pack = load<n()>(place);
#pragma unroll
                          for (int i = 0; i < n(); ++i) grads[r][c + i] = pack[i];
                        });
      },
      [&](int64_t, int, int, auto&& read) {
#pragma unroll
        for (int i = 0; i < S::kRows * S::kColumns; ++i)
          sums[S::kTaps] += widen(grads[i / S::kColumns][i % S::kColumns]);
        S::template run<float>(
            read, [&](int r, int c, int tap, float value) { sums[tap] += widen(grads[r][c]) * value; });
      });

  __shared__ float warps[kThreads / 32][kSums];
  const int lane = threadIdx.x % 32;
  warp_sum_each<kSums>(sums, lane);
#pragma unroll
  for (int i = 0; i < kSums / 32; ++i) warps[threadIdx.x / 32][lane * (kSums / 32) + i] = sums[i];
  __syncthreads();
  for (int tap = threadIdx.x; tap <= S::kTaps; tap += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warps[warp][tap];
    p.partials_of<float>(block.rest, channel)[tap] = sum;
  }
}

template <class T, class S>
Attempt launch_planes(const Params& p, const Target& target, int& parts) {
  using Y = typename S::Y;
  using X = typename S::X;
  const int most_elements = 24 * 1024 / sizeof(T);
  Tiling<S> t{Y::blocks(p, p.y), X::blocks(p, p.x)};
  Stage& stage = t.stage;
  t.across = even_piece(t.x.count, 128 / X::kAdvance);
  stage.columns = round_up(t.kOffset + (t.across - 1) * X::kAdvance + X::kSpan, 4);
  // These remainders spread the threads of narrow tiles over the banks.
  stage.pitch = round_to(stage.columns, 4, 8);
  t.down = even_piece(
      t.y.count, std::min(kThreads / t.across, (most_elements / stage.pitch - Y::kSpan) / Y::kAdvance + 1));
  stage.rows = (t.down - 1) * Y::kAdvance + Y::kSpan;
  stage.plane_pitch = round_to(stage.rows * stage.pitch, 8, 16);
  stage.pack = std::min(4, p.source.template pack<T>(t.x.origin - t.kOffset));
  t.result_pack = std::min(4, p.target.template pack<T>(t.x.shift));
  t.planes = even_piece(p.batch, std::min(kThreads / (t.across * t.down), most_elements / stage.plane_pitch));
  t.tiles_across = ceil_div(t.x.count, t.across), t.tiles_down = ceil_div(t.y.count, t.down);
  const int64_t tasks = ceil_div(p.batch, t.planes) * t.tiles_across * t.tiles_down;
  if (tasks > INT32_MAX) return {};
  t.tasks = tasks;

  const int threads = round_up(t.planes * t.across * t.down, 32);
  const size_t shared = 2 * t.planes * stage.plane_pitch * sizeof(T);
  const int resident =
      kProcessors * std::min<int>(kBlocks<S> * kThreads / threads, 220 * 1024 / (shared + 1024));
  if constexpr (!S::kUp) {
    if (p.pass == Pass::WeightGradient) {
      parts = t.parts = p.parts(tasks, p.channels, resident, 4);
      return launch<planes_weights_kernel<T, S>>(target, int64_t(p.channels) * parts, threads, shared, p, t);
    }
  }
  t.parts = p.parts(tasks, p.channels, resident, 8);
  return launch<planes_kernel<T, S>>(target, int64_t(p.channels) * t.parts, threads, shared, p, t);
}

}  // namespace

template <class T>
Attempt try_small_planes(const Params& p, const Target& target, int& parts) {
  return with_small_kernel(p, [&](auto kh, auto kw, auto sh, auto sw, auto up) {
    // Seven rows divide the usual maps, and spread a large window over more results.
    constexpr int kRows = sh() == 1 && kh() > 3 ? 7 : 4;
    return launch_planes<T, Stencil<kh(), kw(), sh(), sw(), kRows, up() ? 4 * sw() : 4, up()>>(p, target,
                                                                                               parts);
  });
}

template Attempt try_small_planes<float>(const Params&, const Target&, int&);
template Attempt try_small_planes<__half>(const Params&, const Target&, int&);
template Attempt try_small_planes<__nv_bfloat16>(const Params&, const Target&, int&);

}  // namespace tch_ops::depthwise
