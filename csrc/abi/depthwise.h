// Depthwise convolution: the problem, and the tiling of each kernel.
#pragma once

#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::depthwise {

// A dense tensor, NCHW or NHWC, with its strides.
struct Image {
  void* data;
  int64_t sample, channel, row, column;
  int32_t height, width;

  template <class T>
  __device__ T* at(int64_t n, int64_t c, int y = 0, int x = 0) const {
    return static_cast<T*>(data) + n * sample + c * channel + y * row + x * column;
  }

  __device__ bool has(int y, int x) const {
    return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }
};

enum class Pass : int32_t { Forward, Dgrad, Wgrad };

// The source and the target are the input and the output; for dgrad, their gradients the other way round.
// Wgrad reads the input and, as the target, the output's gradient.
struct Conv {
  Image source, target;
  void *weight, *bias;  // the bias may be null, and so may a weight's gradient
  void* partials;       // of accumulator type, as [split][output channel][the taps, then the bias]
  int64_t batch;
  Axis y, x;
  int32_t channels, multiplier, is_nhwc;
  int32_t splits;  // how many blocks share the tasks of one channel, or group of channels
  Pass pass;
  int32_t is_paired;  // whether dgrad is launched directly before wgrad

  __host__ __device__ int taps() const { return y.kernel * x.kernel; }
  __host__ __device__ bool is_dgrad() const { return pass == Pass::Dgrad; }

  // At stride 1, dgrad is a convolution with the flipped kernel and this padding.
  __device__ int padding(const Axis& axis) const {
    return is_dgrad() ? axis.kernel - 1 - axis.padding : axis.padding;
  }

  template <class T>
  __device__ T flipped_weight(int64_t channel, int tap) const {
    return static_cast<const T*>(weight)[channel * taps() + (is_dgrad() ? taps() - 1 - tap : tap)];
  }

  template <class A>
  __device__ A* partials_of(int64_t split, int64_t channel) const {
    return static_cast<A*>(partials) + (split * channels * multiplier + channel) * (taps() + 1);
  }
};

// A window of some samples in shared memory. Distances are in elements. `vector` divides the columns, both
// pitches, and every left edge.
struct Stage {
  int32_t rows, columns, pitch, plane_pitch, vector;
};

// One axis of an unrolled kernel. The first five fields say which instantiation it is.
struct StencilAxis {
  int32_t taps, stride;
  int32_t results;  // in a thread's register tile
  int32_t lead;     // with a padding of taps / 2, how far the tile's window starts before its own place
  int32_t span;     // of that window
  // Register tile t of `count` has the results from t * results - shift. That of 0 has its window at
  // `origin`.
  int32_t shift, origin, count;
};

constexpr int kStencilThreads = 256;

struct StencilNchwTiling {
  StencilAxis y, x;
  Stage stage;
  int32_t across, down, planes;  // a task's register tiles, and its samples
  int32_t tiles_across, tiles_down, result_vector;
  uint32_t tasks;
};

struct StencilNchwParams {
  Conv conv;
  StencilNchwTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_stencil_nchw, StencilNchwParams);

constexpr int kMaxStencilColumns = 20;

struct StencilNhwcTiling {
  StencilAxis y, x;
  int32_t vector, groups;  // a thread's channels, and how many blocks the channels take
  uint32_t tiles, rounds;
  int64_t offsets[kMaxStencilColumns];  // of each column, in bytes
};

struct StencilNhwcParams {
  Conv conv;
  StencilNhwcTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_stencil_nhwc, StencilNhwcParams);

constexpr int kToeplitzWarps = 4, kToeplitzWgradWarps = 8;
// A block of wgrad has this many rows of taps, and multiplies 16 columns of the gradient with this many.
constexpr int kChunkRows = 32, kChunkWindow = 48;

struct ToeplitzTiling {
  Stage window, grads;
  int32_t side, planes, tiles_across, tiles_down, result_vector;
  uint32_t tasks;
  // The *chunks* of taps that wgrad's blocks have. A window starts `slack` columns early, on a multiple of 8.
  int32_t chunks_down, chunks_across, chunk_width, slack;
};

struct ToeplitzParams {
  Conv conv;
  ToeplitzTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_toeplitz, ToeplitzParams);

// A thread has a run of this many neighbouring accumulators.
constexpr int kRun = 8, kSlidingThreads = 512;

struct SlidingTiling {
  Stage window, factors;
  int32_t height, width, planes, tiles_across, tiles_down;
  // The results that the threads share: the tile's pixels, or the taps. Eight rows at a time go to
  // neighbouring lanes.
  int32_t runs, row_groups;
  int32_t slices;  // in wgrad, how many such sets of threads share the gradient's rows
  uint32_t tasks;
};

struct SlidingParams {
  Conv conv;
  SlidingTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_sliding, SlidingParams);

constexpr int kGeneralThreads = 256, kGeneralSamples = 4, kGeneralTaps = 10;

struct GeneralParams {
  Conv conv;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_general, GeneralParams);

struct SumParams {
  Conv conv;
  int32_t sharers;
};
TCH_OPS_LAUNCHER(depthwise_sum, SumParams);

}  // namespace tch_ops::depthwise
