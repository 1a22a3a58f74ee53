// The digits of an index.
#pragma once

#include "abi/index.h"

namespace tch_ops {

// Hands out the digits of an index, fastest first.
template <class Index>
struct DigitsOf {
  Index rest;

  __device__ int next(uint32_t base) {
    uint32_t digit = rest % base;
    rest /= base;
    return digit;
  }
};

using Digits = DigitsOf<uint32_t>;

// The thread's place in a one-dimensional grid. Dividing it costs 32 bits' worth while it fits them.
__device__ inline uint64_t thread_index() { return uint64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

}  // namespace tch_ops
