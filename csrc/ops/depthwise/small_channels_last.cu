// Small kernels on channels-last tensors. A thread keeps to N channels, whose weights or sums stay in its
// registers, and takes blocks of pixels straight from global memory. The threads along y have neighbouring
// blocks, so L1 serves the overlap of their windows.
#include "ops/depthwise/stencil.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = 256;

template <class S>
struct Tiling {
  typename S::Y::Blocks y;
  typename S::X::Blocks x;
  int groups, parts;
  uint32_t blocks, rounds;
  int64_t offsets[S::X::kSpan + S::kColumns];  // of each column, in bytes
};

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

  __device__ Pack<float, N> read(int r, int c) const { return widen(load_if<N>(present(r, c), at(r, c))); }
};

// Calls `work(results, read)` for each of this thread's blocks.
template <class T, class S, int N, class Work>
__device__ __forceinline__ void for_blocks(const Params& p, const Tiling<S>& t, int channel, int part,
                                           Work&& work) {
  const Share share(t.rounds, part, t.parts);
  const uint32_t end = min(share.end * blockDim.y, t.blocks);
#pragma unroll 1
  for (uint32_t index = share.first * blockDim.y + threadIdx.y; index < end; index += blockDim.y) {
    Digits block{index};
    const int column = block.next(t.x.count), row = block.next(t.y.count);
    const Patch<T, N> window(p.source, t.offsets, block.rest, channel, row * S::Y::kAdvance + t.y.origin,
                             column * S::X::kAdvance + t.x.origin);
    work(Patch<T, N>(p.target, t.offsets, block.rest, channel, row * S::kRows - t.y.shift,
                     column * S::kColumns - t.x.shift),
         [&](int r, Pack<float, N>* values) {
#pragma unroll
           for (int c = 0; c < S::X::kSpan; ++c) values[c] = window.read(r, c);
         });
  }
}

template <class S, int N>
constexpr int kBlocks = (S::kTaps + S::kRows * S::kColumns) * N <= 76 ? 2 : 1;

template <class T, class S, int N>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void pixels_kernel(const __grid_constant__ Params p,
                                                               const __grid_constant__ Tiling<S> t) {
  __shared__ float staged[32 * N * S::kTaps];
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  const int count = min(int(blockDim.x * N), p.channels - first) * S::kTaps;
  const bool flips = !S::kUp && p.transposed();
#pragma unroll 4
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y) {
    const int tap = flips ? S::kTaps - 1 - i % S::kTaps : i % S::kTaps;
    staged[tap * 32 * N + i / S::kTaps] =
        widen(static_cast<const T*>(p.weight)[int64_t(first) * S::kTaps + i]);
  }
  Pack<float, N> weights[S::kTaps], bias;
#pragma unroll
  for (int i = 0; i < N; ++i) bias[i] = p.bias_of<T>(min(channel + i, p.channels - 1));
  __syncthreads();
  if (channel >= p.channels) return;
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap) weights[tap] = load<N>(staged + (tap * 32 + threadIdx.x) * N);

  for_blocks<T, S, N>(p, t, channel, block.rest, [&](const Patch<T, N>& results, auto&& read) {
    Pack<float, N> sums[S::kRows][S::kColumns];
#pragma unroll
    for (int i = 0; i < S::kRows * S::kColumns; ++i) sums[i / S::kColumns][i % S::kColumns] = bias;
    S::template run<Pack<float, N>>(read, [&](int r, int c, int tap, const Pack<float, N>& values) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[r][c][i] += weights[tap][i] * values[i];
    });
#pragma unroll
    for (int i = 0; i < S::kRows * S::kColumns; ++i) {
      const int r = i / S::kColumns, c = i % S::kColumns;
      store_if(results.present(r, c), results.at(r, c), narrow<T>(sums[r][c]));
    }
  });
}

