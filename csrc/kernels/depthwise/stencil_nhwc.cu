// Small depthwise kernels on NHWC, fully unrolled. A thread keeps to a vector of N channels.
//
// Tile:   A thread takes register tiles of 4 x 7, 4 x 4, 4 x 8 or 2 x 4 pixels. The lanes have neighbouring
//         channels.
// Loads:  Each thread, straight from global memory. The threads along y have neighbouring tiles, so L1 serves
//         the overlap of their windows.
// Math:   FFMA, with the weights, or in wgrad an accumulator for each tap, in registers.
// Shared: Only the weights on their way in, and wgrad's accumulators on their way out.
// Bound:  Memory for 3x3, and FFMA from 5x5 on.
#include "kernels/depthwise/stencil.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kStencilThreads;
using Tiling = StencilNhwcTiling;

// A rectangle of pixels, of which some may lie outside the image. Left to itself, nvcc spends a dozen
// instructions on each access.
template <class T, int N>
struct Patch {
  const Image& image;
  const int64_t* offsets;
  T* first;
  int top;
  uint32_t columns;  // a bit for each that exists

  __device__ Patch(const Image& image, const int64_t* offsets, int64_t sample, int channel, int top, int left)
      : image(image),
        offsets(offsets),
        first(image.at<T>(sample, channel, top, left)),
        top(top),
        columns(settled(((1u << std::clamp(image.width - left, 0, 31)) - 1) &
                        (~0u << std::clamp(-left, 0, 31)))) {}

  __device__ uint32_t present(int r, int c) const {
    return (unsigned(top + r) < unsigned(image.height) ? columns : 0) & 1 << c;
  }

  __device__ T* at(int r, int c) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(settled(first + r * image.row)) + offsets[c]);
  }

  __device__ Vector<float, N> read(int r, int c) const { return widen(load_if<N>(present(r, c), at(r, c))); }
};

// Calls `work(results, read)` for each of this thread's register tiles.
template <class T, class S, int N, class Work>
__device__ __forceinline__ void for_tiles(const Conv& p, const Tiling& t, int channel, int split,
                                          Work&& work) {
  const Share share(t.rounds, split, p.splits);
  const uint32_t end = min(share.end * blockDim.y, t.tiles);
#pragma unroll 1
  for (uint32_t index = share.first * blockDim.y + threadIdx.y; index < end; index += blockDim.y) {
    Digits tile{index};
    const int column = tile.next(t.x.count), row = tile.next(t.y.count);
    const Patch<T, N> window(p.source, t.offsets, tile.rest, channel, row * S::Y::kAdvance + t.y.origin,
                             column * S::X::kAdvance + t.x.origin);
    work(Patch<T, N>(p.target, t.offsets, tile.rest, channel, row * S::kRows - t.y.shift,
                     column * S::kColumns - t.x.shift),
         [&](int r, Vector<float, N>* values) {
#pragma unroll
           for (int c = 0; c < S::X::kSpan; ++c) values[c] = window.read(r, c);
         });
  }
}

template <class S, int N>
constexpr int kBlocks = (S::kTaps + S::kRows * S::kColumns) * N <= 76 ? 2 : 1;

template <class T, class S, int N>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void stencil_nhwc_kernel(const __grid_constant__ Conv p,
                                                                     const __grid_constant__ Tiling t) {
  __shared__ float staged[32 * N * S::kTaps];
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  const int count = min(int(blockDim.x * N), p.channels - first) * S::kTaps;
  const bool flips = !S::kUp && p.is_dgrad();
#pragma unroll 4
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y) {
    const int tap = flips ? S::kTaps - 1 - i % S::kTaps : i % S::kTaps;
    staged[tap * 32 * N + i / S::kTaps] =
        widen(static_cast<const T*>(p.weight)[int64_t(first) * S::kTaps + i]);
  }
  Vector<float, N> weights[S::kTaps], bias;
