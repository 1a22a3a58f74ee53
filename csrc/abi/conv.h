// The direct convolution. A block stages the *patch* of pixels under a tile of outputs. Narrow groups are
// joined into *bundles*, whose weights are zero between groups. A *chunk* is the channels in 16 bytes, and a
// *unit* one chunk under one tap.
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::conv {

constexpr int kWarps = 8, kWarpPixels = 64, kMaxPixels = 512, kMaxUnits = 512;
// The coordinates within a tile are packed into fields of 10 bits.
constexpr int kMaxSide = 512;
// Two stages fit every card beside the kernels' tables, and two blocks a SM of Hopper.
constexpr int kMaxStageBytes = 44 * 1024 - 64;

// The samples of one tile span fewer than 2^30 elements.
struct Image {
  void* data;
  int32_t sample, channel, row, column;
  int32_t samples, channels, height, width;

  template <class T>
  __device__ T* at(int n, int c, int y, int x) const {
    return static_cast<T*>(data) + int64_t(n) * sample + (c * channel + y * row + x * column);
  }

  __device__ bool has(int n, int y, int x) const {
    return n < samples && unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }
};

struct Pixel {
  int32_t n, y, x;
};

// Pairs are (y, x).
struct Tiling {
  Divisor sides[2], counts[2];
  int32_t samples, tiles;

  __device__ Pixel corner(uint32_t tile) const {
    const int x = counts[1].divmod(tile), y = counts[0].divmod(tile);
    return {int(tile) * samples, y * int(sides[0].divisor), x * int(sides[1].divisor)};
  }

  // Past the tile's end, n reaches `samples`.
  __device__ Pixel within(uint32_t index) const {
    const int x = sides[1].divmod(index), y = sides[0].divmod(index);
    return {int(index), y, x};
  }
};

// In shared memory each chunk of each bundle is a *plane* of pixels. Within a row, the columns that one tap
// meets in neighbouring outputs are neighbours, whatever the stride. The rows of all samples follow each
// other.
struct Patch {
  Image image;
  Divisor sides[2], stride_x, chunks;  // the last: of one bundle
  int32_t stride_y, origin[2], samples, planes, row_groups, plane_bytes, bundle_channels, is_vectorized;

  __host__ __device__ int bytes() const { return planes * plane_bytes; }

  __device__ int offset(int n, int y, uint32_t x) const {
    const int phase = stride_x.divmod(x);
    return ((n * sides[0].divisor + y) * sides[1].divisor + phase * (sides[1].divisor / stride_x.divisor) +
            x) *
           16;
  }

  // Of the first tap of an output.
  __device__ int offset(const Pixel& output) const {
    return output.n < samples ? offset(output.n, output.y * stride_y, 0) + output.x * 16 : 0;
  }
};

// How blocks and warps share the bundles, their filters and their channels. A block keeps to one *job*.
struct Division {
  int32_t groups, group_channels, group_filters, bundle_groups;
  int32_t bundles, filter_tiles, slabs;  // the last two: of one bundle. A slab is the chunks staged at once.
  int32_t block_bundles, block_filter_tiles;
  int32_t taps[2], tap_steps[2];

  __host__ __device__ int bundle_sets() const { return ceil_div(bundles, block_bundles); }
  __host__ __device__ int filter_sets() const { return ceil_div(filter_tiles, block_filter_tiles); }
  __host__ __device__ int units(const Patch& patch) const { return taps[0] * taps[1] * patch.chunks.divisor; }

  // Within a bundle's planes. Units past the last repeat it.
  __device__ int unit_offset(const Patch& patch, int unit) const {
    uint32_t tap = min(unit, units(patch) - 1);
    const int chunk = patch.chunks.divmod(tap);
    return chunk * patch.plane_bytes +
           patch.offset(0, tap / taps[1] * tap_steps[0], tap % taps[1] * tap_steps[1]);
  }
};

struct DirectParams {
  Patch patch;
  Tiling tiling;
  Division division;
  Image out;
  const void *weight, *bias;
  // The weights as the warps load them: [bundle][filter tile][slab][K tile][pair of N tiles][lane]
  void* packed;
  int64_t group_stride, filter_stride, channel_stride, tap_strides[2];
  // Phase a and tap t take the weight `first_tap + a - t * tap_pace`.
  int32_t phases[2], kernel[2], first_tap[2], tap_pace[2];
  int32_t n_tiles;  // of 8 filters, in a filter tile
  FoldedNorm norm;
  Ending ending;
  int32_t stores_vectors;
  int32_t has_filler;  // whether some packed weights only fill gaps
  // Unless null: gets the sums of the results and of their squares, in f64 as [split][channel][2]. A job then
  // has `splits` blocks on any card.
  void* sums;
  int32_t splits;
};
TCH_OPS_LAUNCHER(conv_direct, DirectParams);

struct DirectWgradParams {
  Patch patch, grad;
  Tiling tiling;
  Division division;
  float* partials;  // those of a split-K GEMM whose M is a group's filters, and whose N its [tap][channel]
  int32_t m_tiles, tile_filters;  // a warp has that many tiles of 16 channels, and 8 or 16 filters
  int32_t unit_warps, pixel_warps, splits;
};
TCH_OPS_LAUNCHER(conv_direct_wgrad, DirectWgradParams);

}  // namespace tch_ops::conv
