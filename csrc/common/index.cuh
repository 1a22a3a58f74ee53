// Index arithmetic.
#pragma once

#include <cstdint>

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

// Divides by a multiplication, for indices whose product with the divisor is below 2^31.
struct SmallDivisor {
  uint32_t divisor, factor;

  __host__ __device__ explicit SmallDivisor(uint32_t divisor)
      : divisor(divisor), factor((0x7fffffffu + divisor) / divisor) {}

  // Leaves the quotient in `index`, and returns the remainder.
  __device__ uint32_t split(uint32_t& index) const {
    const uint32_t quotient = __umulhi(2 * index, factor), remainder = index - quotient * divisor;
    index = quotient;
    return remainder;
  }
};

// The same for any index and divisor below 2^31.
struct Divisor {
  uint32_t divisor = 1, factor = 1, shift = 0;

  Divisor() = default;

  explicit Divisor(uint32_t divisor) : divisor(divisor) {
    while (uint64_t(1) << shift < divisor) ++shift;
    factor = (((uint64_t(1) << shift) - divisor) << 32) / divisor + 1;
  }

  __device__ uint32_t split(uint32_t& index) const {
    const uint32_t quotient = (__umulhi(index, factor) + index) >> shift,
                   remainder = index - quotient * divisor;
    index = quotient;
    return remainder;
  }
};

}  // namespace tch_ops