#pragma unroll
  for (int i = 0; i < N; ++i) bias[i] = bias_of<T>(p, min(channel + i, p.channels - 1));
  __syncthreads();
  if (channel >= p.channels) return;
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap) weights[tap] = load<N>(staged + (tap * 32 + threadIdx.x) * N);

  for_tiles<T, S, N>(p, t, channel, block.rest, [&](const Patch<T, N>& results, auto&& read) {
    Vector<float, N> accumulators[S::kRows][S::kColumns];
#pragma unroll
    for (int i = 0; i < S::kRows * S::kColumns; ++i) accumulators[i / S::kColumns][i % S::kColumns] = bias;
    S::template run<Vector<float, N>>(read, [&](int r, int c, int tap, const Vector<float, N>& values) {
#pragma unroll
      for (int i = 0; i < N; ++i) accumulators[r][c][i] += weights[tap][i] * values[i];
    });
#pragma unroll
    for (int i = 0; i < S::kRows * S::kColumns; ++i) {
      const int r = i / S::kColumns, c = i % S::kColumns;
      store_if(results.present(r, c), results.at(r, c), narrow<T>(accumulators[r][c]));
    }
  });
}

template <class T, class S, int N>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void stencil_nhwc_wgrad_kernel(const __grid_constant__ Conv p,
                                                                           const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  Vector<float, N> accumulators[S::kTaps + 1] = {};
  if (channel < p.channels) {
    for_tiles<T, S, N>(p, t, channel, block.rest, [&](const Patch<T, N>& results, auto&& read) {
      Vector<float, N> grads[S::kRows][S::kColumns];
#pragma unroll
      for (int k = 0; k < S::kRows * S::kColumns; ++k)
        grads[k / S::kColumns][k % S::kColumns] = results.read(k / S::kColumns, k % S::kColumns);
      S::template run<Vector<float, N>>(read, [&](int r, int c, int tap, const Vector<float, N>& values) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          accumulators[tap][i] += grads[r][c][i] * values[i];
          if (tap == 0) accumulators[S::kTaps][i] += grads[r][c][i];
        }
      });
    });
  }

  // Some taps at a time, to stay within little shared memory.
  constexpr int kRound = 10;
  __shared__ float all[kRound][kThreads * N + 1];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * N;
#pragma unroll
  for (int start = 0; start <= S::kTaps; start += kRound) {
    if (start > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kRound * N; ++i) {
      if (start + i / N <= S::kTaps) all[i / N][thread * N + i % N] = accumulators[start + i / N][i % N];
    }
    __syncthreads();
    for (int i = thread; i < kRound * min(width, p.channels - first); i += blockDim.x * blockDim.y) {
      if (start + i % kRound > S::kTaps) continue;
      float sum = 0;
      for (int y = 0; y < blockDim.y; ++y) sum += all[i % kRound][y * width + i / kRound];
      p.partials_of<float>(block.rest, first + i / kRound)[start + i % kRound] = sum;
    }
  }
}

template <class T, class S, int N>
Error launch_stencil(const StencilNhwcParams& p, const Target& target) {
  static_assert(S::X::kSpan <= kMaxStencilColumns && S::kColumns <= kMaxStencilColumns);
  if (!S::matches(p.tiling) || p.tiling.vector != N) return no_instantiation();
  if constexpr (!S::kUp) {
    if (p.conv.pass == Pass::Wgrad)
      return launch_grid<stencil_nhwc_wgrad_kernel<T, S, N>>(target, p.grid, p.conv, p.tiling);
  }
  return launch_grid<stencil_nhwc_kernel<T, S, N>>(target, p.grid, p.conv, p.tiling);
}

template <class T, int KH, int KW, int SH, int SW, bool Up>
Error launch_shape(const StencilNhwcParams& p, const Target& target) {
  using Large = Stencil<KH, KW, SH, SW, 4, Up ? 8 : SH == 1 ? 7 : 4, Up>;
  using Small = Stencil<KH, KW, SH, SW, 2, 4, Up>;
  if constexpr (sizeof(T) == 2 && (KH * KW == 9 || KH * KW == 25)) {
    if (Small::matches(p.tiling) && p.tiling.vector == 2) return launch_stencil<T, Small, 2>(p, target);
  }
  if constexpr (sizeof(T) == 2 && KH * KW == 9) {
    return Small::matches(p.tiling) ? launch_stencil<T, Small, 4>(p, target)
                                    : launch_stencil<T, Large, 4>(p, target);
  } else {
    return launch_stencil<T, Large, 4 / sizeof(T)>(p, target);
  }
}

template <class T>
Error launch_nhwc(const StencilNhwcParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    return with_stencil_shape(p.conv, [&](auto kh, auto kw, auto sh, auto sw, auto up) {
      return launch_shape<T, kh(), kw(), sh(), sw(), up()>(p, target);
    });
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_stencil_nhwc, StencilNhwcParams, launch_nhwc)

}  // namespace tch_ops::depthwise
