// Index arithmetic. NVRTC compiles this file too, without its includes.
#pragma once

#include <cstdint>

namespace tch_ops {

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
__host__ __device__ constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Fast division by a multiplication and a shift, for indices and divisors below 2^31.
struct Divisor {
  uint32_t divisor, factor, shift;

  // For a divisor that only the kernel knows. It avoids a 64-bit division, and is exact while the divisor is
  // below 2^16 and its product with the index below 2^31.
  __device__ static Divisor of_small(uint32_t divisor) {
    const uint32_t shift = 32 - __clz(divisor - 1);
    return {divisor, (0x7fffffffu + divisor) / divisor << (shift + 1), shift};
  }

  __device__ uint32_t quotient(uint32_t index) const { return (__umulhi(index, factor) + index) >> shift; }

  // Leaves the quotient in `index`, and returns the remainder.
  __device__ uint32_t divmod(uint32_t& index) const {
    const uint32_t rest = quotient(index), remainder = index - rest * divisor;
    index = rest;
    return remainder;
  }
};

// One axis of a sliding window. src/tensor/window.rs has checked that the padded size fits 30 bits.
struct Axis {
  int32_t size, kernel, stride, padding, dilation, outputs;
};

}  // namespace tch_ops
