// Depthwise convolution: the problem, and the tiling of each kernel.
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::depthwise {

// A dense tensor, NCHW or NHWC, with its strides. A 2D image has one slice, and lines are the rows of one.
struct Image {
  void* data;
  int64_t sample, channel, slice, row, column;
  int32_t depth, height, width;

  template <class T>
  __device__ T* at(int64_t n, int64_t c, int y = 0, int x = 0, int z = 0) const {
    return static_cast<T*>(data) + n * sample + c * channel + z * slice + y * row + x * column;
  }

  // Modulo 2^32, for the kernels that know the distance to be smaller. They then take a third of the
  // instructions.
  __device__ uint32_t offset(uint32_t n, uint32_t c, uint32_t z, uint32_t y, uint32_t x) const {
    return n * uint32_t(sample) + c * uint32_t(channel) + z * uint32_t(slice) + y * uint32_t(row) +
           x * uint32_t(column);
  }

  // The axes are z, y and x.
  __device__ int size(int axis) const { return axis == 0 ? depth : axis == 1 ? height : width; }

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
  void* partials;       // of accumulator type, as [split][filter][the taps, then the bias]
  int64_t batch;
  Axis z, y, x;
  // A group has `multiplier` filters. They share its one channel in the source, or in the target, and have
  // one each in the other: the divisors take a filter to its channel.
  int32_t channels, multiplier;
  Divisor per_source, per_target;
  int32_t is_nhwc;
  int32_t splits;  // how many blocks share the tasks of one channel, or group of channels
  Pass pass;
  int32_t is_paired;  // whether dgrad is launched directly before wgrad
  Ending ending;
  FoldedNorm norm;
  // Unless null: gets the sums of the forward pass's results and of their squares, in f64 as
  // [split][channel][2].
  void* moments;

  __host__ __device__ int taps() const { return z.kernel * y.kernel * x.kernel; }
  __host__ __device__ bool is_dgrad() const { return pass == Pass::Dgrad; }

  __host__ __device__ bool is_ended() const { return !ending.is_empty() || norm.is_present(); }

  __device__ int filters() const { return channels * multiplier; }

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

// Which taps a result meets along one axis, and where. In wgrad the results are the output's pixels.
struct Reach {
  int32_t kernel;
  int32_t scale, offset;  // result t has its tap 0 at (t * scale + offset) / divisor, if that is whole
  Divisor divisor;
  int32_t dilation_quotient, dilation_remainder;  // by the divisor
  int32_t tap_step, source_step;                  // from one tap that it meets to the next
  int32_t period, advance;  // results a period apart meet the same taps, and those so much further on

  // The first tap that the result meets, or `kernel` if none. `source` may lie in the padding.
  __device__ int first_tap(int result, int& source) const {
    uint32_t place = result * scale + offset;
    if (divisor.divisor == 1) return source = place, 0;
    int tap = 0, rest = divisor.divmod(place);
    for (; rest != 0 && tap + 1 < min(kernel, tap_step); ++tap) {
      rest -= dilation_remainder, place -= dilation_quotient;
      if (rest < 0) rest += divisor.divisor, --place;
    }
    source = place;
    return rest == 0 ? tap : kernel;
  }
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

// A kernel of one row goes in *chunks* of `kLineTaps`.
constexpr int kMaxStencilColumns = 24, kLineTaps = 8;

// A *pass* is one chunk of one slice of taps. Results a dilation apart are a *phase*, and share register
// tiles.
struct StencilNhwcTiling {
  StencilAxis y, x;
  Reach z;
  // The digits of a register tile, fastest first. What is left is the sample.
  Divisor column_phases, columns, row_phases, rows, slices;
  int32_t vector, groups;  // a thread's channels, and how many blocks the channels take
  int32_t chunks;
  uint32_t tiles, rounds;
  int64_t offsets[kMaxStencilColumns];  // of each column of a phase, in bytes
};

struct StencilNhwcParams {
  Conv conv;
  StencilNhwcTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_stencil_nhwc, StencilNhwcParams);

// A kernel has up to `kLineReach` taps on either side of its middle. In a *round* a lane has `kLineAhead`
// vectors.
constexpr int kLineWarps = 4, kLineBlocks = 5, kLineReach = 4, kLineAhead = 4;

struct LineTiling {
  Divisor columns, rows;     // the digits of a vector. What is left is the sample
  uint32_t vectors, rounds;  // of one channel
};

struct LineParams {
  Conv conv;
  LineTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_line, LineParams);

constexpr int kVolumeThreads = 128, kVolumeColumns = 8;

struct VolumeTiling {
  Divisor columns, row_groups, runs;  // the digits of a thread. What is left is the sample
  int32_t rows, run;                  // of a thread, the latter in slices
};

struct VolumeParams {
  Conv conv;
  VolumeTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_volume, VolumeParams);

constexpr int kToeplitzWarps = 4, kToeplitzWgradWarps = 8;
// A block of wgrad has this many rows of taps, and multiplies 16 columns of the gradient with this many.
constexpr int kChunkRows = 32, kChunkWindow = 48;

struct ToeplitzTiling {
  Stage window, grads;
  int32_t side, planes, tiles_across, tiles_down, result_vector;
  uint32_t tasks;
  // The *chunks* of taps that wgrad's blocks have. A window starts `slack` columns early, on a multiple of 8.
  int32_t chunks_down, chunks_across, chunk_width, slack;
  int32_t sharers;  // the warps that have one row of taps in wgrad
};

struct ToeplitzParams {
  Conv conv;
  ToeplitzTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_toeplitz, ToeplitzParams);

constexpr int kToeplitzNhwcThreads = 256, kToeplitzNhwcBlocks = 3;

// A rectangle of halves in each plane. Distances are in bytes.
struct PlaneBox {
  int32_t start, pitch;
  Divisor quads;  // of columns, in a row
};

// An *octet* is eight columns. Results a dilation apart are a *phase*.
struct ToeplitzNhwcTiling {
  PlaneBox window, grads;
  // The digits of a task, fastest first. What is left is the sample.
  Divisor column_phases, tiles_across, row_phases, tiles_down;
  Divisor groups;                // how many blocks the channels take
  Divisor entries, row_entries;  // of a plane's table: its pairs of weights, or in wgrad its sums
  int32_t height, width;         // of a task
  int32_t top, left;             // from a result to its first tap
  int32_t across, reach;         // in octets: a task's width, and the window's that each meets at once
  int32_t vector_bits;           // a block has 8 << vector_bits channels
  int32_t plane_bytes, table_bytes, result_pitch;
  uint32_t tasks;
};

struct ToeplitzNhwcParams {
  Conv conv;
  ToeplitzNhwcTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_toeplitz_nhwc, ToeplitzNhwcParams);

// A thread has a run of this many neighbouring accumulators.
constexpr int kRun = 8, kSlidingThreads = 512;

struct SlidingTiling {
  Stage window, grads;
  int32_t height, width, planes, tiles_across, tiles_down;
  // The threads share the taps. Eight rows at a time go to neighbouring lanes.
  int32_t runs, row_groups;
  int32_t slices;  // how many such sets of threads share the gradient's rows
  uint32_t tasks;
};

struct SlidingParams {
  Conv conv;
  SlidingTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_sliding, SlidingParams);

// A thread has `kGatherRows` rows of a vector of channels, or one pixel of `kGatherSpread` single channels.
// In wgrad it has the rows, and up to `kGatherTaps` taps.
constexpr int kGatherThreads = 256, kGatherRows = 4, kGatherSpread = 8, kGatherTaps = 9, kGatherMaxWidth = 16;

struct GatherTiling {
  Reach axes[3];
  // The digits of a thread's *place*, fastest first. What is left is the sample.
  Divisor columns, row_phases, row_groups, slices;
  uint32_t places, rounds;
  int32_t vector, groups;      // how many channels a load takes, and how many blocks all take
  int32_t chunk_taps, chunks;  // wgrad's blocks share the taps
};

struct GatherParams {
  Conv conv;
  GatherTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_gather, GatherParams);

// A register tile is a square of `kPolyphaseTile`. A *run* of up to `kMaxRun` taps of a row is unrolled, and
// a longer row goes in runs of `kLongRun`. A thread stages `kStagedRows` rows at a time.
constexpr int kPolyphaseThreads = 256, kPolyphaseTile = 4, kMaxRun = 9, kLongRun = 8, kStagedRows = 6;
// A block plans so many passes at once, in under `kPlanBytes`.
constexpr int kPlannedPasses = 16, kPlanBytes = 1536;

// Every `steps`-th pixel of a part of some channels, as dense f32 planes in shared memory.
struct Lattice {
  Divisor steps[3];
  uint32_t distances[3];  // of those steps in the image, in elements
  int32_t cells[3];
  int32_t start, pitch, slice_pitch, plane_pitch;  // in floats
  int32_t plane_vector, column_vector;             // a load may take a pair of either
  // The digits of an *item*, which is one vector in `kStagedRows` rows. In NCHW what is left is the plane.
  Divisor inner_planes, columns, row_groups, slices;
  uint32_t items;
  // The same for the prefetches, which take every so-manyth column, and in NHWC only the first plane.
  int32_t prefetch_step;
  Divisor prefetched_columns, prefetched_rows;
  uint32_t prefetches;
};

struct PhaseAxis {
  Reach reach;
  // Results `period` apart are a *phase*, and so are taps `tap_step` apart.
  Divisor period, result_phases, tap_step, tap_phases;
  int32_t taps;  // the most in a phase
  int32_t tile;  // a task's results, all of one phase
  Divisor tiles;
  int32_t threads, each;  // that share the tile, and the results of one
  int32_t chunk, chunks;  // in wgrad, the taps of a thread, and how many threads a phase's take
};

struct PolyphaseTiling {
  PhaseAxis axes[3];
  Lattice window, grads;
  int32_t planes, groups;  // a block's channels, and how many blocks the channels take
  int32_t plane_digit;     // how many of x, y and z change faster with the thread. In wgrad, none or all
  int32_t passes;          // a task's windows: one for each phase of taps, and each channel that it sums
  int32_t weight_pitch, weight_plane_pitch, result_vector;
  uint32_t tasks;
};

struct PolyphaseParams {
  Conv conv;
  PolyphaseTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_polyphase, PolyphaseParams);

constexpr int kSmallThreads = 256;

struct SmallTiling {
  Reach axes[3];
  // The digits of a result, fastest first. What is left is the sample. `lanes` and `groups` make the channel.
  Divisor lanes, columns, rows, slices, groups;
  // In wgrad they are `lanes`, `taps` with the bias as the last, and `groups`.
  Divisor taps, kernel_columns, kernel_rows;
  uint32_t channels;  // in wgrad, the filters
  int32_t pixels;     // of one channel, in all samples
  int32_t is_one_row;
};

// Its wgrad writes the gradients themselves, and no partial sums.
struct SmallParams {
  Conv conv;
  SmallTiling tiling;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_small, SmallParams);

constexpr int kGeneralThreads = 256, kGeneralSamples = 4, kGeneralTaps = 10;

struct GeneralParams {
  Conv conv;
  Reach axes[3];
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_general, GeneralParams);

struct SumParams {
  Conv conv;
  int32_t sharers;
};
TCH_OPS_LAUNCHER(depthwise_sum, SumParams);

}  // namespace tch_ops::depthwise
