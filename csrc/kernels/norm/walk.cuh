// How a thread walks its share of a norm's data.
#pragma once

#include "abi/norm.h"
#include "common/launch.cuh"

namespace tch_ops::norm {

// The vectors of one thread. They hold one channel, or by columns N.
template <int N, Schedule schedule>
struct Walk {
  static constexpr bool Columns = schedule == Schedule::Columns;
  static constexpr int kLanes = Columns ? N : 1;
  int64_t place, step, first_column, jump;
  int count, split, slot_size, to_row_end, row_step, row_size;
  int lead = 0;  // by columns, how many steps ahead of its loads it calls vectors into L2

  // In even steps, which reach no end of a row.
  __device__ Walk(int64_t place, int64_t step, int count)
      : place(place), step(step), jump(0), count(count), to_row_end(1), row_step(0), row_size(1) {}

  // Batch norm's.
  __device__ Walk(const Tiling& s, Digits block) {
    if constexpr (Columns) {
      // A cluster's blocks are neighbours. Otherwise those of one row are.
      const bool is_whole = s.schedule == Schedule::WholeColumns;
      const uint32_t minor = block.next(is_whole ? s.splits : gridDim.x / s.splits);
      first_column = (int64_t(is_whole ? block.rest : minor) * blockDim.x + threadIdx.x) * N;
      split = is_whole ? minor : block.rest;
      const int64_t row = int64_t(split) * blockDim.y + threadIdx.y, rows = int64_t(s.splits) * blockDim.y;
      count = first_column < s.columns() ? (s.outer - row + rows - 1) / rows : 0;
      place = row * s.columns() + first_column, step = rows * s.columns();
      lead = s.lead;
    } else {
      split = block.next(s.splits), first_column = block.rest;
      const int64_t row_vectors = s.inner / N, vectors = s.outer * row_vectors, share = s.share(N);
      slot_size = share;
      const int64_t first = share * split + threadIdx.x;
      count = (min(vectors, share * (split + 1)) - first + blockDim.x - 1) / blockDim.x;
      const int64_t position = first % row_vectors, longest = INT32_MAX;  // no split is that long
      to_row_end = min(row_vectors - position, longest), row_size = min(row_vectors, longest),
      row_step = blockDim.x % row_vectors;
      place = first / row_vectors * s.columns() + first_column * s.inner + position * N;
      step = blockDim.x / row_vectors * s.columns() + row_step * N, jump = s.columns() - s.inner;
    }
  }

  // If its steps are even.
  __device__ void reverse() { place += (count - 1) * step, step = -step; }

  __device__ int64_t channel(const Tiling& s, int lane) const {
    if (!Columns) return first_column;
    const int64_t column = min(first_column + lane, s.columns() - 1);
    return s.inner == 1 ? column : column / s.inner;
  }

  template <class T>
  __device__ T* kept(int slot, int index) const {
    return reinterpret_cast<T*>(dynamic_shared) + (slot * slot_size + index * blockDim.x + threadIdx.x) * N;
  }

  // This thread's vector number `index` of a tensor that a resident block keeps in `slot`.
  template <class T, bool Prefetches = false>
  __device__ Vector<T, N> read(int slot, const void* tensor, int64_t place, int index) const {
    if (Columns && Prefetches)
      prefetch_if(index < (lead > 0 ? count - lead : 0), static_cast<const T*>(tensor) + lead * step + place);
    return load<N>(schedule == Schedule::Resident ? kept<T>(slot, index)
                                                  : static_cast<const T*>(tensor) + place);
  }

  // Calls the first vectors into L2.
  template <class T>
  __device__ __forceinline__ void prefetch_start(const void* tensor) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) prefetch_if(i < count, static_cast<const T*>(tensor) + place + i * step);
  }

  template <class T>
  __device__ __forceinline__ void keep(int slot, const void* tensor) const {
    each<4>(
        [&](int64_t place, int index) {
          return cp_async<N>(kept<T>(slot, index), static_cast<const T*>(tensor) + place), 0;
        },
        [](int64_t, int, int) {});
  }

  // Reads `Ahead` vectors before it uses the first: `use(place, index, read(place, index))`.
  template <int Ahead, class Read, class Use>
  __device__ __forceinline__ void each(Read&& read, Use&& use) const {
    int64_t next = place;
    int left_in_row = to_row_end, index = 0;
    auto batch = [&](auto size, int present) {
      int64_t places[size()];
      decltype(read(0, 0)) vectors[size()];
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        places[i] = next, next += step;
        if (!Columns && (left_in_row -= row_step) <= 0) left_in_row += row_size, next += jump;
        if (i < present) vectors[i] = read(places[i], index + i);
      }
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        if (i < present) use(places[i], index + i, vectors[i]);
      }
      index += size();
    };
    // In shared memory instructions count, and in global memory round trips.
    if constexpr (schedule == Schedule::Resident) {
#pragma unroll 1
      while (index + Ahead <= count) batch(Int<Ahead>(), Ahead);
#pragma unroll 1
      while (index < count) batch(Int<1>(), 1);
    } else {
#pragma unroll 1
      while (index < count) batch(Int<Ahead>(), count - index);
    }
  }
};

}  // namespace tch_ops::norm
