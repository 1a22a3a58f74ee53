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

// max.NaN: keeps NaN, which fmaxf would drop.
__device__ inline float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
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
