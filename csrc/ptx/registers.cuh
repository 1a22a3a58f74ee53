// The operands of instructions, and hints that keep them in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace tch_ops {

// N elements that move as one access, if their address is aligned to their size.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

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

// The two halves of a word.
template <class T>
__device__ float2 widen_pair(uint32_t word) {
  float2 pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
  } else {
    pair = {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
  return pair;
}

// max.NaN and min.NaN: they keep NaN, which fmaxf and fminf would drop.
__device__ inline float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// ex2.approx and rcp.approx, without the three more instructions that keep subnormal numbers.
__device__ inline float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float quick_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace tch_ops
