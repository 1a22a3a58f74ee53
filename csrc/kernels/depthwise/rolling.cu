// 3x3, 5x5, 7x7 and 3x3x3 depthwise kernels at stride 1 on NHWC, with any dilation. A thread rolls down a
// strip: each row of the source meets every row of taps, and finishes one row of results. For 3x3 one launch
// can give both gradients, from one read of the output's, and apply an activation's derivative to it. The
// forward pass of 3x3 and 5x5 can take batch norm's statistics.
//
// Tile:   A thread has four bytes of channels in seven columns. Its block has a range of steps.
// Loads:  Each thread, straight from global memory and a row ahead.
// Math:   FFMA. Registers hold the weights and the unfinished rows; in wgrad the sums and the rows they meet.
// Shared: The weights on their way in, and any sums on their way out.
// Bound:  Memory for 3x3, and FFMA from 5x5 on.
#include "abi/depthwise_rolling.h"
#include "kernels/depthwise/tap_sums.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kThreads = kRollingThreads, kColumns = kRollingColumns;
using Tiling = RollingTiling;

// A thread's `Width` columns of an image, of which some may lie outside it.
template <class T, int Width>
struct Strip {
  static constexpr int N = 4 / sizeof(T);
  using Row = Vector<T, N>[Width];

  const Tiling& t;
  T* first;          // in the row that the thread has reached
  uint32_t columns;  // a bit for each that exists

  __device__ Strip(const Image& image, const Tiling& t, T* first, int left, bool exists)
      : t(t), first(first) {
    const Divisor& step = t.column_phases;
    auto before = [&](int x) { return min(int(step.quotient(max(x - left, 0) + step.divisor - 1)), Width); };
    columns = settled(exists ? ((1u << before(image.width)) - 1) & (~0u << before(0)) : 0);
  }

  __device__ T* at(int column, int64_t bytes) const {
    T* row = settled(bytes_after(first, bytes));
    return column == 0 ? row : bytes_after(row, t.offsets[column]);
  }

  // The row so many bytes further, or zeros. With a branch around it, ptxas waits for the loads at once.
  __device__ __forceinline__ void read(Row& row, bool exists, int64_t bytes = 0) const {
    const uint32_t present = exists ? columns : 0;
#pragma unroll
    for (int c = 0; c < Width; ++c) row[c] = load_if<N>(present & 1 << c, at(c, bytes));
  }
};

// `Convolve` is the forward pass or dgrad, and `Measure` the former with moments in place of an ending.
enum class Job { Convolve, Measure, Wgrad, Both, GatedBoth };

// The taps' sums multiply the source's window with the *centres*: the output's gradient, or with both
// gradients the input.
template <class T, int K, int Depth, Job J>
struct Roller {
  static constexpr bool kConvolves = J != Job::Wgrad, kSums = J >= Job::Wgrad;
  static constexpr int N = 4 / sizeof(T), kTaps = Depth * K * K, kSpan = kColumns + K - 1;
  using Channels = Vector<float, N>;
  using Row = Vector<float, kColumns * N>;
  using Window = Channels[Depth][kSpan];

  const Conv& p;
  const Tiling& t;
  const RollingExtras& extras;
  int channel;
  Channels weights[kConvolves ? kTaps : 1], bias, sums[kSums ? kTaps + 1 : 1] = {};
  Moments<N> moments;
  int measured = 0;  // how many results of each channel

