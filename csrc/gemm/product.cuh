// out[row][column] = Σ a[row][depth] * b[column][depth], where each index may stand for several axes of a
// tensor. src/ops/product/gather.rs fills these structs.
#pragma once

#include "common/launch.cuh"
#include "common/shift.cuh"

namespace tch_ops::gemm {

// What one index adds to an element's address, in bytes, and to its pixel. Pixels outside the image are
// zeros.
struct alignas(16) Place {
  int64_t offset;
  int32_t y, x;
};

// No sum of this and a coordinate lies in an image.
constexpr int32_t kNowhere = INT32_MIN;

struct Index {
  struct {
    int64_t size, stride;
    uint32_t factor, shift;
    int32_t y, x;
  } digits[3];  // fastest first
  int64_t count;

  __device__ Place place(uint64_t index) const {
    Place place{};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const auto& digit = digits[i];
      uint64_t rest = 0;
      if (i < 2)
        rest = count >> 31 ? index / digit.size
                           : (__umulhi(index, digit.factor) + uint32_t(index)) >> digit.shift;
      const int64_t own = index - rest * digit.size;
      place.offset += own * digit.stride, place.y += own * digit.y, place.x += own * digit.x;
      index = rest;
    }
    return place;
  }
};

enum class Side : int32_t { None, Rows, Depth };

// Moves each channel of an operand by its own distance.
struct Shifts {
  const int64_t* distances;
  int64_t row, column;  // the image's strides
  int32_t border_y, border_x;
  Side channels;
};

struct Operand {
  const char* data;  // of the pixel (y, x), which may lie in the padding
  Index rows, depth;
  Shifts shifts;
  int64_t batch[2];
  int32_t y, x, height, width;
  int32_t along_depth;  // whether neighbours in memory are neighbours in depth
  int32_t is_packed;    // whether 16 bytes of such neighbours are always aligned, and all present or absent
  int32_t is_plain;     // whether it is packed, has no image, and each index one digit

  template <Side side>
  __device__ Place place(int64_t index) const {
    const Index& own = side == Side::Rows ? rows : depth;
    if (index >= own.count) return side == Side::Rows ? Place{0, kNowhere, 0} : Place{0, 0, kNowhere};
    Place place = own.place(index);
    if (side == Side::Rows) place.y += y, place.x += x;
    if (shifts.channels == side) {
      const int2 shift = shift_of(shifts.distances, index, height, width);
      place.y = shift.y, place.x = shift.x;
      place.offset += place.y * shifts.row + place.x * shifts.column;
    }
    return place;
  }

  __device__ bool has(const Place& one, const Place& other) const {
    return unsigned(one.y) + other.y < unsigned(height) && unsigned(one.x) + other.x < unsigned(width);
  }

  __device__ bool keeps_border() const { return shifts.border_y | shifts.border_x; }

  // Takes the shift back for a pixel in the border.
  __device__ void spare_border(Place& row, Place& depth) const {
    const Place pixel = shifts.channels == Side::Rows ? depth : row;
    Place channel = shifts.channels == Side::Rows ? row : depth;
    const bool is_inner = pixel.y >= shifts.border_y && pixel.y < height - shifts.border_y &&
                          pixel.x >= shifts.border_x && pixel.x < width - shifts.border_x;
    if (is_inner || channel.y == kNowhere || channel.x == kNowhere) return;
    channel = {channel.offset - channel.y * shifts.row - channel.x * shifts.column, 0, 0};
    if (shifts.channels == Side::Rows) {
      row = channel;
    } else {
      depth = channel;
    }
  }
};

// What happens to a finished sum.
struct Finish {
  const void* bias;  // may be null
  int32_t bias_row, bias_column, bias_batch, relu;

  template <class T>
  __device__ Acc<T> bias_at(int64_t batch, int64_t row, int64_t column) const {
    return widen(static_cast<const T*>(bias)[batch * bias_batch + row * bias_row + column * bias_column]);
  }

  template <class T>
  __device__ Acc<T> apply(Acc<T> sum, int64_t batch, int64_t row, int64_t column) const {
    if (bias) sum += bias_at<T>(batch, row, column);
    return relu ? tch_ops::relu(sum) : sum;
  }
};

// An element whose x reaches `width` is padding, and is not stored.
struct Output {
  char* data;
  Index rows, columns;
  Finish finish;
  int64_t batch[2], batch_sizes[2], part;
  int32_t width, along_columns, is_wide;  // the last: whether it has the accumulator's type

  __host__ __device__ int64_t batches() const { return batch_sizes[0] * batch_sizes[1]; }

  // Of one product of the batch, in a tensor with these strides.
  __device__ int64_t batch_offset(const int64_t (&strides)[2], int64_t index) const {
    const int64_t outer = index < batch_sizes[0] ? 0 : index / batch_sizes[0];
    return (index - outer * batch_sizes[0]) * strides[0] + outer * strides[1];
  }

  template <class T>
  __device__ void put(int64_t offset, Acc<T> value) const {
    if (is_wide) {
      *reinterpret_cast<Acc<T>*>(data + offset) = value;
    } else {
      *reinterpret_cast<T*>(data + offset) = T(value);
    }
  }
};

// The depth is cut into parts, each with an output of its own. Only `a` may be shifted.
struct Product {
  Operand a, b;
  Output out;
  int64_t parts, part_depth;
  int32_t allows_tf32, has_tiles;
};

}  // namespace tch_ops::gemm
