// Small depthwise kernels on NHWC, fully unrolled. A thread keeps to a vector of N channels. With a small
// tile it makes a pass for each slice of a 3D kernel and each chunk of a long row, and has any ending. With
// a large one it can take batch norm's sums.
//
// Tile:   A thread takes register tiles of 4 x 4, 4 x 8, 2 x 4 or 1 x 14 pixels of one phase. The
//         lanes have neighbouring channels.
// Loads:  Each thread, straight from global memory. The threads along y have neighbouring tiles, so L1 serves
//         the overlap of their windows.
// Math:   FFMA, with a pass's weights, or in wgrad an accumulator for each of its taps, in registers.
// Shared: The weights, and any sums on their way out.
// Bound:  Memory for 3x3, and FFMA from 5x5 on.
#include "kernels/depthwise/stencil.cuh"
#include "kernels/depthwise/tap_sums.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kStencilThreads;
using Tiling = StencilNhwcTiling;

// A rectangle of pixels of one phase, of which some may lie outside the image. Left to itself, nvcc spends a
// dozen instructions on each access.
template <class T, int N>
struct Patch {
  const Image& image;
  const Tiling& t;
  T* first;
  int top;
  uint32_t columns;  // a bit for each that exists

  // It has at most `width` columns.
  __device__ Patch(const Image& image, const Tiling& t, int64_t sample, int channel, int z, int top, int left,
                   int width = kMaxStencilColumns)
      : image(image), t(t), first(image.at<T>(sample, channel, top, left, z)), top(top) {
    const Divisor& step = t.column_phases;
    auto before = [&](int x) { return min(int(step.quotient(max(x - left, 0) + step.divisor - 1)), width); };
    columns = settled(((1u << before(image.width)) - 1) & (~0u << before(0)));
  }

  __device__ uint32_t present(int r, int c) const {
    return (top + r * t.row_phases.divisor < unsigned(image.height) ? columns : 0) & 1 << c;
  }

  __device__ T* at(int r, int c) const {
    return bytes_after(settled(first + r * (t.row_phases.divisor * image.row)), t.offsets[c]);
  }

  __device__ Vector<float, N> read(int r, int c) const { return widen(load_if<N>(present(r, c), at(r, c))); }
};

// One of a thread's register tiles.
template <class T, class S, int N>
struct Tile {
  static constexpr bool kHasChunks = S::Y::kTaps == 1;

  const Conv& p;
  const Tiling& t;
  uint32_t sample;
  int channel, column_phase, column, row_phase, row, z;

  __device__ Tile(const Conv& p, const Tiling& t, int channel, uint32_t index)
      : p(p), t(t), sample(index), channel(channel) {
    column_phase = t.column_phases.divmod(sample), column = t.columns.divmod(sample);
    row_phase = t.row_phases.divmod(sample), row = t.rows.divmod(sample);
    z = t.slices.divmod(sample);
  }

  __device__ Patch<T, N> results() const {
    return {p.target,
            t,
            sample,
            channel,
            z,
            int(row * S::kRows * t.row_phases.divisor + row_phase - t.y.shift),
            int(column * S::kColumns * t.column_phases.divisor + column_phase - t.x.shift)};
  }

  // The lanes call the middle of a 2D window into L2. The neighbouring tiles have the rest.
  __device__ __forceinline__ void prefetch_window() const {
    constexpr int kAcross = S::X::kAdvance;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < S::Y::kAdvance * kAcross; i += blockDim.x) {
      const int y = row * S::Y::kAdvance + t.y.origin + S::Y::kLead + i / kAcross,
                x = column * kAcross + t.x.origin + S::X::kLead + i % kAcross;
      if (p.source.has(y, x)) prefetch(p.source.at<T>(sample, channel - threadIdx.x * N, y, x));
    }
  }

  // Calls `meet` as `Stencil::run` does, for the taps of one chunk in the source's slice `slice`.
  template <class Meet>
  __device__ __forceinline__ void run(int slice, int chunk, Meet&& meet) const {
    const int taps = kHasChunks ? p.x.kernel - chunk * kLineTaps : S::kTaps;
    const int width = unsigned(slice) >= p.source.depth ? 0 : S::X::kSpan - max(S::kTaps - taps, 0);
    const Patch<T, N> window(
        p.source, t, sample, channel, slice,
        row * S::Y::kAdvance * t.row_phases.divisor + row_phase + t.y.origin,
        (column * S::X::kAdvance + chunk * kLineTaps) * t.column_phases.divisor + column_phase + t.x.origin,
        width);
    S::template run<Vector<float, N>>(
        [&](int r, Vector<float, N>* values) {
#pragma unroll
          for (int c = 0; c < S::X::kSpan; ++c) values[c] = window.read(r, c);
        },
        meet, taps);
  }
};

// With so many taps in registers, an SM has too few warps to hide memory's latency.
template <class T, class S, int N>
__device__ __forceinline__ void prefetch_tile(const Conv& p, const Tiling& t, int channel, uint32_t index) {
  if (S::kTaps > 25 && index < t.tiles) Tile<T, S, N>(p, t, channel, index).prefetch_window();
}

