// Brings the same window of some samples' planes into shared memory.
#pragma once

#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// The places outside the image are never copied to. `planes * plane_pitch` is a multiple of 16 bytes.
template <class T>
__device__ void clear_stage(const Stage& stage, T* tile, int planes, int thread, int threads) {
  for (int i = thread; i < planes * stage.plane_pitch * int(sizeof(T)) / 16; i += threads)
    reinterpret_cast<uint4*>(tile)[i] = {};
}

// The caller waits for the copies.
template <class T>
__device__ __forceinline__ void copy_stage(const Stage& stage, T* tile, const Image& image, int64_t sample,
                                           int planes, int channel, int top, int left, int thread,
                                           int threads) {
  const int y = max(top, 0), x = max(left, 0);
  const int height = min(top + stage.rows, image.height) - y,
            width = min(left + stage.columns, image.width) - x;
  if (height <= 0 || width <= 0) return;
  const T* source = settled(image.at<T>(sample, channel, y, x));
  tile += (y - top) * stage.pitch + x - left;
  auto run = [&](auto n) {
    constexpr int N = n();
    const Divisor across = Divisor::of_small(width / N), down = Divisor::of_small(height);
    const uint32_t count = planes * height * (width / N);
    auto locate = [&](uint32_t index, int& inside) {
      const uint32_t column = across.divmod(index) * N, row = down.divmod(index);
      inside = index * stage.plane_pitch + row * stage.pitch + column;
      return source + index * image.sample + row * image.row + (N == 1 ? column * image.column : column);
    };
    if constexpr (N * sizeof(T) >= 4) {
#pragma unroll 2
      for (uint32_t i = thread; i < count; i += threads) {
        int inside;
        const T* from = locate(i, inside);
        cp_async<N>(tile + inside, from);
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
  if (sizeof(T) == 2 && stage.vector == 8) return run(Int<16 / sizeof(T)>());
  stage.vector == 4 ? run(Int<4>()) : stage.vector == 2 ? run(Int<2>()) : run(Int<1>());
}

__device__ inline void await_stage() {
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace tch_ops::depthwise
