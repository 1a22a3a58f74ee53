// Stages a `Lattice`: every so-manyth pixel of some channels, from either layout, as dense f32 planes.
#pragma once

#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// The cells of a lattice that lie in the image. The others are zeros, and are never copied to.
struct alignas(16) Inside {
  int64_t offset;  // of the first one, in the image's channel 0
  int begin[3], end[3];

  // `origin` is the pixel of the lattice's first cell. A pair of columns may reach one cell beyond either
  // side of the lattice, where its rows have room.
  __device__ static Inside of(const Lattice& lattice, const Image& image, int64_t sample,
                              const int (&origin)[3]) {
    Inside inside;
    int pixel[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Divisor step = lattice.steps[axis];
      auto cells_before = [&](int pixel) {
        return min(int(step.quotient(max(pixel - origin[axis], 0) + step.divisor - 1)), lattice.cells[axis]);
      };
      inside.begin[axis] = cells_before(0), inside.end[axis] = cells_before(image.size(axis));
      pixel[axis] = origin[axis] + inside.begin[axis] * step.divisor;
    }
    if (lattice.column_vector == 2 && inside.begin[2] < inside.end[2])
      inside.begin[2] -= pixel[2] & 1, pixel[2] &= ~1;
    inside.offset =
        sample * image.sample + pixel[0] * image.slice + pixel[1] * image.row + pixel[2] * image.column;
    return inside;
  }

  // Then staging it overwrites all that `last` left in the lattice, whose other cells are still zeros.
  __device__ bool covers(const Inside& last) const {
    bool does = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      does &= begin[axis] <= last.begin[axis] && end[axis] >= last.end[axis];
    return does;
  }

  __device__ static Inside whole(const Lattice& lattice) {
    return {0, {}, {lattice.cells[0], lattice.cells[1], lattice.cells[2]}};
  }
};

// From the first cell inside, in the image's elements.
__device__ inline uint32_t distance_to(const Lattice& lattice, const Image& image, int channel, int z, int y,
                                       int x) {
  return image.offset(0, channel, 0, 0, 0) + z * lattice.distances[0] + y * lattice.distances[1] +
         x * lattice.distances[2];
}

__device__ inline void clear_lattice(const Lattice& lattice, int planes) {
  auto* vectors = reinterpret_cast<uint4*>(dynamic_shared) + lattice.start / 4;
#pragma unroll 2
  for (int i = threadIdx.x; i < planes * lattice.plane_pitch / 4; i += blockDim.x) vectors[i] = {};
}

// Calls into L2 what `stage_lattice` will read.
template <class T, class ChannelOf>
__device__ __forceinline__ void prefetch_lattice(const Lattice& lattice, const Inside& inside,
                                                 const Image& image, int planes, ChannelOf&& channel_of) {
  const int slices = inside.end[0] - inside.begin[0], height = inside.end[1] - inside.begin[1],
            width = inside.end[2] - inside.begin[2];
  const T* source = settled(static_cast<const T*>(image.data) + inside.offset);
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < lattice.prefetches && width > 0; index += blockDim.x) {
    uint32_t plane = index;
    const int x = min(int(lattice.prefetched_columns.divmod(plane)) * lattice.prefetch_step, width - 1);
    const int y = lattice.prefetched_rows.divmod(plane), z = lattice.slices.divmod(plane);
    if (plane < planes && z < slices && y < height)
      prefetch(source + distance_to(lattice, image, channel_of(plane), z, y, x));
  }
}

// Plane i has the channel `channel_of(i)`. A sample has under 2^31 elements. The caller waits for the copies.
template <class T, class ChannelOf>
__device__ __forceinline__ void stage_lattice(const Lattice& lattice, const Inside& inside,
                                              const Image& image, int planes, ChannelOf&& channel_of) {
  const int slices = inside.end[0] - inside.begin[0], height = inside.end[1] - inside.begin[1],
            width = inside.end[2] - inside.begin[2];
  const T* source = settled(static_cast<const T*>(image.data) + inside.offset);
  float* cells = reinterpret_cast<float*>(dynamic_shared) + lattice.start +
                 inside.begin[0] * lattice.slice_pitch + inside.begin[1] * lattice.pitch + inside.begin[2];
  // Gives the item's number of rows, which is not positive if it is absent.
  auto locate = [&](uint32_t item, uint32_t& from, float*& to) {
    const int inner_plane = lattice.inner_planes.divmod(item) * lattice.plane_vector;
    const int x = lattice.columns.divmod(item) * lattice.column_vector;
    const int y = lattice.row_groups.divmod(item) * kStagedRows;
    const int z = lattice.slices.divmod(item), plane = inner_plane + item;
    from = distance_to(lattice, image, channel_of(plane), z, y, x);
    to = cells + plane * lattice.plane_pitch + z * lattice.slice_pitch + y * lattice.pitch + x;
    return plane < planes && z < slices && x < width ? height - y : 0;
  };
  if constexpr (sizeof(T) == 4) {
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < lattice.items; item += blockDim.x) {
      uint32_t from;
      float* to;
      const int rows = locate(item, from, to);
#pragma unroll
      for (int r = 0; r < kStagedRows; ++r) {
        if (r < rows) cp_async<1>(to + r * lattice.pitch, source + (from + r * lattice.distances[1]));
      }
    }
  } else {
    // Halves are widened on their way, so they pass through registers, several items at a time.
    auto run = [&](auto n) {
      constexpr int N = n(), kAhead = 3;
      const int next_lane = lattice.plane_vector > 1 ? lattice.plane_pitch : 1;
#pragma unroll 1
      for (uint32_t item = threadIdx.x; item < lattice.items; item += kAhead * blockDim.x) {
        Vector<T, N> vectors[kAhead][kStagedRows];
        float* to[kAhead];
        int rows[kAhead];
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
          if (item + k * blockDim.x >= lattice.items) break;
          uint32_t from;
          rows[k] = locate(item + k * blockDim.x, from, to[k]);
#pragma unroll
          for (int r = 0; r < kStagedRows; ++r)
            vectors[k][r] = load_if<N>(r < rows[k], source + (from + r * lattice.distances[1]));
        }
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
          if (item + k * blockDim.x >= lattice.items) break;
#pragma unroll
          for (int r = 0; r < kStagedRows; ++r) {
            const auto values = widen(vectors[k][r]);
#pragma unroll
            for (int i = 0; i < N; ++i) {
              if (r < rows[k]) to[k][r * lattice.pitch + i * next_lane] = values[i];
            }
          }
        }
      }
    };
    lattice.plane_vector* lattice.column_vector == 2 ? run(Int<2>()) : run(Int<1>());
  }
}

}  // namespace tch_ops::depthwise
