// What the MSD kernels share. A *slot* is one output channel of one layer; src/ops/msd/cuda.rs schedules
// them.
#pragma once

#include "common/async_copy.cuh"
#include "common/launch.cuh"

namespace tch_ops::msd {

// The widest halo that the tiled kernels hold.
constexpr int kMaxHalo = 16;

// An image is a volume of depth 1 with one tap along z.
struct Volume {
  int64_t batch;
  int32_t depth, height, width, z_taps;

  __host__ __device__ int64_t slice_size() const { return int64_t(height) * width; }
  __host__ __device__ int64_t size() const { return depth * slice_size(); }
  // The tiled kernels index a slice with 32 bits.
  bool has_small_slices() const { return slice_size() <= INT32_MAX; }
  __host__ __device__ int taps() const { return 9 * z_taps; }
};

// Channels that are each contiguous.
struct Planes {
  void* data;
  int64_t batch_stride, channel_stride;

  template <class T>
  __device__ T* at(int64_t sample, int64_t channel) const {
    return static_cast<T*>(data) + sample * batch_stride + channel * channel_stride;
  }

  // Whether every row can be accessed four elements at a time.
  template <class T>
  bool has_aligned_rows(const Volume& volume) const {
    return is_aligned(data, std::min<size_t>(16, 4 * sizeof(T))) &&
           (volume.width | batch_stride | channel_stride) % 4 == 0;
  }
};

// Weights of accumulator type as [slot][channel][tap].
struct Weights {
  const void* data;
  int64_t slot_stride;
};

struct Slot {
  int32_t dilation;
  int32_t gradient_channels;  // how many of its weights' channels need a gradient
};

// The symmetric boundary. Indices more than `size` past the end belong to unused rows, and give 0.
__device__ inline int mirror(int index, int size) {
  return max(0, min(max(index, ~index), 2 * size - 1 - index));
}

// In a gradient, the sample from `index + d` meets the first tap and that from `index - d` the last, but a
// mirrored sample meets the opposite tap. This moves the mirrored ones over.
template <class A>
__device__ void fold_mirrored(A& first, A& last, bool first_mirrored, bool last_mirrored) {
  A folded = (first_mirrored ? A(0) : first) + (last_mirrored ? last : A(0));
  last = (last_mirrored ? A(0) : last) + (first_mirrored ? first : A(0));
  first = folded;
}

// The forward pass keeps three sums per pixel, one for each column of taps, and shifts them only at the end.
// So every load is aligned, and no tile needs a halo at its sides.
// Between kernels they are stored as floats, [slot][column][sample][row][width rounded up to 4].
struct ColumnSums {
  float* data;

  __device__ static uint32_t pitch(const Volume& v) { return (v.width + 3) & ~3; }

  __device__ float* plane(const Volume& v, int slot, int column, int64_t sample) const {
    return settled(data + ((slot * 3 + column) * v.batch + sample) * v.height * pitch(v));
  }
};

}  // namespace tch_ops::msd
