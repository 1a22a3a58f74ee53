// A square depthwise convolution at stride 1 in NHWC, and then layer norm over each pixel's channels.
#pragma once

#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::depthwise {

// A *segment* is the neighbouring lanes that add their channels by shuffles.
constexpr int kLayerNormThreads = 512, kLayerNormSegment = 16, kLayerNormColumns = 2;

// The grid's threads are [a pixel's words of 4 bytes, in whole segments][tiles], and whole warps together.
// x and y have under 2^30 values each. All are aligned to 16 bytes, and a pixel is a multiple of them.
struct LayerNormParams {
  const void *x, *weight;
  const void *bias, *scale, *offset;  // each may be null
  void* y;
  float eps, inverse_channels;
  int32_t channels, kernel, tile_rows;
  Axis down, across;
  Divisor tiles_across, tiles_down;
  uint32_t tiles;
  Grid grid;
};
TCH_OPS_LAUNCHER(depthwise_layer_norm, LayerNormParams);

}  // namespace tch_ops::depthwise
