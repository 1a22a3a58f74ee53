// Shifts, and the shift convolution with zero fill. `distances` is [channel][y, x].
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::shift {

// A dense tensor that has every so-manyth row and column of an image.
struct Sampled {
  void* data;
  Divisor height, width, spacing_y, spacing_x;

  __device__ int64_t pixels() const { return int64_t(height.divisor) * width.divisor; }
  bool is_strided() const { return spacing_y.divisor > 1 || spacing_x.divisor > 1; }
};

// The widest that the tiled kernel stages.
constexpr int kMoveHalo = 2;

struct MoveParams {
  Sampled source, target;
  const int64_t* distances;
  int64_t batch;
  Divisor channels;
  int32_t height, width, border_y, border_x, is_nhwc, is_adjoint;
  int32_t tile_rows, tile_columns;  // of the target, in the tiled kernel; 0 for the other
  int32_t vector;
};
TCH_OPS_LAUNCHER(shift_move, MoveParams);

// The convolution kernels keep a table of the channels in shared memory.
constexpr int kMaxChannels = 2048;

// At stride 1. All are dense and aligned, the channels are whole vectors, and a sample has fewer than 2^29
// elements.
struct NchwParams {
  const void* x;
  void *y, *weight;  // in wgrad: the output's gradient, and partial sums as [split][filter][channel]
  const void* bias;
  const int64_t* distances;
  Divisor plane_vectors, width;
  int32_t height;
  int32_t wraps;    // whether a vector may go on in the next row
  int32_t vectors;  // in one channel of the whole batch
  int32_t channels, filters;
  int32_t n_tiles;  // of 8 filters, in a warp
  int32_t sharers;  // in the forward pass, how many warps with different filters share their loads
  int32_t splits;   // 0 in the forward pass
};
TCH_OPS_LAUNCHER(shift_conv_nchw, NchwParams);

// A tile has patches of this side, this many filters, and in wgrad this many channels.
constexpr int kPatchSide = 8, kTileFilters = 256, kTileChannels = 128;

// At stride 1. All are dense and aligned, and the channels and filters are whole vectors.
struct NhwcParams {
  void* x;
  void *y, *weight;  // in wgrad: the output's gradient, and partial sums as [split][channel][filter]
  Epilogue epilogue;
  const int64_t* distances;
  int32_t batch, height, width, channels, filters;
  int32_t splits;  // 0 in the forward pass
  Divisor across, down, filter_tiles, channel_tiles;
  int32_t patches, tiles;
};
TCH_OPS_LAUNCHER(shift_conv_nhwc, NhwcParams);

// Of a block.
constexpr int kNarrowFilters = 64, kNarrowPixels = 32;

// All are dense, and x has fewer than 2^31 elements.
struct NarrowParams {
  const void *x, *weight, *bias;
  void* y;
  const int64_t* distances;
  Divisor plane, columns;  // of the result
  uint32_t pixels;         // in one filter of the whole batch
  int32_t height, width, stride_y, stride_x;
  int32_t channels, filters, is_nhwc;
  int32_t weight_has_vectors;  // of four channels
};
TCH_OPS_LAUNCHER(shift_conv_narrow, NarrowParams);

}  // namespace tch_ops::shift
