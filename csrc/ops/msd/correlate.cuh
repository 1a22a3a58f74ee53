// What the kernels of the weight gradients share. In 3D, each z tap of a slot (a *slice* of its weights)
// counts as a slot.
#pragma once

#include "ops/msd/records.cuh"

namespace tch_ops::msd {

struct CorrelateParams {
  Volume volume;
  Planes input, errors;
  const Slot* table;
  Records records;
  int32_t channels;
  // 1; or 8, for few slices and for f64: then a block's warps share the rows, each as a part of its own.
  int32_t warps_per_slice;
};

constexpr int kWidth = 32, kRows = 8, kWarps = 8;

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

// With one warp per slice.
template <class T>
Error launch_correlate_halves(const CorrelateParams&, const Target&, int64_t tiles);

}  // namespace tch_ops::msd
