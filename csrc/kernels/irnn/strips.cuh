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

// One of a warp's tiles. Left to itself, nvcc works out the whole address again for each access.
template <class T>
__device__ T* staged_tile(T* tiles, int offset) {
  return static_cast<T*>(__cvta_shared_to_generic(settled(shared_address(tiles + offset))));
}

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

  // From the tile's first pixel. The rows that take vectors are short enough for 32 bits.
  using Offset = std::conditional_t<N == 1, int64_t, int>;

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
    // Tiles lie whole vectors apart, so all have the plane's skews.
    start = int64_t(top) * s.width + left, first_skew = channel * s.plane_size() & N - 1;
    rows = min(kTileRows, s.height - top);
    first = Vertical ? 0 : -left,
    end = Skewed && !Vertical ? s.width - left : min(G::kColumns, s.width - left);
  }

  __device__ int skew(int row) const { return Skewed ? first_skew + uint32_t(row) * width & N - 1 : 0; }

  template <class U>
  __device__ U* corner(U* plane) const {
    return settled(plane + start);
  }

  // Of what a scan visits.
  __device__ Offset offset(int row, int column) const {
    return Offset(row) * width + column - (Vertical ? 0 : skew(row));
  }

  // Calls `visit(pass, place in the tile, offset)` for this lane's share of the vectors. With `Whole`, it
  // leaves out those that reach beyond a row.
  template <bool Whole, class Visit>
  __device__ __forceinline__ void for_vectors(Visit&& visit) const {
    const int lane = threadIdx.x % 32, row = lane / G::kLanesPerRow, column = lane % G::kLanesPerRow * N;
    if (Skewed && Vertical && lane < rows && G::kColumns - skew(lane) < end)
      visit(0, lane * G::kPitch + G::kColumns, lane * width + G::kColumns - skew(lane));
    if (!Skewed && column >= end) return;
    const int inside = settled(row * G::kPitch + column);
    Offset line = Offset(row) * width;
#pragma unroll
    for (int pass = 0; pass < G::kPasses; ++pass, line += Offset(width) * G::kRowsPerPass) {
      if (N == 1 && pass % 4 == 0 && pass >= rows) break;
      // The skews repeat after N rows.
      const int down = pass * G::kRowsPerPass, left = column - skew(row + down % N);
      const bool exists = Skewed && Whole ? left >= first && left + N <= end : left < end;
      const Offset at = N == 1 ? line + left : int(settled(line + left));
      if (down < (exists ? rows - row : 0)) visit(pass, inside + down * G::kPitch, at);
    }
  }

  template <Reuse reuse = Reuse::Likely>
  __device__ __forceinline__ void fetch(T* tile, const T* plane) const {
    const T* source = corner(plane);
    if constexpr (N * sizeof(T) >= 4) {
      for_vectors<false>([&](int, int inside, Offset at) { cp_async<N, reuse>(tile + inside, source + at); });
    } else {
      // Too narrow for an asynchronous copy, so at least start all loads before the first store.
      T values[G::kPasses];
      for_vectors<false>([&](int pass, int, Offset at) { values[pass] = source[at]; });
      for_vectors<false>([&](int pass, int inside, Offset) { tile[inside] = values[pass]; });
    }
  }

  // What a scan visits in a staged tile.
  __device__ __forceinline__ Values read(const T* tile, int row, int column) const {
    if constexpr (kSpacing == 1) {
      return load<kEach>(tile + row * G::kPitch + column);
    } else {
      const T* place = tile + settled(row * G::kPitch + column + skew(row));
      Values values;
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] = place[i * kSpacing];
      return values;
    }
  }

  // Stores those of a scan's values that have a bit in `present`, one by one.
  __device__ __forceinline__ static void store_present(T* place, const Values& values, uint32_t present) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) store_if<1>(present >> i & 1, place + i * kSpacing, {values[i]});
  }

  // Calls `visit(row, column, present, is_ragged)` for each step of this lane's lines in turn. A ragged one
  // is no whole vector of the plane.
  template <bool Reverse, class Visit>
  __device__ __forceinline__ void scan(Visit&& visit) const {
    constexpr int kStep = Vertical ? 1 : N;
    const int own = threadIdx.x % 32 * (Vertical && !Skewed ? G::kChains : 1);
    if (own >= (Vertical ? end : rows)) return;
    // A skewed row may have a part of a vector before its whole ones, and one after them.
    constexpr bool kHasParts = Skewed && !Vertical;
    const int reach = Vertical ? rows : Skewed ? min(max(end + skew(own), 0), G::kColumns) : end;
    const int low = kHasParts && first == 0 && skew(own) > 0 ? N : 0, high = kHasParts ? reach & -N : reach;
    auto visit_part = [&](bool is_last) {
      if (is_last ? reach == high : low == 0) return;
      visit(own, is_last ? high : 0, is_last ? (1u << reach - high) - 1 : kAll << skew(own), true);
    };
    if (kHasParts) visit_part(Reverse);
#pragma unroll(kStep == 1 ? 8 : 4)
    for (int t = Reverse ? high - kStep : low; Reverse ? t >= low : t < high; t += Reverse ? -kStep : kStep) {
      Vertical ? visit(t, own, Skewed && own + kSpacing >= end ? 1 : kAll, Skewed)
               : visit(own, t, kAll, false);
    }
    if (kHasParts) visit_part(!Reverse);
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
