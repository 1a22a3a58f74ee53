// A warp scans one *strip* of a plane: some neighbouring lines, which pass through its own shared memory tile
// by tile. So global memory is accessed along rows, whichever way the lines run.
#pragma once

#include "abi/irnn.h"
#include "common/launch.cuh"

namespace tch_ops::irnn {

// The order of the directions in the weights and in the output's channels.
enum Direction { kUp, kRight, kDown, kLeft };

// With vectors of N > 1 a tile's rows have 128 bytes. The padding keeps a scan along them free of bank
// conflicts.
template <class T, int N>
struct Tiling {
  static constexpr int kColumns = N == 1 ? 32 : 8 * N, kPitch = kColumns + (N == 1 && sizeof(T) == 2 ? 2 : N);
  static constexpr int kLanesPerRow = kColumns / N, kRowsPerPass = 32 / kLanesPerRow,
                       kPasses = kTileRows / kRowsPerPass;
  // The lines that one lane carries down a vertical strip.
  static constexpr int kChains = kColumns / 32;

  __host__ __device__ static int strips(const Shape& s, bool vertical) {
    return vertical ? ceil_div(s.width, kColumns) : ceil_div(s.height, kTileRows);
  }

  __host__ __device__ static int tile_size(const Shape& s) { return std::min(s.height, +kTileRows) * kPitch; }
};

// `Skewed` is for rows that start anywhere in a vector, and do so alike in all tensors. A tile's row then
// holds the aligned vectors over its pixels, whose first it has at its *skew*. In a horizontal strip those
// vectors follow each other from tile to tile. In a vertical one a row takes a ninth, in its padding.
template <class T, int N, bool Skewed, bool Vertical>
struct Tile : Tiling<T, N> {
  using G = Tiling<T, N>;
  // What a lane takes at each step of a scan: one pixel of each of its lines, or a vector of its one.
  static constexpr int kEach = Vertical ? G::kChains : N, kSpacing = Vertical && Skewed ? 32 : 1;
  static constexpr uint32_t kAll = (1 << kEach) - 1;
  using Values = Vector<T, kEach>;

  int64_t start;
  int rows, width, first_skew;
  int first, end;  // of the columns that exist, counted from the tile's own first

  __device__ static int steps(const Shape& s) {
    return Vertical ? G::strips(s, false) : ceil_div(s.width + (Skewed ? N - 1 : 0), G::kColumns);
  }

  // The tile that a scan meets at this step.
  __device__ Tile(const Shape& s, int channel, bool reverse, int strip, int step) : width(s.width) {
    if (reverse) step = steps(s) - 1 - step;
    const int top = (Vertical ? step : strip) * kTileRows, left = (Vertical ? strip : step) * G::kColumns;
    start = int64_t(top) * s.width + left, first_skew = channel * s.plane_size() + start & N - 1;
    rows = min(kTileRows, s.height - top);
    first = Vertical ? 0 : -left,
    end = Skewed && !Vertical ? s.width - left : min(G::kColumns, s.width - left);
  }

  __device__ int skew(int row) const { return Skewed ? first_skew + uint32_t(row) * width & N - 1 : 0; }

  // A bit for each pixel that exists in the vector from this column on.
  __device__ uint32_t present(int column) const {
    return ((1 << min(end - column, N)) - 1) & ~0u << max(first - column, 0);
  }

  // Calls `visit(pass, place in the tile, place in the plane, column)` for this lane's share of the vectors.
  template <class Visit>
  __device__ __forceinline__ void for_vectors(Visit&& visit) const {
    const int lane = threadIdx.x % 32, row = lane / G::kLanesPerRow, column = lane % G::kLanesPerRow * N;
    if (Skewed && Vertical && lane < rows && G::kColumns - skew(lane) < end) {
      const int last = G::kColumns - skew(lane);
      visit(0, lane * G::kPitch + G::kColumns, start + int64_t(lane) * width + last, last);
    }
    if (!Skewed && column >= end) return;
    int64_t place = start + int64_t(row) * width + column;
#pragma unroll
    for (int pass = 0; pass < G::kPasses; ++pass, place += int64_t(width) * G::kRowsPerPass) {
      if (N == 1 && pass % 4 == 0 && pass >= rows) break;
      const int own = row + pass * G::kRowsPerPass;
      if (own < rows && column - skew(own) < end)
        visit(pass, own * G::kPitch + column, place - skew(own), column - skew(own));
    }
  }

