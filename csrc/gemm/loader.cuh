// Gathers one tile of an operand into shared memory, from tables of the places of its rows and its depth.
#pragma once

#include "common/async_copy.cuh"
#include "gemm/engines.cuh"
#include "gemm/product.cuh"

namespace tch_ops::gemm {

template <class Engine>
struct Loader {
  using T = typename Engine::Element;
  static constexpr int kThreads = Engine::kThreads, kDepth = kDepthBytes / sizeof(T), kPack = 16 / sizeof(T),
                       kOwn = kTile * kDepth / kThreads;

  const Operand& operand;
  const char* data;
  const Place *rows, *depth;
  char* tile;
  const char* corner;  // of a whole tile of a plain matrix, which needs no tables; else null
  // What cannot be copied asynchronously waits here between `start` and `finish`: single halves, and packs
  // that the engine needs turned.
  Word<T> held[kOwn];

  __device__ bool turns_packs() const {
    return !Engine::kTakesRows && operand.is_packed && operand.along_depth;
  }

  __device__ T* target(bool along_depth, int row, int k) const {
    return reinterpret_cast<T*>(Engine::kTakesRows && along_depth
                                    ? tile + row * kRowPitch + k * sizeof(T)
                                    : tile + k * Engine::kDepthPitch + row * sizeof(T));
  }

  // Calls `copy(count, target, source, is_present)` for each of this thread's runs of N elements.
  template <int N, bool AlongDepth, class Copy>
  __device__ __forceinline__ void for_runs(Copy&& copy) const {
    constexpr int kLanes = (AlongDepth ? kDepth : kTile) / N;
    const int along = threadIdx.x % kLanes * N;
    const Place own = (AlongDepth ? depth : rows)[along];
    const char* source = data + own.offset;
    auto across = [](int i) { return threadIdx.x / kLanes + i * (kThreads / kLanes); };
    // Several at a time, since a copy that directly follows a read of shared memory costs four instructions.
    constexpr int kBatch = std::min(kOwn / N, 4);
#pragma unroll
    for (int first = 0; first < kOwn / N; first += kBatch) {
      Place others[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) others[i] = (AlongDepth ? rows : depth)[across(first + i)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        copy(first + i,
             AlongDepth ? target(true, across(first + i), along) : target(false, along, across(first + i)),
             reinterpret_cast<const T*>(source + others[i].offset), operand.has(own, others[i]));
      }
    }
  }

  template <int N, class Copy>
  __device__ __forceinline__ void for_runs(Copy&& copy) const {
    operand.along_depth ? for_runs<N, true>(copy) : for_runs<N, false>(copy);
  }

  template <bool AlongDepth, class Copy>
  __device__ __forceinline__ void for_packs(Copy&& copy) const {
    if (!corner) return for_runs<kPack, AlongDepth>(copy);
    constexpr int kLanes = (AlongDepth ? kDepth : kTile) / kPack;
    const int64_t stride = (AlongDepth ? operand.rows : operand.depth).digits[0].stride;
    const int along = threadIdx.x % kLanes * kPack;
    const char* source = corner + threadIdx.x / kLanes * stride + along * sizeof(T);
#pragma unroll
    for (int i = 0; i < kOwn / kPack; ++i, source += kThreads / kLanes * stride) {
      const int across = threadIdx.x / kLanes + i * (kThreads / kLanes);
      copy(i, AlongDepth ? target(true, across, along) : target(false, along, across),
           reinterpret_cast<const T*>(source), true);
    }
  }

  __device__ void copy_sparing_border() const {
#pragma unroll 2
    for (int i = threadIdx.x; i < kTile * kDepth; i += kThreads) {
      const int row = operand.along_depth ? i / kDepth : i % kTile,
                k = operand.along_depth ? i % kDepth : i / kTile;
      Place one = rows[row], other = depth[k];
      operand.spare_border(one, other);
      copy_async<1>(target(operand.along_depth, row, k),
                    reinterpret_cast<const T*>(data + one.offset + other.offset), operand.has(one, other));
    }
  }

  template <bool MayShift>
  __device__ __forceinline__ void start() {
    if (turns_packs()) {
      for_packs<true>([&](int i, T*, const T* source, bool present) {
        const auto pack = present ? load<kPack>(settled(source)) : Pack<T, kPack>{};
        memcpy(held + i * kPack, &pack, sizeof(pack));
      });
    } else if (operand.is_packed) {
      auto copy = [](int, T* target, const T* source, bool present) {
        copy_async<kPack>(target, source, present);
      };
      Engine::kTakesRows&& operand.along_depth ? for_packs<true>(copy) : for_packs<false>(copy);
    } else if (MayShift && operand.keeps_border()) {
      copy_sparing_border();
    } else if constexpr (sizeof(T) == 4) {
      for_runs<1>(
          [](int, T* target, const T* source, bool present) { copy_async<1>(target, source, present); });
    } else {
      for_runs<1>([&](int i, T*, const T* source, bool present) {
        held[i] = present ? *settled(reinterpret_cast<const uint16_t*>(source)) : 0;
      });
    }
  }

  __device__ __forceinline__ void finish() const {
    if (turns_packs()) {
      for_runs<kPack, true>([&](int i, T* target, const T*, bool) {
#pragma unroll
        for (int k = 0; k < kPack; ++k)
          reinterpret_cast<Word<T>*>(target)[k * Engine::kDepthPitch / sizeof(T)] = held[i * kPack + k];
      });
    } else if (sizeof(T) == 2 && !operand.is_packed && !operand.keeps_border()) {
      for_runs<1>([&](int i, T* target, const T*, bool) { *reinterpret_cast<Word<T>*>(target) = held[i]; });
    }
  }
};

}  // namespace tch_ops::gemm
