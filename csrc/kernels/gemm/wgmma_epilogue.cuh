// The epilogue of a consumer warp of the GEMMs on wgmma. It goes through a tile in *units* of 16 x 64
// results.
#pragma once

#include "epilogue/column_sums.cuh"
#include "kernels/gemm/wgmma_pipeline.cuh"

namespace tch_ops::gemm {

template <class T, class Shared>
struct WarpEpilogue {
  static constexpr int kUnit = 64, kBoxes = Shared::kTileM / 2 / kBoxRows, kAcross = Shared::kTileN / kUnit;
  using Accumulators = float[kBoxes][Shared::kTileN / 2];
  using Values = Vector<float, kUnit / 2>;

  const WgmmaParams& p;
  const Maps& maps;
  Shared& shared;
  int warp, buffer = 0, summed_rows = 0;
  ColumnSums<T> sums[kAcross];
  // Bare units of halves beyond the two buffers wait in registers, so that the next tile's products need not
  // wait for TMA to read the first.
  static constexpr int kDeferred = sizeof(T) == 2 ? std::max(kBoxes * kAcross - 2, 0) : 0;
  Lines deferred[2];
  int4 deferred_at[2];
  uint32_t waiting = 0;  // a bit for each

  __device__ bool is_bare() const {
    return (sizeof(T) == 4 || !p.is_wide) && !p.is_ragged && !p.sums && p.epilogue.is_empty();
  }

  __device__ __forceinline__ void store_deferred() {
#pragma unroll
    for (int i = 0; i < kDeferred; ++i) {
      if (waiting >> i & 1)
        store_lines<T>(next_buffer(), deferred[i], maps.out, p.out.tensor.is_im2col, deferred_at[i]);
    }
    waiting = 0;
  }

  __device__ int row_of(const Tile& tile, int box) const {
    return tile.m + (warp / 4 * kBoxes + box) * kBoxRows + warp % 4 * kWarpRows;
  }

  __device__ char* next_buffer() { return shared.stores[warp][buffer ^= 1]; }

  // A bias and a ReLU, or the sums, or neither. Each has code of its own: code that L2 does not hold waits
  // for memory at each jump over a part.
  enum Form { kBare, kBiased, kSummed };

  // It is unrolled, so that the accumulators need no copy.
  template <class Out, Form form>
  __device__ __forceinline__ void store_plain(const Tile& tile, const Accumulators& accumulators) {
    if (p.loads_early) await_previous_kernel();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int row = row_of(tile, box), rows = min(p.a.rows - row, kWarpRows);
      int4 at = p.out.coordinates(tile.n, row, {}, tile.batch);
      at.w += tile.split;
#pragma unroll
      for (int column = 0; column < Shared::kTileN; column += kLine<Out>) {
        const int n = tile.n + column;
        if (rows <= 0 || n >= p.b.rows) break;
        at.x = n + p.out.run.quotient(n) * p.out.gap;
        Vector<float, kLine<Out> / 2> values;
        memcpy(&values, accumulators[box] + column / 2, sizeof(values));
        if constexpr (form == kBiased) {
          add_bias<T, kLine<Out> / 2>(p.epilogue, values.values, row, n, p.a.rows, p.b.rows);
          if (p.epilogue.ending.activation == Activation::Relu) activate<T>(Activation::Relu, values);
        }
        if (const int slot = box * kAcross + column / kUnit - 2;
            form == kBare && sizeof(Out) == 2 && slot >= 0) {
          deferred[slot] = lines_of<Out>(values.values), deferred_at[slot] = at, waiting |= 1 << slot;
          continue;
        }
        char* lines = next_buffer();
        store_lines<Out>(lines, values.values, maps.out, p.out.tensor.is_im2col, at);
        if (form == kSummed)
          sums[column / kUnit].add(column % kUnit / 32, lines, (1 << rows) - 1, summed_rows == 0);
      }
      if (form == kSummed) summed_rows += max(rows, 0);
    }
  }

  // Into the output, or the tensor that lies `distance` after it.
  __device__ __forceinline__ void store_unit(const Values& values, const CUtensorMap& map, int64_t distance,
                                             const Tile& tile, int row, int column) {
#pragma unroll
    for (int first = 0; first < kUnit; first += kLine<T>) {
      if (column + first >= p.b.rows) break;
      if (p.is_ragged) {
        store_ragged_lines(next_buffer(), values.values + first / 2,
                           bytes_after(p.out.at<T>(row, column + first, tile.batch), distance),
                           p.out.tensor.strides[0], p.a.rows - row, p.b.rows - column - first);
      } else {
        store_lines<T>(next_buffer(), values.values + first / 2, map, false,
                       p.out.coordinates(column + first, row, {}, tile.batch));
      }
    }
  }

