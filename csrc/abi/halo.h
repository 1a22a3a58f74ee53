// Dense convolution at stride 1 on NHWC halves, from tiles that TMA loads with their *halo*: the pixels
// around them that the taps reach. A *chunk* is a line's worth of channels.
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"
#include "abi/tma.h"

namespace tch_ops::conv {

constexpr int kHaloSide = 8, kHaloChunk = 64, kHaloTeams = 4, kHaloTeamStages = 2, kHaloWgradStages = 8;
// A warp's rows of results, on their way out.
constexpr int kHaloStoreBytes = 2048;

// Pairs are (y, x).
struct HaloTiling {
  Divisor across, down;  // the digits of a tile, fastest first. What is left is the sample
  uint32_t tiles;
  int32_t taps[2], tap_steps[2], origin[2], sides[2], box_bytes;  // the last two: of a tile with its halo
  int32_t chunks;
  Divisor jobs;  // a block keeps to one: its tile of filters, and in wgrad also its chunk
};

// The images' axes are channel, x, y and sample. The weight's are channel, filter and tap.
struct HaloParams {
  TmaTensor source, weight, out;
  HaloTiling tiling;
  Epilogue epilogue;
  void* sums;  // as in `gemm::WgmmaParams`
  int32_t tile_filters, weight_rows, is_dgrad;
  Grid grid;
};
TCH_OPS_LAUNCHER(conv_halo, HaloParams);

struct HaloWgradParams {
  TmaTensor source, grad;
  HaloTiling tiling;
  float* partials;  // as [split][filter][tap][channel]
  int32_t stages;
  Grid grid;
};
TCH_OPS_LAUNCHER(conv_halo_wgrad, HaloWgradParams);

}  // namespace tch_ops::conv