  // `staged` has the thread's filters. The norm is folded into them.
  __device__ __forceinline__ void take_weights(const T* staged) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto norm = affine_of<T>(J == Job::Convolve ? p.norm : FoldedNorm{}, channel + i);
      bias[i] = norm(bias_of<T>(p, channel + i));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) weights[tap][i] = widen(staged[i * kTaps + tap]) * norm.scale;
    }
  }

  // Calls `meet(tap, i, place, value)` for each product of a row of taps. `place` is in a `Row`, and i its
  // channel.
  template <class Meet>
  __device__ __forceinline__ static void for_products(const Window& window, int ky, Meet&& meet) {
#pragma unroll
    for (int tap = 0; tap < Depth * K; ++tap) {
#pragma unroll
      for (int place = 0; place < kColumns * N; ++place)
        meet((tap / K * K + ky) * K + tap % K, place % N, place,
             window[tap / K][place / N + tap % K][place % N]);
    }
  }

  __device__ __forceinline__ Row with_taps(Row row, const Window& window, int ky) const {
    for_products(window, ky,
                 [&](int tap, int i, int place, float value) { row[place] += weights[tap][i] * value; });
    return row;
  }

  __device__ __forceinline__ void sum_taps(const Row& centres, const Window& window, int ky) {
    for_products(window, ky,
                 [&](int tap, int i, int place, float value) { sums[tap][i] += centres[place] * value; });
  }

  __device__ __forceinline__ static Row widened(const Vector<T, N> (&pixels)[kColumns]) {
    Row row;
#pragma unroll
    for (int place = 0; place < kColumns * N; ++place) row[place] = widen(pixels[place / N])[place % N];
    return row;
  }

  __device__ __forceinline__ static Vector<T, N> rounded(const Row& row, int column) {
    Channels pixel;
    memcpy(&pixel, &row[column * N], sizeof(pixel));
    return narrow<T>(pixel);
  }

  // Where the activation is flat, even a NaN becomes 0.
  __device__ __forceinline__ Channels gated(Channels grad, const Channels& kept) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float slope = extras.is_relu ? float(!(kept[i] <= 0)) : kept[i];
      grad[i] = slope == 0 ? 0 : grad[i] * slope;
    }
    return grad;
  }

  // Of the results as they are stored, which the norm reads. If any column exists, the first does.
  __device__ __forceinline__ void measure(uint32_t columns, const Row& row) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const Channels pixel = widen(rounded(row, c));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (columns & 1 << c) moments.add(i, pixel[i], c == 0 && measured == 0);
      }
    }
    measured += __popc(columns);
  }

  __device__ __forceinline__ void write(const Strip<T, kColumns>& results, Row row) {
    auto put = [&](const Row& values, int64_t bytes) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        store_if(results.columns & 1 << c, results.at(c, bytes), rounded(values, c));
    };
    auto residual = [&] {
      Vector<T, N> terms[kColumns];
      results.read(terms, true, p.ending.residual);
      return widened(terms);
    };
    // Seven rows of taps leave no registers for an ending.
    if (J == Job::Convolve && K < 7 && !p.ending.is_empty())
      apply_ending<T>(p.ending, row, residual, [&](const Row& slopes) { put(slopes, p.ending.slope); });
    put(row, 0);
    if constexpr (J == Job::Measure) measure(results.columns, row);
  }

  // `count` rows of results of one phase, from the image's row `top` on.
  __device__ __forceinline__ void roll(uint32_t strip, int top, int count) {
    const bool exists = strip < t.strips;
    const int phase = t.column_phases.divmod(strip),
              left = t.columns.divmod(strip) * kColumns * p.x.dilation + phase, z = t.slices.divmod(strip);
    auto padding = [&](const Axis& axis) {
      return p.is_dgrad() ? (axis.kernel - 1) * axis.dilation - axis.padding : axis.padding;
    };
    const int front = Depth > 1 ? z - padding(p.z) : 0, dilation = p.y.dilation;
    int y = top - padding(p.y);
    Strip<T, kSpan> source(p.source, t, p.source.at<T>(strip, channel, y, left - padding(p.x), front),
                           left - padding(p.x), exists);
    T* const corner = p.target.at<T>(strip, channel, top, left, z);
    Strip<T, kColumns> results(p.target, t, corner, left, exists), centres = results;
    if (kConvolves && kSums)
      centres.first = static_cast<T*>(extras.input) + (corner - static_cast<T*>(p.target.data));

    Vector<T, N> next[Depth][kSpan], next_kept[kSpan], next_centres[kColumns];
    auto fetch = [&](int i) {
      const bool has_row = i < count + K - 1 && unsigned(y) < unsigned(p.source.height);
#pragma unroll
      for (int kz = 0; kz < Depth; ++kz) {
        const bool has_slice = Depth == 1 || unsigned(front + kz * p.z.dilation) < unsigned(p.source.depth);
        source.read(next[kz], has_row && has_slice, kz * t.slice_step);
      }
      if constexpr (J == Job::GatedBoth) source.read(next_kept, has_row, extras.gate);
    };
    fetch(0);
    if (kSums) centres.read(next_centres, true);

    // Entry j is of the result that the next row of the source meets with the taps of row K - 1 - j.
    Row unfinished[K - 1] = {}, held[K - 1] = {};
#pragma unroll 1
    for (int i = 0; i < count + K - 1; ++i) {
      Window window;
#pragma unroll
      for (int k = 0; k < Depth * kSpan; ++k) {
        window[k / kSpan][k % kSpan] = widen(next[k / kSpan][k % kSpan]);
        if constexpr (J == Job::GatedBoth) window[0][k] = gated(window[0][k], widen(next_kept[k]));
      }
      source.first = bytes_after(source.first, t.source_step), y += dilation;
      centres.first = bytes_after(centres.first, t.target_step);
      fetch(i + 1);

      auto meets = [&](int ky) { return unsigned(i - ky) < unsigned(count); };
      auto sum_bias = [&](auto value) {
#pragma unroll
        for (int place = 0; place < kColumns * N; ++place) sums[kTaps][place % N] += value(place);
      };
      if (meets(K - 1)) {
        if constexpr (kSums) sum_taps(held[0], window, K - 1);
        if constexpr (kConvolves) write(results, with_taps(unfinished[0], window, K - 1));
        results.first = bytes_after(results.first, t.target_step);
      }
      // An unfinished row moves up as it takes its first product.
#pragma unroll
      for (int ky = K - 2; ky >= 0; --ky) {
        const int j = K - 2 - ky;
        if (!meets(ky)) continue;
        if constexpr (kSums) {
          held[j] = ky > 0 ? held[min(j + 1, K - 2)] : widened(next_centres);
          if (ky == 0) centres.read(next_centres, i + 1 < count);
          sum_taps(held[j], window, ky);
          if (!kConvolves && ky == 0) sum_bias([&](int place) { return held[j][place]; });
          if (kConvolves && ky == K / 2)
            sum_bias([&](int place) { return window[0][place / N + K / 2][place % N]; });
        }
        if constexpr (kConvolves) {
          Row start;
#pragma unroll
          for (int place = 0; place < kColumns * N; ++place)
            start[place] = ky > 0 ? unfinished[min(j + 1, K - 2)][place] : bias[place % N];
          unfinished[j] = with_taps(start, window, ky);
        }
      }
    }
  }
};

