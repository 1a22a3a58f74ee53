// Element types and their accumulators.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "ptx/registers.cuh"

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

__device__ inline float relu(float value) { return max_nan(value, 0.f); }

}  // namespace tch_ops