  // Straight into the accumulators' layout.
  __device__ __forceinline__ Values load_residual(const Tile& tile, int row, int column) const {
    row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
    const T* first = bytes_after(p.out.at<T>(row, column, tile.batch), p.epilogue.ending.residual);
    const T* rows[2] = {first, bytes_after(first, 8 * p.out.tensor.strides[0])};
    const int room[2] = {row < p.a.rows ? p.b.rows - column : 0, row + 8 < p.a.rows ? p.b.rows - column : 0};
    Vector<T, kUnit / 2> terms;
    auto fetch = [&](auto n) {
#pragma unroll
      for (int i = 0; i < kUnit / 2; i += n()) {
        const int across = i / 4 * 8 + i % 2;
        const auto some = load_if<n()>(across < room[i / 2 % 2], rows[i / 2 % 2] + across);
        memcpy(&terms[i], &some, sizeof(some));
      }
    };
    p.is_ragged ? fetch(Int<1>()) : fetch(Int<2>());
    return widen(terms);
  }

  // Any epilogue, and rows that TMA cannot address. It loops, since one unit takes 2,000 instructions.
  __device__ __forceinline__ void store_general(const Tile& tile, const Accumulators& accumulators) {
    if (p.loads_early) await_previous_kernel();
    const Ending& ending = p.epilogue.ending;
#pragma unroll 1
    for (int unit = 0; unit < kBoxes * kAcross; ++unit) {
      const int row = row_of(tile, unit / kAcross), column = tile.n + unit % kAcross * kUnit;
      if (row >= p.a.rows || column >= p.b.rows) continue;
      // They start as the bias, so that adding the accumulators also picks them.
      Values values = bias_terms<T, kUnit / 2>(p.epilogue, row, column, p.a.rows, p.b.rows);
#pragma unroll
      for (int own = 0; own < kBoxes * kAcross; ++own) {
        if (own != unit) continue;
#pragma unroll
        for (int i = 0; i < kUnit / 2; ++i)
          values[i] += accumulators[own / kAcross][own % kAcross * kUnit / 2 + i];
        // Or nvcc would index the accumulators, in local memory.
        pin(values.values);
      }
      apply_norm<T, kUnit / 2>(p.epilogue, values.values, row, column, p.a.rows, p.b.rows);
      apply_ending<T>(
          ending, values, [&] { return load_residual(tile, row, column); },
          [&](const Values& slopes) { store_unit(slopes, maps.slope, ending.slope, tile, row, column); });
      store_unit(values, maps.out, 0, tile, row, column);
    }
  }

  // With deferred units, the kernel has a loop of its own for bare tiles.
  __device__ __forceinline__ void store(const Tile& tile, const Accumulators& accumulators) {
    if (sizeof(T) == 2 && p.is_wide) return store_plain<float, kBare>(tile, accumulators);
    if (kDeferred == 0 && is_bare()) return store_plain<T, kBare>(tile, accumulators);
    if (p.sums) return store_plain<T, kSummed>(tile, accumulators);
    p.is_ragged || !p.epilogue.is_plain() ? store_general(tile, accumulators)
                                          : store_plain<T, kBiased>(tile, accumulators);
  }

  // After the last tile. With sums, all of a block's tiles had the same columns.
  __device__ __forceinline__ void finish() {
    tma_store_wait<0>();
    if (p.sums) {
      static_assert(sizeof(StoreBuffers) >= Shared::kTileN * sizeof(double2));
      auto totals_of = [&](int warp) { return reinterpret_cast<double2*>(shared.stores[warp]); };
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * kAcross; ++i)
        totals_of(warp)[i / 2 * kUnit + ColumnSums<T>::column(i % 2)] =
            sums[i / 2].totals(i % 2, summed_rows);
      warps_sync<kConsumers>(0);
      uint32_t split = blockIdx.x;
      const int column = p.schedule.per_band.divmod(split) * Shared::kTileN + threadIdx.x;
      if (threadIdx.x < Shared::kTileN && column < p.b.rows)
        static_cast<double2*>(p.sums)[int64_t(split) * p.b.rows + column] =
            total_over(kConsumers, threadIdx.x, totals_of);
    }
  }
};

}  // namespace tch_ops::gemm
