// From the indices of a GEMM to addresses and pixels.
#pragma once

#include "abi/gemm.h"
#include "common/launch.cuh"
#include "common/shift.cuh"
#include "epilogue/bias.cuh"

namespace tch_ops::gemm {

// What one index adds to an element's address, in bytes, and to its pixel. Pixels outside the image are
// zeros.
struct alignas(16) Place {
  int64_t offset;
  int32_t y, x;
};

// No sum of this and a coordinate lies in an image.
constexpr int32_t kNowhere = INT32_MIN;

__device__ inline Place place_of(const Index& walk, uint64_t index) {
  Place place{};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Digit& digit = walk.digits[i];
    uint64_t rest = 0;
    if (i < 2) rest = walk.count >> 31 ? index / digit.size : digit.divisor.quotient(index);
    const int64_t own = index - rest * digit.size;
    place.offset += own * digit.stride, place.y += own * digit.y, place.x += own * digit.x;
    index = rest;
  }
  return place;
}

template <Side side>
__device__ Place place_of(const Operand& operand, int64_t index) {
  const Index& own = side == Side::Mn ? operand.mn : operand.k;
  if (index >= own.count) return side == Side::Mn ? Place{0, kNowhere, 0} : Place{0, 0, kNowhere};
  Place place = place_of(own, index);
  if (side == Side::Mn) place.y += operand.y, place.x += operand.x;
  if (operand.shifts.channels == side) {
    const int2 shift = shift_of(operand.shifts.distances, index, operand.height, operand.width);
    place.y = shift.y, place.x = shift.x;
    place.offset += place.y * operand.shifts.row + place.x * operand.shifts.column;
  }
  return place;
}

__device__ inline bool is_present(const Operand& operand, const Place& one, const Place& other) {
  return unsigned(one.y) + other.y < unsigned(operand.height) &&
         unsigned(one.x) + other.x < unsigned(operand.width);
}

// Takes the shift back for a pixel in the border.
__device__ inline void spare_border(const Operand& operand, Place& mn, Place& k) {
  const Shifts& shifts = operand.shifts;
  const Place pixel = shifts.channels == Side::Mn ? k : mn;
  Place channel = shifts.channels == Side::Mn ? mn : k;
  const bool is_inner = pixel.y >= shifts.border_y && pixel.y < operand.height - shifts.border_y &&
                        pixel.x >= shifts.border_x && pixel.x < operand.width - shifts.border_x;
  if (is_inner || channel.y == kNowhere || channel.x == kNowhere) return;
  channel = {channel.offset - channel.y * shifts.row - channel.x * shifts.column, 0, 0};
  if (shifts.channels == Side::Mn) {
    mn = channel;
  } else {
    k = channel;
  }
}

// Stores an accumulator after a plain epilogue.
template <class T>
__device__ void store_plain_result(const Output& out, int64_t offset, Acc<T> value, int64_t batch, int64_t m,
                                   int64_t n) {
  const Epilogue& epilogue = out.epilogue;
  value += bias_of<T>(epilogue, batch, m, n);
  if (epilogue.ending.activation == Activation::Relu) value = relu(value);
  void* place = static_cast<char*>(out.data) + offset;
  if (out.is_wide) {
    *static_cast<Acc<T>*>(place) = value;
  } else {
    *static_cast<T*>(place) = T(value);
  }
}

// After any other.
template <class T>
__device__ __forceinline__ void store_ended_result(const Output& out, int64_t offset, Acc<T> value,
                                                   int64_t batch, int64_t m, int64_t n) {
  store_ended<T, 1>(out.epilogue.ending, bytes_after(static_cast<T*>(out.data), offset),
                    {affine_of<T>(out.epilogue, batch, m, n)(value)});
}

template <class T>
__device__ __noinline__ void call_store_ended_result(const Output& out, int64_t offset, Acc<T> value,
                                                     int64_t batch, int64_t m, int64_t n) {
  store_ended_result<T>(out, offset, value, batch, m, n);
}

template <class T>
__device__ void store_result(const Output& out, int64_t offset, Acc<T> value, int64_t batch, int64_t m,
                             int64_t n) {
  out.epilogue.is_plain() ? store_plain_result<T>(out, offset, value, batch, m, n)
                          : call_store_ended_result<T>(out, offset, value, batch, m, n);
}

}  // namespace tch_ops::gemm
