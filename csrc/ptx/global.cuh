// ld, st and prefetch on global memory.
#pragma once

#include "ptx/registers.cuh"

namespace tch_ops {

// One predicated access of global memory, where a condition might become a branch. What is absent reads as
// zero.
template <int N, class T>
__device__ Vector<T, N> load_if(uint32_t present, const T* source) {
  constexpr int kBytes = N * sizeof(T);
  uint32_t words[4] = {};
  if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(present));
  } else if constexpr (kBytes == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(present));
  } else if constexpr (kBytes == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(source), "r"(present));
  } else {
    static_assert(kBytes == 16);
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(source), "r"(present));
  }
  Vector<T, N> vector;
  memcpy(&vector, words, sizeof(vector));
  return vector;
}

template <int N, class T>
__device__ void store_if(uint32_t present, T* target, const Vector<T, N>& vector) {
  constexpr int kBytes = N * sizeof(T);
  uint32_t words[4] = {};
  memcpy(words, &vector, sizeof(vector));
  if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%1], %0; }" ::"r"(words[0]),
                 "l"(target), "r"(present)
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%1], %0; }" ::"r"(words[0]),
                 "l"(target), "r"(present)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%2], {%0, %1}; }" ::"r"(words[0]),
        "r"(words[1]), "l"(target), "r"(present)
        : "memory");
  } else {
    static_assert(kBytes == 16);
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(words[0]),
        "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(target), "r"(present)
        : "memory");
  }
}

// 16 bytes or zeros, with a hint that L2 fetch the 256 around them.
__device__ inline Vector<uint32_t, 4> load_if_prefetching(bool present, const Vector<uint32_t, 4>* source) {
  Vector<uint32_t, 4> words{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(source), "r"(uint32_t(present)));
  return words;
}

// Calls a line into L2, without waiting for it.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_if(uint32_t present, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(present));
}

}  // namespace tch_ops