// Calls `work(tile)` for each of this thread's register tiles.
template <class T, class S, int N, class Work>
__device__ __forceinline__ void for_tiles(const Conv& p, const Tiling& t, int channel, int split,
                                          Work&& work) {
  const Share share(t.rounds, split, p.splits);
  const uint32_t end = min(share.end * blockDim.y, t.tiles);
#pragma unroll 1
  for (uint32_t index = share.first * blockDim.y + threadIdx.y; index < end; index += blockDim.y) {
    if (index + blockDim.y < end) prefetch_tile<T, S, N>(p, t, channel, index + blockDim.y);
    work(Tile<T, S, N>(p, t, channel, index));
  }
}

// The large tiles are a sixth faster as straight code, whose stores lie among its multiply-adds.
template <class S>
constexpr bool kIsGeneral = S::kRows <= 2;

template <class S, int N>
constexpr int kBlocks = (S::kTaps + S::kRows * S::kColumns) * N <= 76 ? 2 : 1;

template <class T, class S, int N, bool Measures>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void stencil_nhwc_kernel(const __grid_constant__ Conv p,
                                                                     const __grid_constant__ Tiling t) {
  constexpr bool kHasChunks = Tile<T, S, N>::kHasChunks;
  // As [pass][tap][channel]. The last chunk's may end early.
  float* staged = reinterpret_cast<float*>(dynamic_shared);
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  if (!S::kUp)
    prefetch_tile<T, S, N>(p, t, channel,
                           Share(t.rounds, block.rest, p.splits).first * blockDim.y + threadIdx.y);
  const int planar = kHasChunks ? p.x.kernel : S::kTaps,
            count = min(int(blockDim.x * N), p.channels - first) * p.taps();
  const Divisor by_planar = Divisor::of_small(planar), by_slices = Divisor::of_small(p.z.kernel);
  const bool flips = !S::kUp && p.is_dgrad();
#pragma unroll 4
  for (uint32_t i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y) {
    uint32_t own = i;
    const int tap = by_planar.divmod(own), kz = by_slices.divmod(own);
    staged[(kz * t.chunks * S::kTaps + (flips ? planar - 1 - tap : tap)) * 32 * N + own] =
        widen(static_cast<const T*>(p.weight)[int64_t(first) * p.taps() + i]);
  }
  Vector<float, N> bias;
#pragma unroll
  for (int i = 0; i < N; ++i) bias[i] = bias_of<T>(p, min(channel + i, p.channels - 1));
  __syncthreads();
  if (!Measures && channel >= p.channels) return;

  Vector<float, N> weights[S::kTaps];
  auto load_weights = [&](int pass) {
#pragma unroll
    for (int tap = 0; tap < S::kTaps; ++tap)
      weights[tap] = load<N>(staged + ((pass * S::kTaps + tap) * 32 + threadIdx.x) * N);
  };
  if (!kIsGeneral<S>) load_weights(0);

  Moments<N> moments;
  int measured = 0;
  auto convolve = [&](const Tile<T, S, N>& tile) {
    constexpr int kPixels = S::kRows * S::kColumns;
    Vector<float, kPixels * N> accumulators;
#pragma unroll
    for (int i = 0; i < kPixels * N; ++i) accumulators[i] = bias[i % N];
    auto add = [&](int r, int c, int tap, const Vector<float, N>& values) {
#pragma unroll
      for (int i = 0; i < N; ++i) accumulators[(r * S::kColumns + c) * N + i] += weights[tap][i] * values[i];
    };
    auto write = [&](const Patch<T, N>& results, auto put) {
#pragma unroll
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        const int r = pixel / S::kColumns, c = pixel % S::kColumns;
        Vector<float, N> values;
        memcpy(&values, &accumulators[pixel * N], sizeof(values));
        put(results.present(r, c), results.at(r, c), values);
      }
    };
    if constexpr (kIsGeneral<S>) {
#pragma unroll 1
      for (int z, kz = t.z.first_tap(tile.z, z); kz < p.z.kernel; kz += t.z.tap_step, z += t.z.source_step) {
        if (unsigned(z) >= p.source.depth) continue;
#pragma unroll 1
        for (int chunk = 0; chunk < (kHasChunks ? t.chunks : 1); ++chunk)
          load_weights(kz * t.chunks + chunk), tile.run(z, chunk, add);
      }
      normalise<T, kPixels * N, N>(
          p.norm, [&](int k) -> float& { return accumulators[k]; }, [&](int i) { return channel + i; });
      // An activation alone takes the whole tile at once, which hides its latency.
      Ending rest = p.ending;
      if (!kHasChunks && !(rest.residual | rest.slope)) activate<T>(rest.activation, accumulators), rest = {};
      with_ending<T>(rest, [&](auto put) { write(tile.results(), put); });
    } else {
      const Patch<T, N> results = tile.results();
      tile.run(0, 0, add);
      with_ending<T>({}, [&](auto put) { write(results, put); });
      if constexpr (Measures) {
        write(results, [&](uint32_t is_present, T*, const Vector<float, N>& values) {
          const auto stored = widen(narrow<T>(values));
          if (!is_present) return;
#pragma unroll
          for (int i = 0; i < N; ++i) moments.add(i, stored[i], measured == 0);
          ++measured;
        });
      }
    }
  };
  if (channel < p.channels) for_tiles<T, S, N>(p, t, channel, block.rest, convolve);
  if constexpr (Measures) store_moments<kThreads>(p, moments, measured, first, block.rest);
}