  template <Reuse reuse = Reuse::Likely>
  __device__ __forceinline__ void fetch(T* tile, const T* plane) const {
    if constexpr (N * sizeof(T) >= 4) {
      for_vectors(
          [&](int, int inside, int64_t place, int) { cp_async<N, reuse>(tile + inside, plane + place); });
    } else {
      // Too narrow for an asynchronous copy, so at least start all loads before the first store.
      T values[G::kPasses];
      for_vectors([&](int pass, int, int64_t place, int) { values[pass] = plane[place]; });
      for_vectors([&](int pass, int inside, int64_t, int) { tile[inside] = values[pass]; });
    }
  }

  // What a scan visits in a staged tile.
  __device__ __forceinline__ Values read(const T* tile, int row, int column) const {
    const T* place = tile + row * G::kPitch + column;
    if constexpr (kSpacing == 1) {
      return load<kEach>(place);
    } else {
      Values values;
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] = place[skew(row) + i * kSpacing];
      return values;
    }
  }

  // Stores those of the values, `Spacing` apart, that have a bit in `present`.
  template <int Spacing, int Count>
  __device__ __forceinline__ static void store_present(T* place, const Vector<T, Count>& values,
                                                       uint32_t present) {
    if (Spacing == 1 && present == (1 << Count) - 1) return store_global(place, values);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (present >> i & 1) place[i * Spacing] = values[i];
    }
  }

  // Calls `visit(row, column, present)` for each step of this lane's lines in turn.
  template <bool Reverse, class Visit>
  __device__ __forceinline__ void scan(Visit&& visit) const {
    constexpr int kStep = Vertical ? 1 : N;
    const int own = threadIdx.x % 32 * (Vertical && !Skewed ? G::kChains : 1);
    if (own >= (Vertical ? end : rows)) return;
    const int length = Vertical ? rows
                       : Skewed ? min(max(end + skew(own) + N - 1, 0) / N * N, G::kColumns)
                                : end;
#pragma unroll(kStep == 1 ? 8 : Skewed ? 2 : 4)
    for (int t = Reverse ? length - kStep : 0; Reverse ? t >= 0 : t < length; t += Reverse ? -kStep : kStep) {
      if constexpr (Vertical) {
        visit(t, own, Skewed && own + kSpacing >= end ? 1 : kAll);
      } else if (const int column = t - skew(own); Skewed && (column < first || column + N > end)) {
        visit(own, t, present(column));
      } else {
        visit(own, t, kAll);
      }
    }
  }
};

// Calls `body(n, is_skewed)`. Scans use vectors of 16 bytes or single elements.
template <class T, class Body>
Error with_scan_vector(int width, const Shape& s, Body&& body) {
  if constexpr (!is_double<T>) {
    if (width * sizeof(T) == 16)
      return with_flag(s.width % width,
                       [&](auto is_skewed) { return body(Int<16 / sizeof(T)>(), is_skewed); });
  }
  return width == 1 ? body(Int<1>(), std::false_type()) : no_instantiation();
}

// For stages of this many tiles.
template <class T, int N>
size_t shared_bytes(const Shape& s, const Scan& scan, int tiles) {
  return std::max<size_t>(scan.warps * scan.stages * tiles * Tiling<T, N>::tile_size(s) * sizeof(T),
                          scan.least_shared_bytes);
}

}  // namespace tch_ops::irnn
