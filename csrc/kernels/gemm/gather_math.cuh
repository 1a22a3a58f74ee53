// The main loop of gather.cu, on two kinds of core: a block multiplies one K tile of each operand.
#pragma once

#include "abi/gemm.h"
#include "common/vector.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::gemm {

constexpr int kTile = kGatherTile, kTileKBytes = 64;
// A tile is K-major or MN-major. The padding keeps both free of bank conflicts.
constexpr int kKMajorPitch = kTileKBytes + 16, kTileBytes = kTile * kKMajorPitch;

struct Staged {
  const char* data;
  bool is_k_major;
};

// A warp has `Rows` rows and half of the columns.
template <int Rows>
struct Warps {
  static constexpr int kThreads = kTile / Rows * 2 * 32;

  __device__ static int first_row() { return threadIdx.x / 32 % (kTile / Rows) * Rows; }
  __device__ static int first_column() { return threadIdx.x / (kThreads / 2) * (kTile / 2); }
};

// Halves, and floats as TF32.
template <class T>
struct MmaCore : Warps<32> {
  using Element = T;
  static constexpr bool kTakesKMajor = true, kSwapsPairs = false;
  static constexpr int kMnMajorPitch = (kTile + 8) * sizeof(T);

  float accumulators[2][8][4] = {};

  // 16 rows, and half of the K tile.
  __device__ static Vector<uint32_t, 4> fragment(Staged tile, int row, int half) {
    const int lane = threadIdx.x % 32;
    const uint32_t base = shared_address(tile.data);
    if (tile.is_k_major)
      return round_to_tf32<T>(
          ldmatrix<false>(base + (row + lane % 16) * kKMajorPitch + half * 32 + lane / 16 * 16));
    if constexpr (sizeof(T) == 2) {
      return ldmatrix<true>(base + (half * 16 + lane / 16 * 8 + lane % 8) * kMnMajorPitch +
                            (row + (lane & 8)) * 2);
    } else {
      const auto* words =
          reinterpret_cast<const uint32_t*>(tile.data + (half * 8 + lane % 4) * kMnMajorPitch) + row +
          lane / 4;
      return round_to_tf32<T>(
          Vector<uint32_t, 4>{words[0], words[8], words[kMnMajorPitch], words[kMnMajorPitch + 8]});
    }
  }

  __device__ void add(Staged a, Staged b, int columns) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vector<uint32_t, 4> rows[2] = {fragment(a, first_row(), half),
                                           fragment(a, first_row() + 16, half)};
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        if (j == 2 && columns <= 16 || j == 4 && columns <= 32) break;
        const auto pair = fragment(b, first_column() + j * 8, half);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma<T>(accumulators[i / 2][j + i % 2], rows[i / 2], pair[i % 2], pair[i % 2 + 2]);
      }
    }
  }

  // Calls `visit(row, column, accumulators)` for pairs of columns, counted within the warp's share.
  template <class Visit>
  __device__ void for_each(Visit&& visit) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < 64; n += 2) {
      const int i = n / 32, j = n / 4 % 8, k = n % 4;
      visit(i * 16 + k / 2 * 8 + lane / 4, j * 8 + lane % 4 * 2,
            Vector<float, 2>{accumulators[i][j][k], accumulators[i][j][k + 1]});
    }
  }
};

// Floats at full accuracy, 16x8 for each thread. With tiles of both kinds, ptxas could not keep the operands
// of a multiply-add in different register banks.
struct FfmaCore : Warps<64> {
  using Element = float;
  static constexpr bool kTakesKMajor = false;
  // Storing pairs the wrong way round puts each accumulator into the register bank that its column's value is
  // not in.
  static constexpr bool kSwapsPairs = true;
  static constexpr int kMnMajorPitch = (kTile + 4) * 4;

  float accumulators[16][8] = {};

  // Shared memory serves two lanes at once if they read the same, and differ in bit 0 or bit 1 alone.
  __device__ static int own_row(int i) {
    return i / 4 * 16 + (threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2) * 4 + i % 4;
  }
  __device__ static int own_column(int j) { return j / 4 * 32 + threadIdx.x / 2 % 8 * 4 + j % 4; }

  __device__ void add(Staged a, Staged b, int) {
// The whole loop would not fit the instruction cache.
#pragma unroll 8
    for (int k = 0; k < kTileKBytes / 4; ++k) {
      Vector<float, 4> rows[4], columns[2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i] = load<4>(reinterpret_cast<const float*>(a.data + k * kMnMajorPitch) + first_row() +
                          own_row(4 * i));
#pragma unroll
      for (int j = 0; j < 2; ++j)
        columns[j] = load<4>(reinterpret_cast<const float*>(b.data + k * kMnMajorPitch) + first_column() +
                             own_column(4 * j));
#pragma unroll
      for (int n = 0; n < 128; ++n) {
        // Back and forth, so that each multiply-add reuses an operand of the last.
        const int i = n / 8, j = i % 2 ? 7 - n % 8 : n % 8;
        accumulators[i][j] += rows[i / 4][i % 4] * columns[j / 4][j % 4];
      }
    }
  }

  template <class Visit>
  __device__ void for_each(Visit&& visit) const {
#pragma unroll
    for (int n = 0; n < 128; n += 2)
      visit(own_row(n / 8), own_column(n % 8),
            Vector<float, 2>{accumulators[n / 8][n % 8 + kSwapsPairs],
                             accumulators[n / 8][n % 8 + !kSwapsPairs]});
  }
};

}  // namespace tch_ops::gemm
