// Gathers one K tile of an operand into shared memory, from tables of the places of its rows and of K.
#pragma once

#include "common/vector.cuh"
#include "kernels/gemm/gather_math.cuh"
#include "kernels/gemm/places.cuh"

namespace tch_ops::gemm {

template <class Core>
struct Loader {
  using T = typename Core::Element;
  static constexpr int kThreads = Core::kThreads, kTileK = kTileKBytes / sizeof(T), kVector = 16 / sizeof(T),
                       kOwn = kTile * kTileK / kThreads;

  const Operand& operand;
  const char* data;
  const Place *rows, *ks;
  char* tile;
  const char* corner;  // of a whole tile of a plain matrix, which needs no tables; else null
  // What cannot be copied asynchronously waits here between `start` and `finish`: single halves, and vectors
  // that the core needs transposed.
  Word<T> held[kOwn];

  __device__ bool transposes() const {
    return !Core::kTakesKMajor && operand.is_vectorized && operand.is_k_major;
  }

  __device__ T* target(bool is_k_major, int row, int k) const {
    return reinterpret_cast<T*>(Core::kTakesKMajor && is_k_major
                                    ? tile + row * kKMajorPitch + k * sizeof(T)
                                    : tile + k * Core::kMnMajorPitch + row * sizeof(T));
  }

  // Calls `copy(count, target, source, is_present)` for each of this thread's runs of N elements.
  template <int N, bool KMajor, class Copy>
  __device__ __forceinline__ void for_runs(Copy&& copy) const {
    constexpr int kLanes = (KMajor ? kTileK : kTile) / N;
    const int along = threadIdx.x % kLanes * N;
    const Place own = (KMajor ? ks : rows)[along];
    const char* source = data + own.offset;
    auto across = [](int i) { return threadIdx.x / kLanes + i * (kThreads / kLanes); };
    // Several at a time, since a copy that directly follows a read of shared memory costs four instructions.
    constexpr int kBatch = std::min(kOwn / N, 4);
#pragma unroll
    for (int first = 0; first < kOwn / N; first += kBatch) {
      Place others[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) others[i] = (KMajor ? rows : ks)[across(first + i)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        copy(first + i,
             KMajor ? target(true, across(first + i), along) : target(false, along, across(first + i)),
             reinterpret_cast<const T*>(source + others[i].offset), is_present(operand, own, others[i]));
      }
    }
  }

  template <int N, class Copy>
  __device__ __forceinline__ void for_runs(Copy&& copy) const {
    operand.is_k_major ? for_runs<N, true>(copy) : for_runs<N, false>(copy);
  }

  template <bool KMajor, class Copy>
  __device__ __forceinline__ void for_vectors(Copy&& copy) const {
    if (!corner) return for_runs<kVector, KMajor>(copy);
    constexpr int kLanes = (KMajor ? kTileK : kTile) / kVector;
    const int64_t stride = (KMajor ? operand.mn : operand.k).digits[0].stride;
    const int along = threadIdx.x % kLanes * kVector;
    const char* source = corner + threadIdx.x / kLanes * stride + along * sizeof(T);
#pragma unroll
    for (int i = 0; i < kOwn / kVector; ++i, source += kThreads / kLanes * stride) {
      const int across = threadIdx.x / kLanes + i * (kThreads / kLanes);
      copy(i, KMajor ? target(true, across, along) : target(false, along, across),
           reinterpret_cast<const T*>(source), true);
    }
  }

  __device__ void copy_sparing_border() const {
#pragma unroll 2
    for (int i = threadIdx.x; i < kTile * kTileK; i += kThreads) {
      const int row = operand.is_k_major ? i / kTileK : i % kTile,
                k = operand.is_k_major ? i % kTileK : i / kTile;
      Place one = rows[row], other = ks[k];
      spare_border(operand, one, other);
      cp_async<1>(target(operand.is_k_major, row, k),
                  reinterpret_cast<const T*>(data + one.offset + other.offset),
                  is_present(operand, one, other));
    }
  }

  template <bool MayShift>
  __device__ __forceinline__ void start() {
    if (transposes()) {
      for_vectors<true>([&](int i, T*, const T* source, bool present) {
        const auto vector = present ? load<kVector>(settled(source)) : Vector<T, kVector>{};
        memcpy(held + i * kVector, &vector, sizeof(vector));
      });
    } else if (operand.is_vectorized) {
      auto copy = [](int, T* target, const T* source, bool present) {
        cp_async<kVector>(target, source, present);
      };
      Core::kTakesKMajor&& operand.is_k_major ? for_vectors<true>(copy) : for_vectors<false>(copy);
    } else if (MayShift && operand.keeps_border()) {
      copy_sparing_border();
    } else if constexpr (sizeof(T) == 4) {
      for_runs<1>(
          [](int, T* target, const T* source, bool present) { cp_async<1>(target, source, present); });
    } else {
      for_runs<1>([&](int i, T*, const T* source, bool present) {
        held[i] = present ? *settled(reinterpret_cast<const uint16_t*>(source)) : 0;
      });
    }
  }

  __device__ __forceinline__ void finish() const {
    if (transposes()) {
      for_runs<kVector, true>([&](int i, T* target, const T*, bool) {
#pragma unroll
        for (int k = 0; k < kVector; ++k)
          reinterpret_cast<Word<T>*>(target)[k * Core::kMnMajorPitch / sizeof(T)] = held[i * kVector + k];
      });
    } else if (sizeof(T) == 2 && !operand.is_vectorized && !operand.keeps_border()) {
      for_runs<1>([&](int i, T* target, const T*, bool) { *reinterpret_cast<Word<T>*>(target) = held[i]; });
    }
  }
};

}  // namespace tch_ops::gemm
