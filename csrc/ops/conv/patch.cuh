// What the direct convolutions share. They serve few channels per group: a block stages the patch of pixels
// under a tile of outputs once, and every tap reads it. Narrow groups are joined into *bundles*, whose
// weights are zero between groups. src/ops/conv/direct plans them.
#pragma once

#include "common/async_copy.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"

namespace tch_ops::conv {

constexpr int kWarps = 8, kThreads = kWarps * 32, kMaxPixels = 512, kMaxUnits = 512;

// The channels in 16 bytes. A *unit* is one chunk under one tap.
template <class T>
constexpr int kChunk = 16 / sizeof(T);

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
  int n, y, x;
};

// Pairs are (y, x).
struct Tiling {
  Divisor sides[2], counts[2];
  int32_t samples, tiles;

  __device__ Pixel corner(uint32_t tile) const {
    const int x = counts[1].split(tile), y = counts[0].split(tile);
    return {int(tile) * samples, y * int(sides[0].divisor), x * int(sides[1].divisor)};
  }

  // Past the tile's end, n reaches `samples`.
  __device__ Pixel within(uint32_t index) const {
    const int x = sides[1].split(index), y = sides[0].split(index);
    return {int(index), y, x};
  }
};

// One column of one plane, of which a thread stages every `row_groups`-th row.
struct alignas(16) Strip {
  int32_t source, target, channels;  // the last: how many exist from its chunk of the first slab on
  uint16_t x, first_row;
};

// In shared memory each chunk of each bundle is a *plane* of pixels. Within a row, the columns that one tap
// meets in neighbouring outputs are neighbours, whatever the stride. The rows of all samples follow each
// other.
struct Patch {
  Image image;
  Divisor sides[2], stride_x, chunks;  // the last: of one bundle
  int32_t stride_y, origin[2], samples, planes, row_groups, plane_bytes, bundle_channels, is_packed;

  __host__ __device__ int bytes() const { return planes * plane_bytes; }

  __device__ int offset(int n, int y, uint32_t x) const {
    const int phase = stride_x.split(x);
    return ((n * sides[0].divisor + y) * sides[1].divisor + phase * (sides[1].divisor / stride_x.divisor) +
            x) *
           16;
  }

  // Of the first tap of an output.
  __device__ int offset(const Pixel& output) const {
    return output.n < samples ? offset(output.n, output.y * stride_y, 0) + output.x * 16 : 0;
  }

  // Lanes take neighbours in memory.
  template <class T>
  __device__ Strip own_strip(int first_bundle) const {
    Digits thread{threadIdx.x};
    const int early = is_packed ? thread.next(planes) : 0, x = thread.next(sides[1].divisor),
              plane = is_packed ? early : thread.next(planes);
    uint32_t bundle = plane;
    const int within = chunks.split(bundle) * kChunk<T>,
              channel = (first_bundle + bundle) * bundle_channels + within;
    return {min(channel, image.channels) * image.channel + x * image.column,
            plane * plane_bytes + offset(0, 0, x), min(bundle_channels - within, image.channels - channel),
            uint16_t(x), uint16_t(thread.rest < row_groups ? thread.rest : UINT16_MAX)};
  }

  // Only packs of halves go asynchronously. Floats are rounded on the way, and single elements are quicker
  // through registers.
  template <class T, bool Packed>
  __device__ __forceinline__ void stage(char* target, const Strip strip, const Pixel& corner,
                                        int first_chunk) const {
    constexpr bool kIsAsync = Packed && sizeof(T) == 2;
    constexpr int kBatch = kIsAsync ? 1 : sizeof(T) == 2 ? 3 : 7;
    const int top = corner.y * stride_y + origin[0], left = corner.x * stride_x.divisor + origin[1],
              rows = samples * sides[0].divisor;
    const int count =
        unsigned(left + strip.x) < unsigned(image.width) ? strip.channels - first_chunk * kChunk<T> : 0;
    const uint32_t present_samples = count > 0 ? min(samples, image.samples - corner.n) : 0,
                   pitch = sides[1].divisor * 16;
    const T* column = settled(image.at<T>(corner.n, first_chunk * kChunk<T>, top, left) + strip.source);
#pragma unroll 1
    for (int first = strip.first_row; first < rows; first += kBatch * row_groups) {
      Pack<T, kChunk<T>> chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        uint32_t n = first + i * row_groups;
        const int y = sides[0].split(n);
        const bool exists = n < present_samples && unsigned(top + y) < unsigned(image.height);
        const uint32_t offset = n * image.sample + y * image.row;
        if constexpr (kIsAsync) {
          copy_async<kChunk<T>>(reinterpret_cast<T*>(target + strip.target + first * pitch), column + offset,
                                exists);
        } else if constexpr (Packed) {
          chunks[i] = exists ? load<kChunk<T>>(column + offset) : Pack<T, kChunk<T>>{};
        } else {
#pragma unroll
          for (int c = 0; c < kChunk<T>; ++c)
            chunks[i][c] = exists && c < count ? column[offset + c * image.channel] : T(0.f);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch && !kIsAsync; ++i) {
        Pack<uint32_t, 4> words;
        memcpy(&words, chunks + i, 16);
        if (first + i * row_groups < rows)
          store(reinterpret_cast<uint32_t*>(target + strip.target + (first + i * row_groups) * pitch),
                as_operand<T>(words));
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void stage(char* target, const Strip strip, const Pixel& corner,
                                        int first_chunk) const {
    is_packed ? stage<T, true>(target, strip, corner, first_chunk)
              : stage<T, false>(target, strip, corner, first_chunk);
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
    const int chunk = patch.chunks.split(tap);
    return chunk * patch.plane_bytes +
           patch.offset(0, tap / taps[1] * tap_steps[0], tap % taps[1] * tap_steps[1]);
  }
};

}  // namespace tch_ops::conv
