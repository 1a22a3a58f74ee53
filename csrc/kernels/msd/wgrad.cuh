// What the two wgrad kernels share.
#pragma once

#include "kernels/msd/msd.cuh"

namespace tch_ops::msd {

constexpr int kWidth = kWgradWidth, kRows = kWgradRows, kWarps = kWgradWarps;

// A block keeps to one column of tiles, and walks down it in each slice of each sample. So the errors' rows
// are met again in L1, and a lane's taps are mirrored at the sides either always or never.
struct TileCursor {
  int64_t sample;
  int z, left, top;

  __device__ TileCursor(int left, int64_t tile, const Volume& v) : left(left) {
    const int down = ceil_div(v.height, kRows);
    top = tile % down * kRows, tile /= down;
    z = tile % v.depth, sample = tile / v.depth;
  }

  // Returns whether a new strip starts.
  __device__ bool advance(const Volume& v) {
    if ((top += kRows) < v.height) return false;
    top = 0;
    if (++z == v.depth) z = 0, ++sample;
    return true;
  }
};

}  // namespace tch_ops::msd
