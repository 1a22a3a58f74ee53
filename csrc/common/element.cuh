// Element types, their accumulators, and access to several elements at once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace tch_ops {

template <class T>
constexpr bool is_double = std::is_same_v<T, double>;

template <class T>
using Acc = std::conditional_t<is_double<T>, double, float>;

template <class T>
__device__ Acc<T> widen(T value) {
  return static_cast<Acc<T>>(value);
}

// Keeps NaN, which fmax would drop.
template <class A>
__device__ A relu(A value) {
  return value <= A(0) ? A(0) : value;
}

__device__ inline float relu(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

// Hides how a pointer to global memory was computed. nvcc then adds a 32-bit index to it in one instruction,
// where it would otherwise redo the whole 64-bit sum for each access.
template <class T>
__device__ T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Hides how a number was computed, so that nvcc keeps it in a register.
__device__ inline uint32_t settled(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// N elements that move as one access, if their address is aligned to their size.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int Bytes>
using Bits = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// A copy needs only the size of its elements.
template <class T>
using Word = std::conditional_t<sizeof(T) == 8, uint64_t, Bits<sizeof(T)>>;

// Goes through integers, since nvcc copies a struct of halves element by element.
template <int N, class T>
__device__ Pack<T, N> load(const T* source) {
  using Unit = Bits<sizeof(T) * N>;
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < int(sizeof(pack) / sizeof(Unit)); ++i) {
    Unit word = reinterpret_cast<const Unit*>(source)[i];
    memcpy(reinterpret_cast<char*>(&pack) + i * sizeof(Unit), &word, sizeof(Unit));
  }
  return pack;
}

template <int N, class T>
__device__ void store(T* target, const Pack<T, N>& pack) {
  using Unit = Bits<sizeof(T) * N>;
#pragma unroll
  for (int i = 0; i < int(sizeof(pack) / sizeof(Unit)); ++i) {
    Unit word;
    memcpy(&word, reinterpret_cast<const char*>(&pack) + i * sizeof(Unit), sizeof(Unit));
    reinterpret_cast<Unit*>(target)[i] = word;
  }
}

// One predicated access of global memory, where a condition might become a branch. What is absent reads as
// zero.
template <int N, class T>
__device__ Pack<T, N> load_if(uint32_t present, const T* source) {
  uint32_t words[2] = {};
  static_assert(N * sizeof(T) == 4 || N * sizeof(T) == 8);
  if constexpr (N * sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(present));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(source), "r"(present));
  }
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof(pack));
  return pack;
}

template <int N, class T>
__device__ void store_if(uint32_t present, T* target, const Pack<T, N>& pack) {
  uint32_t words[2];
  static_assert(sizeof(pack) == 4 || sizeof(pack) == 8);
  memcpy(words, &pack, sizeof(pack));
  if constexpr (sizeof(pack) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%1], %0; }" ::"r"(words[0]),
                 "l"(target), "r"(present)
                 : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%2], {%0, %1}; }" ::"r"(words[0]),
        "r"(words[1]), "l"(target), "r"(present)
        : "memory");
  }
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// For results that would otherwise push an input out of L2 before its next use.
template <int N, class T>
__device__ void store_streaming(T* target, const Pack<T, N>& pack) {
  Bits<sizeof(pack)> word;
  static_assert(sizeof(word) == sizeof(pack));
  memcpy(&word, &pack, sizeof(word));
  __stcs(reinterpret_cast<decltype(word)*>(target), word);
}

template <int N, class T>
__device__ Pack<Acc<T>, N> widen(const Pack<T, N>& pack) {
  Pack<Acc<T>, N> wide;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
    // One instruction per element; the plain conversion takes two for the upper half of a word.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      uint32_t word;
      memcpy(&word, &pack[i], 4);
      wide[i] = __uint_as_float(word << 16);
      wide[i + 1] = __uint_as_float(word & 0xffff0000u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = widen(pack[i]);
  }
  return wide;
}

template <class T, int N>
__device__ Pack<T, N> narrow(const Pack<Acc<T>, N>& wide) {
  Pack<T, N> pack;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    // Converting two at once halves the load on the slow conversion unit.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        __half2 pair = __floats2half2_rn(wide[i], wide[i + 1]);
        memcpy(&pack[i], &pair, 4);
      } else {
        __nv_bfloat162 pair = __floats2bfloat162_rn(wide[i], wide[i + 1]);
        memcpy(&pack[i], &pair, 4);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = T(wide[i]);
  }
  return pack;
}

// With `Aligned`, all N elements exist. Otherwise the first `count` do, and the others read as zero.
template <int N, bool Aligned, class T>
__device__ Pack<T, N> load_some(const T* source, int count) {
  if constexpr (Aligned) {
    return load<N>(source);
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = i < count ? source[i] : T(0.f);
    return pack;
  }
}

template <bool Aligned, int N, class T>
__device__ void store_some(T* target, const Pack<T, N>& pack, int count) {
  if constexpr (Aligned) {
    store(target, pack);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) target[i] = pack[i];
    }
  }
}

}  // namespace tch_ops
