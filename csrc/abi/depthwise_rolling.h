// The tiling of csrc/kernels/depthwise/rolling.cu.
#pragma once

#include "abi/depthwise.h"

namespace tch_ops::depthwise {

constexpr int kRollingThreads = 256, kRollingColumns = 7, kRollingSpan = kRollingColumns + 6;

// A *strip* is `kRollingColumns` columns of one phase in one slice. A *step* is one row of as many strips as
// a block has threads along y.
struct RollingTiling {
  Divisor column_phases, columns, slices;  // the digits of a strip, fastest first. The rest is the sample
  Divisor rows, row_phases;                // those of a step. The rest is its strips
  uint32_t strips, steps;
  int32_t groups;  // how many blocks the channels take
  // In bytes: from a strip's first column to each, and to the next row of a phase or slice of taps.
  int64_t offsets[kRollingSpan], source_step, target_step, slice_step;
};

// What a launch does besides its pass.
struct RollingExtras {
  // Unless null: the convolution's input, with which dgrad also leaves wgrad's partial sums.
  void* input;
  // With `input`, and if `is_gated`: the source is first taken back through an activation. Its slope, or a
  // ReLU's result, lies as the source does, `gate` bytes after it.
  int64_t gate;
  int32_t is_gated, is_relu;
};

struct RollingParams {
  Conv conv;
  RollingTiling tiling;
  Grid grid;
  RollingExtras extras;
};
TCH_OPS_LAUNCHER(depthwise_rolling, RollingParams);

}  // namespace tch_ops::depthwise
