// Stages the patch of pixels under a tile of outputs, for both direct kernels. abi/conv.h has the words.
#pragma once

#include "abi/conv.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::conv {

constexpr int kThreads = kWarps * 32;
// What a block may have on the cards that allow least.
constexpr int kLeastSharedBytes = 99 << 10;

template <class T>
constexpr int kChunk = 16 / sizeof(T);

// One column of one plane, of which a thread stages every `row_groups`-th row.
struct alignas(16) Strip {
  int32_t source, target, channels;  // the last: how many exist from its chunk of the first slab on
  uint16_t x, first_row;
};

// Lanes take neighbours in memory.
template <class T>
__device__ Strip own_strip(const Patch& patch, int first_bundle) {
  Digits thread{threadIdx.x};
  const int early = patch.is_vectorized ? thread.next(patch.planes) : 0,
            x = thread.next(patch.sides[1].divisor),
            plane = patch.is_vectorized ? early : thread.next(patch.planes);
  uint32_t bundle = plane;
  const int within = patch.chunks.divmod(bundle) * kChunk<T>,
            channel = (first_bundle + bundle) * patch.bundle_channels + within;
  return {min(channel, patch.image.channels) * patch.image.channel + x * patch.image.column,
          plane * patch.plane_bytes + patch.offset(0, 0, x),
          min(patch.bundle_channels - within, patch.image.channels - channel), uint16_t(x),
          uint16_t(thread.rest < patch.row_groups ? thread.rest : UINT16_MAX)};
}

// Only vectors of halves go asynchronously. Floats are rounded on the way, and single elements are quicker
// through registers.
template <class T, bool Vectorized>
__device__ __forceinline__ void stage(const Patch& patch, char* target, const Strip strip,
                                      const Pixel& corner, int first_chunk) {
  constexpr bool kIsAsync = Vectorized && sizeof(T) == 2;
  constexpr int kBatch = kIsAsync ? 1 : sizeof(T) == 2 ? 3 : 7;
  const int top = corner.y * patch.stride_y + patch.origin[0],
            left = corner.x * patch.stride_x.divisor + patch.origin[1],
            rows = patch.samples * patch.sides[0].divisor;
  const int count =
      unsigned(left + strip.x) < unsigned(patch.image.width) ? strip.channels - first_chunk * kChunk<T> : 0;
  const uint32_t present_samples = count > 0 ? min(patch.samples, patch.image.samples - corner.n) : 0,
                 pitch = patch.sides[1].divisor * 16;
  const T* column = settled(patch.image.at<T>(corner.n, first_chunk * kChunk<T>, top, left) + strip.source);
#pragma unroll 1
  for (int first = strip.first_row; first < rows; first += kBatch * patch.row_groups) {
    Vector<T, kChunk<T>> chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      uint32_t n = first + i * patch.row_groups;
      const int y = patch.sides[0].divmod(n);
      const bool exists = n < present_samples && unsigned(top + y) < unsigned(patch.image.height);
      const uint32_t offset = n * patch.image.sample + y * patch.image.row;
      if constexpr (kIsAsync) {
        cp_async<kChunk<T>>(reinterpret_cast<T*>(target + strip.target + first * pitch), column + offset,
                            exists);
      } else if constexpr (Vectorized) {
        chunks[i] = exists ? load<kChunk<T>>(column + offset) : Vector<T, kChunk<T>>{};
      } else {
#pragma unroll
        for (int c = 0; c < kChunk<T>; ++c)
          chunks[i][c] = exists && c < count ? column[offset + c * patch.image.channel] : T(0.f);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch && !kIsAsync; ++i) {
      Vector<uint32_t, 4> words;
      memcpy(&words, chunks + i, 16);
      if (first + i * patch.row_groups < rows)
        store(reinterpret_cast<uint32_t*>(target + strip.target + (first + i * patch.row_groups) * pitch),
              round_to_tf32<T>(words));
    }
  }
}

template <class T>
__device__ __forceinline__ void stage(const Patch& patch, char* target, const Strip strip,
                                      const Pixel& corner, int first_chunk) {
  patch.is_vectorized ? stage<T, true>(patch, target, strip, corner, first_chunk)
                      : stage<T, false>(patch, target, strip, corner, first_chunk);
}

}  // namespace tch_ops::conv
