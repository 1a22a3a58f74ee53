// The residual, the activation and its slope, for every kernel that ends a convolution.
#pragma once

#include "abi/epilogue.h"
#include "common/vector.cuh"
#include "epilogue/activation.cuh"
#include "epilogue/folded_norm.cuh"

namespace tch_ops {

template <class T>
__device__ T* bytes_after(T* place, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(place) + bytes);
}

// Turns biased accumulators into results. The kernel moves the data: `residual()` gives as many values, and
// `keep(slopes)` stores them.
template <class T, class A, int N, class Residual, class Keep>
__device__ __forceinline__ void apply_ending(const Ending& ending, Vector<A, N>& values, Residual&& residual,
                                             Keep&& keep) {
  if (ending.residual) {
    const Vector<A, N> terms = residual();
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += terms[i];
  }
  ending.slope ? keep(activate_with_slopes<T>(ending.activation, values))
               : activate<T>(ending.activation, values);
}

// For N neighbours in memory.
template <class T, int N>
__device__ __forceinline__ void store_ended(const Ending& ending, T* place, Vector<Acc<T>, N> values) {
  apply_ending<T>(
      ending, values, [&] { return widen(load<N>(bytes_after(place, ending.residual))); },
      [&](const auto& slopes) { store(bytes_after(place, ending.slope), narrow<T>(slopes)); });
  store(place, narrow<T>(values));
}

// The same as a call, where a kernel's stores are unrolled: each copy would be hundreds of instructions.
template <class T, int N>
__device__ __noinline__ void call_store_ended(Ending ending, T* place, Vector<Acc<T>, N> values) {
  __builtin_assume(__isGlobal(place));
  store_ended(ending, place, values);
}

// Calls `body(put)`, where `put(is_present, place, values)` ends and stores a vector.
template <class T, class Body>
__device__ __forceinline__ void with_ending(const Ending& ending, Body&& body) {
  if (ending.is_empty()) {
    body([](uint32_t is_present, T* place, const auto& values) {
      store_if(is_present, place, narrow<T>(values));
    });
  } else {
    body([&](uint32_t is_present, T* place, const auto& values) {
      if (is_present) call_store_ended(ending, place, values);
    });
  }
}

}  // namespace tch_ops
