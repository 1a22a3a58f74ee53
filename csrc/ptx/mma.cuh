// mma.sync, ldmatrix and stmatrix: one warp on the tensor cores.
#pragma once

#include "ptx/registers.cuh"

namespace tch_ops {

// Loads four 8x8 matrices of halves. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed>
__device__ Vector<uint32_t, 4> ldmatrix(uint32_t address) {
  Vector<uint32_t, 4> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
  return m;
}

// The same for two matrices, whose addresses the first 16 lanes give.
template <bool Transposed>
__device__ Vector<uint32_t, 2> ldmatrix_pair(uint32_t address) {
  Vector<uint32_t, 2> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(address)
                 : "memory");
  }
  return m;
}

// Transposes one of `ldmatrix`'s matrices.
__device__ inline uint32_t movmatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The reverse of `ldmatrix<false>`, on Hopper.
__device__ inline void stmatrix(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// accumulators (16x8) += a (16x16) * b (16x8); for floats, which go through `round_to_tf32`, K is 8.
// Lane l holds the accumulators of rows l / 4 and l / 4 + 8, in columns l % 4 * 2 and the next.
template <class T>
__device__ void mma(float* accumulators, const Vector<uint32_t, 4>& a, uint32_t b0, uint32_t b1) {
#define TCH_OPS_MMA(shape, type)                                                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                 \
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    TCH_OPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, float>) {
    TCH_OPS_MMA("m16n8k8", "tf32");
  } else {
    TCH_OPS_MMA("m16n8k16", "bf16");
  }
#undef TCH_OPS_MMA
}

// The same with a K of 8.
template <class T>
__device__ void mma_k8(float* accumulators, uint32_t a0, uint32_t a1, uint32_t b) {
#define TCH_OPS_MMA(type)                                                                          \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type                                        \
      ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"                                          \
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3]) \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, __half>) {
    TCH_OPS_MMA("f16");
  } else {
    TCH_OPS_MMA("bf16");
  }
#undef TCH_OPS_MMA
}

// Rounds a float to TF32, where the tensor cores would cut it off. Halves stay as they are.
template <class T>
__device__ uint32_t round_to_tf32(uint32_t word) {
  if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return word;
}

template <class T>
__device__ Vector<uint32_t, 4> round_to_tf32(const Vector<uint32_t, 4>& m) {
  return {round_to_tf32<T>(m[0]), round_to_tf32<T>(m[1]), round_to_tf32<T>(m[2]), round_to_tf32<T>(m[3])};
}

// Two halves as the tensor cores take them.
template <class T>
__device__ uint32_t pair_of(T low, T high) {
  const Vector<T, 2> pair{low, high};
  uint32_t word;
  memcpy(&word, &pair, 4);
  return word;
}

}  // namespace tch_ops