// How many threads an SM holds without spills. src/kernels/depthwise/rolling.rs has the same.
template <class T, int Taps, bool Both>
constexpr int kResident = Both && sizeof(T) == 2                        ? 384
                          : Taps == 9 || (Taps == 25 && sizeof(T) == 4) ? 512
                                                                        : 256;

template <class T, int K, int Depth, Job J>
__global__ __launch_bounds__((kResident<T, Depth * K * K, J >= Job::Both>),
                             1) void rolling_kernel(const __grid_constant__ Conv p,
                                                    const __grid_constant__ Tiling t,
                                                    const __grid_constant__ RollingExtras extras) {
  using Own = Roller<T, K, Depth, J>;
  constexpr int N = Own::N, kTaps = Own::kTaps;
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int first = block.next(t.groups) * blockDim.x * N;
  Own roller{p, t, extras, first + int(threadIdx.x) * N};
  const bool is_active = roller.channel < p.channels;
  if constexpr (Own::kConvolves) {
    T* staged = reinterpret_cast<T*>(dynamic_shared);
    const int count = min(int(blockDim.x * N), p.channels - first) * kTaps;
#pragma unroll 8
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y)
      staged[i] = p.flipped_weight<T>(first + i / kTaps, i % kTaps);
    __syncthreads();
    if (is_active) roller.take_weights(staged + threadIdx.x * N * kTaps);
  }

  const Share share(t.steps, block.rest, p.splits);
#pragma unroll 1
  for (uint32_t step = share.first; step < share.end && is_active;) {
    uint32_t strips = step;
    const int row = t.rows.divmod(strips), top = row * p.y.dilation + t.row_phases.divmod(strips);
    const int steps = min(t.rows.divisor - row, share.end - step),
              count =
                  min(steps, int(t.row_phases.quotient(max(p.target.height - top, 0) + p.y.dilation - 1)));
    if (count > 0) roller.roll(strips * blockDim.y + threadIdx.y, top, count);
    step += steps;
  }
  if constexpr (J == Job::Measure)
    store_moments<kThreads>(p, roller.moments, roller.measured, first, block.rest);
  if constexpr (Own::kSums) {
    store_tap_sums<kThreads>(p, roller.sums, first, block.rest,
                             [](int tap) { return Own::kConvolves && tap < kTaps ? kTaps - 1 - tap : tap; });
  }
}

template <Job J>
using JobConstant = std::integral_constant<Job, J>;

template <class T, int K, int Depth>
Error launch_taps(const RollingParams& p, const Target& target) {
  auto run = [&](auto job) {
    return launch_grid<rolling_kernel<T, K, Depth, job()>>(target, p.grid, p.conv, p.tiling, p.extras);
  };
  if (K == 7 && !p.conv.ending.is_empty()) return no_instantiation();
  if (p.conv.moments) {
    if constexpr (K * Depth <= 5) return run(JobConstant<Job::Measure>());
    return no_instantiation();
  }
  if (p.extras.input) {
    if constexpr (K * Depth == 3)
      return p.extras.is_gated ? run(JobConstant<Job::GatedBoth>()) : run(JobConstant<Job::Both>());
    return no_instantiation();
  }
  return p.conv.pass == Pass::Wgrad ? run(JobConstant<Job::Wgrad>()) : run(JobConstant<Job::Convolve>());
}

template <class T>
Error launch_rolling(const RollingParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.conv.taps() == 9) return launch_taps<T, 3, 1>(p, target);
    if (p.conv.taps() == 25) return launch_taps<T, 5, 1>(p, target);
    if (p.conv.taps() == 27) return launch_taps<T, 3, 3>(p, target);
    if (p.conv.taps() == 49) return launch_taps<T, 7, 1>(p, target);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_rolling, RollingParams, launch_rolling)

}  // namespace tch_ops::depthwise
