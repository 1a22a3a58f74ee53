// Vector access: several elements at once.
#pragma once

#include "common/element.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"

namespace tch_ops {

template <int Bytes>
using Bits = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// A copy needs only the size of its elements.
template <class T>
using Word = std::conditional_t<sizeof(T) == 8, uint64_t, Bits<sizeof(T)>>;

// Goes through integers, since nvcc copies a struct of halves element by element.
template <int N, class T>
__device__ Vector<T, N> load(const T* source) {
  using Unit = Bits<sizeof(T) * N>;
  Vector<T, N> vector;
#pragma unroll
  for (int i = 0; i < int(sizeof(vector) / sizeof(Unit)); ++i) {
    Unit word = reinterpret_cast<const Unit*>(source)[i];
    memcpy(reinterpret_cast<char*>(&vector) + i * sizeof(Unit), &word, sizeof(Unit));
  }
  return vector;
}

template <int N, class T>
__device__ void store(T* target, const Vector<T, N>& vector) {
  using Unit = Bits<sizeof(T) * N>;
#pragma unroll
  for (int i = 0; i < int(sizeof(vector) / sizeof(Unit)); ++i) {
    Unit word;
    memcpy(&word, reinterpret_cast<const char*>(&vector) + i * sizeof(Unit), sizeof(Unit));
    reinterpret_cast<Unit*>(target)[i] = word;
  }
}

// One instruction for certain. Where nvcc merges the stores of several branches, it can split a plain one
// into words.
template <int N, class T>
__device__ void store_global(T* target, const Vector<T, N>& vector) {
  store_if(true, target, vector);
}

// For results that would otherwise push an input out of L2 before its next use.
template <int N, class T>
__device__ void store_streaming(T* target, const Vector<T, N>& vector) {
  Bits<sizeof(vector)> word;
  static_assert(sizeof(word) == sizeof(vector));
  memcpy(&word, &vector, sizeof(word));
  __stcs(reinterpret_cast<decltype(word)*>(target), word);
}

template <int N, class T>
__device__ Vector<Acc<T>, N> widen(const Vector<T, N>& vector) {
  Vector<Acc<T>, N> wide;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    // By words, for one instruction per element. Otherwise nvcc keeps each half in a register of its own.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      uint32_t word;
      memcpy(&word, &vector[i], 4);
      const float2 pair = widen_pair<T>(word);
      wide[i] = pair.x, wide[i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = widen(vector[i]);
  }
  return wide;
}

template <class T, int N>
__device__ Vector<T, N> narrow(const Vector<Acc<T>, N>& wide) {
  Vector<T, N> vector;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    // Converting two at once halves the load on the slow conversion unit.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        __half2 pair = __floats2half2_rn(wide[i], wide[i + 1]);
        memcpy(&vector[i], &pair, 4);
      } else {
        __nv_bfloat162 pair = __floats2bfloat162_rn(wide[i], wide[i + 1]);
        memcpy(&vector[i], &pair, 4);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) vector[i] = T(wide[i]);
  }
  return vector;
}

// With `Aligned`, all N elements exist. Otherwise the first `count` do, and the others read as zero.
template <int N, bool Aligned, class T>
__device__ Vector<T, N> load_some(const T* source, int count) {
  if constexpr (Aligned) {
    return load<N>(source);
  } else {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; ++i) vector[i] = i < count ? source[i] : T(0.f);
    return vector;
  }
}

template <bool Aligned, int N, class T>
__device__ void store_some(T* target, const Vector<T, N>& vector, int count) {
  if constexpr (Aligned) {
    store(target, vector);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) target[i] = vector[i];
    }
  }
}

// Copies the first `count` of N elements, and zeros the others. With `Aligned` that is all or none.
template <int N, bool Aligned, class T>
__device__ void cp_async_some(T* shared, const T* global, int count) {
  if constexpr (Aligned) {
    cp_async<N>(shared, global, count > 0);
  } else if constexpr (sizeof(T) < 4) {
    store(shared, load_some<N, false>(global, count));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) cp_async<1>(shared + i, global + i, i < count);
  }
}

}  // namespace tch_ops
