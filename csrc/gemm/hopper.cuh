// A product as the Hopper kernel takes it, and the way from its indices to the copy engine's coordinates.
#pragma once

#include "gemm/bulk_copy.cuh"
#include "gemm/product.cuh"
#include "gemm/warpgroup.cuh"

namespace tch_ops::gemm {

// src/ops/product/hopper/matrix.rs fills it.
struct Matrix {
  Boxes boxes;
  int32_t rows, is_transposed;
  // Without a window: whether the last two axes follow the taps, and whether they follow the batch.
  int32_t by_tap[2], by_batch[2];
  // With one, as (x, y): how many positions it has, the first tap's offset, and the taps' distance.
  Divisor positions[2];
  int32_t first_tap[2], tap_steps[2];

  // A line is a run of neighbours in memory; with a window, the channels of one position.
  __device__ int4 coordinates(int in_line, uint32_t line, int2 tap, int2 batch) const {
    if (!boxes.has_window)
      return {in_line, int(line), by_tap[0] * tap.x + by_batch[0] * batch.x,
              by_tap[1] * tap.y + by_batch[1] * batch.y};
    const int x = positions[0].split(line), y = positions[1].split(line);
    return {in_line, boxes.lower[0] + x * boxes.steps[0], boxes.lower[1] + y * boxes.steps[1], int(line)};
  }

  __device__ int2 offsets(int2 tap) const {
    return {first_tap[0] + tap.x * tap_steps[0], first_tap[1] + tap.y * tap_steps[1]};
  }
};

// A step is one box of the depth. Taps belong to the depth, except that a transposed window has them in its
// rows. Either way, each tap's channels are rounded up to whole lines.
struct HopperProduct {
  Matrix a, b, out;  // where there are parts, they are the output's last axis
  Finish finish;
  Divisor lines_per_tap, taps_across, batch_across;
  int32_t taps_are_rows, batches, steps, parts;
  int32_t tile_rows, tile_columns, is_wide;
};

struct Maps {
  CUtensorMap a, b, out;
};

struct Tile {
  int row, column, part, first_step, steps;
  int2 batch;
};

// Hands the tiles to the blocks. Tiles that run at the same time
// form a band of rows, so that they meet their operands in L2.
struct Schedule {
  static constexpr int kBand = 8;

  Divisor per_product, per_band, parts;
  int down, count;

  explicit Schedule(const HopperProduct& p) : parts(p.parts), down(ceil_div(p.a.rows, p.tile_rows)) {
    const int across = ceil_div(p.b.rows, p.tile_columns);
    per_product = Divisor(down * across), per_band = Divisor(kBand * across);
    count = down * across * p.parts * p.batches;
  }

  template <class Visit>
  __device__ __forceinline__ void for_own_tiles(const HopperProduct& p, Visit&& visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < count; index += gridDim.x) {
      uint32_t batch = index, band = per_product.split(batch);
      const uint32_t within = per_band.split(band), height = min(kBand, down - band * kBand),
                     column = within / height;
      const int row = band * kBand + within - column * height;
      const int part = parts.split(batch), across = p.batch_across.split(batch);
      uint32_t share = p.steps;
      const int extra = parts.split(share);
      visit(Tile{row * p.tile_rows,
                 int(column) * p.tile_columns,
                 part,
                 part * int(share) + min(part, extra),
                 int(share) + (part < extra),
                 {across, int(batch)}});
    }
  }
};

}  // namespace tch_ops::gemm
