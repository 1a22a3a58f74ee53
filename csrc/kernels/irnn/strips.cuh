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

template <class T, int N>
struct Tile : Tiling<T, N> {
  using G = Tiling<T, N>;
  int64_t start;
  int rows, columns, width;

  // The tile that a scan meets at this step.
  __device__ Tile(const Shape& s, bool vertical, bool reverse, int strip, int step) : width(s.width) {
    if (reverse) step = G::strips(s, !vertical) - 1 - step;
    const int top = (vertical ? step : strip) * kTileRows, left = (vertical ? strip : step) * G::kColumns;
    start = int64_t(top) * s.width + left;
    rows = min(kTileRows, s.height - top), columns = min(G::kColumns, s.width - left);
  }

  // Calls `visit(pass, place in the tile, place in the plane)` for this lane's share of the vectors.
  template <class Visit>
  __device__ __forceinline__ void for_vectors(Visit&& visit) const {
    const int lane = threadIdx.x % 32, row = lane / G::kLanesPerRow, column = lane % G::kLanesPerRow * N;
    if (column >= columns) return;
    int64_t place = start + int64_t(row) * width + column;
#pragma unroll
    for (int pass = 0; pass < G::kPasses; ++pass, place += int64_t(width) * G::kRowsPerPass) {
      if (N == 1 && pass % 4 == 0 && pass >= rows) break;
      if (row + pass * G::kRowsPerPass < rows)
        visit(pass, (row + pass * G::kRowsPerPass) * G::kPitch + column, place);
    }
  }

  template <Reuse reuse = Reuse::Likely>
  __device__ __forceinline__ void fetch(T* tile, const T* plane) const {
    if constexpr (N * sizeof(T) >= 4) {
      for_vectors([&](int, int inside, int64_t place) { cp_async<N, reuse>(tile + inside, plane + place); });
    } else {
      // Too narrow for an asynchronous copy, so at least start all loads before the first store.
      T values[G::kPasses];
      for_vectors([&](int pass, int, int64_t place) { values[pass] = plane[place]; });
      for_vectors([&](int pass, int inside, int64_t) { tile[inside] = values[pass]; });
    }
  }

  // Calls `visit(row, column)` for each vector of this lane's lines in turn: kChains wide if vertical, else
  // N.
  template <bool Vertical, bool Reverse, class Visit>
  __device__ __forceinline__ void scan(Visit&& visit) const {
    constexpr int kStep = Vertical ? 1 : N;
    const int own = threadIdx.x % 32 * (Vertical ? G::kChains : 1), length = Vertical ? rows : columns;
    if (own >= (Vertical ? columns : rows)) return;
#pragma unroll(kStep == 1 ? 8 : 4)
    for (int t = Reverse ? length - kStep : 0; Reverse ? t >= 0 : t < length; t += Reverse ? -kStep : kStep) {
      Vertical ? visit(t, own) : visit(own, t);
    }
  }
};

// Scans use vectors of 16 bytes or single elements.
template <class T, class Body>
Error with_scan_vector(int width, Body&& body) {
  if constexpr (!is_double<T>) {
    if (width * sizeof(T) == 16) return body(Int<16 / sizeof(T)>());
  }
  return width == 1 ? body(Int<1>()) : no_instantiation();
}

// For stages of this many tiles.
template <class T, int N>
size_t shared_bytes(const Shape& s, const Scan& scan, int tiles) {
  return std::max<size_t>(scan.warps * scan.stages * tiles * Tiling<T, N>::tile_size(s) * sizeof(T),
                          scan.least_shared_bytes);
}

}  // namespace tch_ops::irnn