template <class T, class S, int N>
__global__ __launch_bounds__(kThreads,
                             kBlocks<S, N>) void pixels_weights_kernel(const __grid_constant__ Params p,
                                                                       const __grid_constant__ Tiling<S> t) {
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N, channel = first + threadIdx.x * N;
  Pack<float, N> sums[S::kTaps + 1] = {};
  if (channel < p.channels) {
    for_blocks<T, S, N>(p, t, channel, block.rest, [&](const Patch<T, N>& results, auto&& read) {
      Pack<float, N> grads[S::kRows][S::kColumns];
#pragma unroll
      for (int k = 0; k < S::kRows * S::kColumns; ++k)
        grads[k / S::kColumns][k % S::kColumns] = results.read(k / S::kColumns, k % S::kColumns);
      S::template run<Pack<float, N>>(read, [&](int r, int c, int tap, const Pack<float, N>& values) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[tap][i] += grads[r][c][i] * values[i];
          if (tap == 0) sums[S::kTaps][i] += grads[r][c][i];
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
      if (start + i / N <= S::kTaps) all[i / N][thread * N + i % N] = sums[start + i / N][i % N];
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
Attempt launch_pixels(const Params& p, const Target& target, int& parts) {
  if (alignment_of<T>({p.source.data, p.target.data}, p.channels) < N) return {};
  Tiling<S> t{S::Y::blocks(p, p.y), S::X::blocks(p, p.x)};
  for (size_t i = 0; i < std::size(t.offsets); ++i) t.offsets[i] = i * p.channels * sizeof(T);
  const int packs = p.channels / N, per_sector = 32 / (N * sizeof(T));
  t.groups = ceil_div(packs, 32);
  const int width = std::min(packs, round_up(ceil_div(packs, t.groups), per_sector));
  const int64_t blocks = p.batch * t.y.count * t.x.count;
  if (blocks > INT32_MAX) return {};
  // Few pixels are spread over more blocks.
  const int height =
      std::clamp<int64_t>(blocks * t.groups / kProcessors, ceil_div(96, width), kThreads / width);
  t.blocks = blocks, t.rounds = ceil_div(blocks, height);
  const int resident = kProcessors * (kBlocks<S, N> * kThreads / round_up(width * height, 32));
  if constexpr (!S::kUp) {
    if (p.pass == Pass::WeightGradient) {
      parts = t.parts = p.parts(t.rounds, t.groups, resident, 1);
      return launch<pixels_weights_kernel<T, S, N>>(target, int64_t(t.groups) * parts, dim3(width, height), 0,
                                                    p, t);
    }
  }
  t.parts = p.parts(t.rounds, t.groups, resident, 2);
  return launch<pixels_kernel<T, S, N>>(target, int64_t(t.groups) * t.parts, dim3(width, height), 0, p, t);
}

template <class T, int KH, int KW, int SH, int SW, bool Up>
Attempt launch_shape(const Params& p, const Target& target, int& parts) {
  // Seven columns divide the usual maps.
  constexpr int kColumns = Up ? 8 : SH > 1 ? 4 : 7;
  using Usual = Stencil<KH, KW, SH, SW, 4, kColumns, Up>;
  // A thread that has only a block or two would mostly wait for the long code of a large one.
  using Small = Stencil<KH, KW, SH, SW, 2, 4, Up>;
  const int64_t outputs = p.batch * p.channels * p.y.outputs * p.x.outputs;
  if constexpr (sizeof(T) == 2 && KH * KW == 9) {
    const Attempt attempt = outputs >= 6 << 20 ? launch_pixels<T, Usual, 4>(p, target, parts)
                                               : launch_pixels<T, Small, 4>(p, target, parts);
    return attempt ? attempt : launch_pixels<T, Small, 2>(p, target, parts);
  } else {
    if constexpr (sizeof(T) == 2 && KH * KW == 25) {
      if (outputs < 5 << 18) return launch_pixels<T, Small, 2>(p, target, parts);
    }
    return launch_pixels<T, Usual, 4 / sizeof(T)>(p, target, parts);
  }
}

}  // namespace

template <class T>
Attempt try_small_channels_last(const Params& p, const Target& target, int& parts) {
  return with_small_kernel(p, [&](auto kh, auto kw, auto sh, auto sw, auto up) {
    return launch_shape<T, kh(), kw(), sh(), sw(), up()>(p, target, parts);
  });
}

template Attempt try_small_channels_last<float>(const Params&, const Target&, int&);
template Attempt try_small_channels_last<__half>(const Params&, const Target&, int&);
template Attempt try_small_channels_last<__nv_bfloat16>(const Params&, const Target&, int&);

}  // namespace tch_ops::depthwise
