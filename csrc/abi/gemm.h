// out[m][n] = Σ a[m][k] * b[n][k], where each index may stand for several axes of a tensor.
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"
#include "abi/tma.h"

namespace tch_ops::gemm {

// A step of it moves by `stride` bytes, and in an image by (y, x) too.
struct Digit {
  int64_t size, stride;
  Divisor divisor;
  int32_t y, x;
};

struct Index {
  Digit digits[3];  // fastest first
  int64_t count;
};

// The indices of an operand: its M or N, and K.
enum class Side : int32_t { None, Mn, K };

// Moves each channel of an operand by its own distance.
struct Shifts {
  const int64_t* distances;
  int64_t row, column;  // the image's strides
  int32_t border_y, border_x;
  Side channels;
};

struct Operand {
  const void* data;  // of the pixel (y, x), which may lie in the padding
  Index mn, k;
  Shifts shifts;
  int64_t batch[2];
  int32_t y, x, height, width;
  int32_t is_k_major;     // whether neighbours in memory are neighbours in K
  int32_t is_vectorized;  // whether 16 bytes of such neighbours are always aligned, and all present or absent
  int32_t is_plain;       // whether it is vectorized, has no image, and each index one digit

  __device__ bool keeps_border() const { return shifts.border_y | shifts.border_x; }
};

// An element whose x reaches `width` is padding, and is not stored.
struct Output {
  void* data;
  Index m, n;
  Epilogue epilogue;
  int64_t batch[2], batch_sizes[2], split_stride;
  int32_t width, is_n_major;
  int32_t is_wide;  // whether it has the accumulator's type

  __host__ __device__ int64_t batches() const { return batch_sizes[0] * batch_sizes[1]; }

  // Of one GEMM of the batch, in a tensor with these strides.
  __device__ int64_t batch_offset(const int64_t (&strides)[2], int64_t index) const {
    const int64_t outer = index < batch_sizes[0] ? 0 : index / batch_sizes[0];
    return (index - outer * batch_sizes[0]) * strides[0] + outer * strides[1];
  }
};

constexpr int kGatherTile = 128;

enum class Math : int32_t { Mma, Ffma, Naive };

// Each split of K has an output of its own. Only `a` may be shifted.
struct GatherParams {
  Operand a, b;
  Output out;
  int64_t splits, k_per_split;
  Math math;
};
TCH_OPS_LAUNCHER(gemm_gather, GatherParams);

// An operand or the output of the wgmma kernel.
struct Matrix {
  TmaTensor tensor;
  int32_t rows;         // its M or N
  int32_t is_mn_major;  // whether a line runs along the rows, and not along K
  int32_t stays;  // whether all of a block's tiles have the same part of it, whose K tile i stays in stage i
  // In tiled mode: whether the last two axes follow the taps, and whether they follow the batch.
  int32_t by_tap[2], by_batch[2];
  // In im2col mode, as (x, y): how many positions there are, the first tap's offset, and the taps' distance.
  Divisor positions[2];
  int32_t first_tap[2], tap_steps[2];
  // An output in im2col mode may have a `gap` after each `run` of columns.
  Divisor run;
  int32_t gap;

  // In im2col mode, a line is the channels of one position.
  __device__ int4 coordinates(int in_line, uint32_t line, int2 tap, int2 batch) const {
    if (!tensor.is_im2col)
      return {in_line, int(line), by_tap[0] * tap.x + by_batch[0] * batch.x,
              by_tap[1] * tap.y + by_batch[1] * batch.y};
    const int x = positions[0].divmod(line), y = positions[1].divmod(line);
    return {in_line, tensor.lower[0] + x * tensor.steps[0], tensor.lower[1] + y * tensor.steps[1], int(line)};
  }

  // Of an output in tiled mode.
  template <class T>
  __device__ T* at(int row, int column, int2 batch) const {
    const uint64_t bytes =
        row * tensor.strides[0] + batch.x * tensor.strides[1] + batch.y * tensor.strides[2];
    return reinterpret_cast<T*>(static_cast<char*>(tensor.data) + bytes) + column;
  }

  __device__ int2 offsets(int2 tap) const {
    return {first_tap[0] + tap.x * tap_steps[0], first_tap[1] + tap.y * tap_steps[1]};
  }
};

// Tiles that run at the same time form a `band` of so many along M, so that they meet their operands in L2.
struct TileSchedule {
  Divisor per_gemm, per_band, splits;
  int32_t band, tiles_m, count, blocks;
};

constexpr int kPipelineBytes = 192 << 10;

// A K tile is one line. Taps belong to K, except in a weight gradient, which has them in M or N. Either way,
// each tap's channels are rounded up to whole lines.
struct WgmmaParams {
  Matrix a, b, out;  // with split-K, the splits are the output's last axis
  Epilogue epilogue;
  TileSchedule schedule;
  Divisor lines_per_tap, taps_across, batch_across;
  // Unless null, it gets pairs of f64 as [split][N]: the sums of the results and of their squares. The
  // epilogue is then empty, the band 1, and a split is the blocks that have one tile of each column.
  void* sums;
  int32_t taps_in_mn, k_tiles, tile_m, tile_n;
  int32_t is_wide;    // whether the output has the accumulator's type
  int32_t is_ragged;  // whether its rows are not aligned as TMA needs
  // Whether only the epilogue waits for the previous kernel, which then writes neither operand.
  int32_t loads_early;
};
TCH_OPS_LAUNCHER(gemm_wgmma, WgmmaParams);

constexpr int kTf32x3TileM = 128, kTf32x3TileN = 64;

struct Tf32x3Params {
  WgmmaParams gemm;
};
TCH_OPS_LAUNCHER(gemm_tf32x3, Tf32x3Params);

// The partial sums lie in rows that are rounded up to this many.
constexpr int kPartialsAlignment = 4;

struct SplitKParams {
  const void* partials;  // of accumulator type, as [split][batch][m][n]
  Output out;
  int32_t splits, sharers;
  int32_t stores_vectors;  // whether each four along N are an aligned vector
};
TCH_OPS_LAUNCHER(gemm_split_k, SplitKParams);

}  // namespace tch_ops::gemm
