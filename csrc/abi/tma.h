// Tensors as Hopper's TMA sees them.
#pragma once

#include <cstdint>

namespace tch_ops {

// A box consists of *lines*: runs of this many neighbouring bytes, which is the width of the swizzle.
constexpr int kLineBytes = 128;

// In tiled mode, a box is a rectangle of the first two axes. In im2col mode the axes are channel, x, y and
// sample, and a box has a run of a window's positions, for one tap.
struct TmaTensor {
  void* data;
  uint64_t sizes[4], strides[3];  // the latter in bytes
  int32_t is_im2col;
  // As (x, y): the first position; the last, counted from the last pixel; and their distance.
  int32_t lower[2], upper[2], steps[2];
};

}  // namespace tch_ops
