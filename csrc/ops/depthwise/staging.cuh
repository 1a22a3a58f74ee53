// Brings the same window of some samples' planes into shared memory.
#pragma once

#include "common/async_copy.cuh"
#include "ops/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// Distances are in elements. `pack` divides the columns, both pitches, and every left edge.
struct Stage {
  int rows, columns, pitch, plane_pitch, pack;

  // The places outside the image are never copied to. `planes * plane_pitch` is a multiple of 16 bytes.
  template <class T>
  __device__ void clear(T* tile, int planes, int thread, int threads) const {
    for (int i = thread; i < planes * plane_pitch * int(sizeof(T)) / 16; i += threads)
      reinterpret_cast<uint4*>(tile)[i] = {};
  }

  // The caller waits for the copies.
  template <class T>
  __device__ __forceinline__ void copy(T* tile, const Image& image, int64_t sample, int planes, int channel,
                                       int top, int left, int thread, int threads) const {
    const int y = max(top, 0), x = max(left, 0);
    const int height = min(top + rows, image.height) - y, width = min(left + columns, image.width) - x;
    if (height <= 0 || width <= 0) return;
    const T* source = settled(image.at<T>(sample, channel, y, x));
    tile += (y - top) * pitch + x - left;
    auto run = [&](auto n) {
      constexpr int N = n();
      const SmallDivisor across(width / N), down(height);
      const uint32_t count = planes * height * (width / N);
      auto locate = [&](uint32_t index, int& inside) {
        const uint32_t column = across.split(index) * N, row = down.split(index);
        inside = index * plane_pitch + row * pitch + column;
        return source + index * image.sample + row * image.row + (N == 1 ? column * image.column : column);
      };
      if constexpr (N * sizeof(T) >= 4) {
#pragma unroll 2
        for (uint32_t i = thread; i < count; i += threads) {
          int inside;
          const T* from = locate(i, inside);
          copy_async<N>(tile + inside, from);
        }
      } else {
        // Too narrow for an asynchronous copy, so several loads start before the first store.
#pragma unroll 1
        for (uint32_t i = thread; i < count; i += 4 * threads) {
          int inside[4];
          T values[4];
#pragma unroll
          for (int k = 0; k < 4; ++k)
            values[k] = *locate(i + k * threads < count ? i + k * threads : i, inside[k]);
#pragma unroll
          for (int k = 0; k < 4; ++k) tile[inside[k]] = values[k];
        }
      }
    };
    if (sizeof(T) == 2 && pack == 8) return run(Int<16 / sizeof(T)>());
    pack == 4 ? run(Int<4>()) : pack == 2 ? run(Int<2>()) : run(Int<1>());
  }
};

__device__ inline void await_stage() {
  commit_copies();
  await_copies<0>();
}

// The smallest number from `value` on that leaves this remainder.
constexpr int round_to(int value, int remainder, int modulus) {
  return value + ((remainder - value) % modulus + modulus) % modulus;
}

// The size of the fewest, most even pieces of at most `most`.
constexpr int even_piece(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

}  // namespace tch_ops::depthwise