// A block has one pass. The first also has the bias.
template <class T, class S, int N>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void stencil_nhwc_wgrad_kernel(const __grid_constant__ Conv p,
                                                                           const __grid_constant__ Tiling t) {
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int chunk = block.next(t.chunks), kz = block.next(p.z.kernel);
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  Vector<float, N> accumulators[S::kTaps + 1] = {};
  if (channel < p.channels) {
    for_tiles<T, S, N>(p, t, channel, block.rest, [&](const Tile<T, S, N>& tile) {
      const Patch<T, N> results = tile.results();
      Vector<float, N> grads[S::kRows][S::kColumns];
#pragma unroll
      for (int k = 0; k < S::kRows * S::kColumns; ++k)
        grads[k / S::kColumns][k % S::kColumns] = results.read(k / S::kColumns, k % S::kColumns);
      const int slice = tile.z * p.z.stride - p.z.padding + kz * p.z.dilation;
      tile.run(slice, chunk, [&](int r, int c, int tap, const Vector<float, N>& values) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          accumulators[tap][i] += grads[r][c][i] * values[i];
          if (tap == 0) accumulators[S::kTaps][i] += grads[r][c][i];
        }
      });
    });
  }

  const int planar = p.y.kernel * p.x.kernel, first_tap = kz * planar + chunk * kLineTaps;
  store_tap_sums<kThreads>(p, accumulators, first, block.rest, [&](int tap) {
    if (tap == S::kTaps) return first_tap > 0 ? -1 : p.taps();
    return tap < planar - chunk * kLineTaps ? first_tap + tap : -1;
  });
}

template <class T, class S, int N>
Error launch_stencil(const StencilNhwcParams& p, const Target& target) {
  static_assert(S::X::kSpan <= kMaxStencilColumns && S::kColumns <= kMaxStencilColumns);
  if (!S::matches(p.tiling) || p.tiling.vector != N) return no_instantiation();
  if constexpr (!S::kUp) {
    if (p.conv.pass == Pass::Wgrad)
      return launch_grid<stencil_nhwc_wgrad_kernel<T, S, N>>(target, p.grid, p.conv, p.tiling);
  }
  if (!kIsGeneral<S> && (p.conv.is_ended() || p.conv.source.depth * p.conv.target.depth > 1))
    return no_instantiation();
  if (p.conv.moments) {
    if constexpr (!kIsGeneral<S> && !S::kUp && (S::kTaps == 9 || S::kTaps == 25))
      return launch_grid<stencil_nhwc_kernel<T, S, N, true>>(target, p.grid, p.conv, p.tiling);
    return no_instantiation();
  }
  return launch_grid<stencil_nhwc_kernel<T, S, N, false>>(target, p.grid, p.conv, p.tiling);
}

template <class T, int KH, int KW, int SH, int SW, bool Up>
Error launch_shape(const StencilNhwcParams& p, const Target& target) {
  using Large = Stencil<KH, KW, SH, SW, 4, Up ? 8 : 4, Up>;
  using Small = Stencil<KH, KW, SH, SW, 2, 4, Up>;
  constexpr bool kHasSmall = sizeof(T) == 2 && (KH * KW == 9 || KH * KW == 25);
  constexpr int kWidest = sizeof(T) == 2 && KH * KW == 9 ? 4 : 4 / sizeof(T);
  if constexpr (kHasSmall) {
    if (Small::matches(p.tiling))
      return p.tiling.vector == 2 ? launch_stencil<T, Small, 2>(p, target)
                                  : launch_stencil<T, Small, kWidest>(p, target);
  }
  // At stride 1, rolling.cu has the large layers.
  if constexpr (SH > 1) return launch_stencil<T, Large, kWidest>(p, target);
  return no_instantiation();
}

template <class T>
Error launch_nhwc(const StencilNhwcParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    if constexpr (sizeof(T) == 2) {
      if (p.conv.y.kernel == 1)
        return launch_stencil<T, Stencil<1, kLineTaps, 1, 1, 1, 14, false>, 4>(p, target);
      if (p.conv.x.kernel == 7 && p.conv.x.stride == 2) {
        return with_flag(p.conv.is_dgrad(),
                         [&](auto up) { return launch_shape<T, 7, 7, 2, 2, up()>(p, target); });
      }
    }
    return with_stencil_shape(p.conv, [&](auto kh, auto kw, auto sh, auto sw, auto up) {
      return launch_shape<T, kh(), kw(), sh(), sw(), up()>(p, target);
    });
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_stencil_nhwc, StencilNhwcParams, launch_nhwc)

}  // namespace tch_ops::depthwise
