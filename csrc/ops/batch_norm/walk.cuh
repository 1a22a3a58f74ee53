// How batch norm's data is split, and how a thread walks its share.
#pragma once

#include "common/async_copy.cuh"
#include "common/launch.cuh"

namespace tch_ops::batch_norm {

// The data is [outer][channels][inner].
// By *planes*, a block has a part of one channel. By *columns*, each thread keeps to a few of the
// channels * inner columns, and the parts take turns at the rows.
struct Split {
  int64_t outer, channels, inner;
  // [part][channel or column], or [channel][part] if resident. Null if one block has a whole channel, or
  // nothing is summed.
  double2* partials;
  double inverse_count;
  int32_t parts, by_columns;
  int32_t may_wait;  // whether the partial sums start as zeros, so that resident blocks can wait for them

  __host__ __device__ int64_t columns() const { return channels * inner; }
  // By planes, the packs of one part.
  __host__ __device__ int64_t share(int pack) const {
    return round_up(ceil_div(outer * inner / pack, parts), 32);
  }
};

// `Resident` goes by planes, and keeps its part in shared memory between the sums and the map.
enum class Mode { Planes, Resident, Columns };

// The packs of one thread. They hold one channel by planes, and N by columns.
template <int N, Mode mode>
struct Walk {
  static constexpr bool Columns = mode == Mode::Columns;
  static constexpr int kLanes = Columns ? N : 1;
  int64_t place, step, first_column, jump;
  int count, part, slot_size, to_row_end, row_step, row_size;

  __device__ Walk(const Split& s, Digits block, bool backwards) {
    if constexpr (Columns) {
      first_column = (int64_t(block.next(gridDim.x / s.parts)) * blockDim.x + threadIdx.x) * N;
      part = block.rest;
      const int64_t row = int64_t(part) * blockDim.y + threadIdx.y, rows = int64_t(s.parts) * blockDim.y;
      count = first_column < s.columns() ? (s.outer - row + rows - 1) / rows : 0;
      place = row * s.columns() + first_column, step = rows * s.columns();
      if (backwards) place += (count - 1) * step, step = -step;
    } else {
      part = block.next(s.parts), first_column = block.rest;
      const int64_t row_packs = s.inner / N, packs = s.outer * row_packs, share = s.share(N);
      slot_size = share;
      const int64_t first = share * part + threadIdx.x;
      count = (min(packs, share * (part + 1)) - first + blockDim.x - 1) / blockDim.x;
      const int64_t position = first % row_packs, longest = INT32_MAX;  // no part is that long
      to_row_end = min(row_packs - position, longest), row_size = min(row_packs, longest),
      row_step = blockDim.x % row_packs;
      place = first / row_packs * s.columns() + first_column * s.inner + position * N;
      step = blockDim.x / row_packs * s.columns() + row_step * N, jump = s.columns() - s.inner;
    }
  }

  __device__ int64_t channel(const Split& s, int lane) const {
    if (!Columns) return first_column;
    const int64_t column = min(first_column + lane, s.columns() - 1);
    return s.inner == 1 ? column : column / s.inner;
  }

  template <class T>
  __device__ T* kept(int slot, int index) const {
    return reinterpret_cast<T*>(dynamic_shared) + (slot * slot_size + index * blockDim.x + threadIdx.x) * N;
  }

  // This thread's pack number `index` of a tensor that a resident block keeps in `slot`.
  template <class T>
  __device__ Pack<T, N> read(int slot, const void* tensor, int64_t place, int index) const {
    return load<N>(mode == Mode::Resident ? kept<T>(slot, index) : static_cast<const T*>(tensor) + place);
  }

  template <class T>
  __device__ __forceinline__ void keep(int slot, const void* tensor) const {
    each<4>(
        [&](int64_t place, int index) {
          return copy_async<N>(kept<T>(slot, index), static_cast<const T*>(tensor) + place), 0;
        },
        [](int64_t, int, int) {});
  }

  // Reads `Ahead` packs before it uses the first: `use(place, index, read(place, index))`.
  template <int Ahead, class Read, class Use>
  __device__ __forceinline__ void each(Read&& read, Use&& use) const {
    int64_t next = place;
    int left_in_row = to_row_end, index = 0;
    auto batch = [&](auto size, int present) {
      int64_t places[size()];
      decltype(read(0, 0)) packs[size()];
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        places[i] = next, next += step;
        if (!Columns && (left_in_row -= row_step) <= 0) left_in_row += row_size, next += jump;
        if (i < present) packs[i] = read(places[i], index + i);
      }
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        if (i < present) use(places[i], index + i, packs[i]);
      }
      index += size();
    };
    // In shared memory instructions count, and in global memory round trips.
    if constexpr (mode == Mode::Resident) {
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

}  // namespace tch_ops::batch_norm
