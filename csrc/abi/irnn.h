// A warp scans one *strip* of a plane: some neighbouring lines. All tensors are contiguous.
#pragma once

#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::irnn {

constexpr int kWarps = 4, kTileRows = 32;
// The most stages of each pass. In backward, f64 has one, to fit the shared memory of every card.
constexpr int kForwardStages = 3, kBackwardStages = 2;

struct Shape {
  int64_t batch;
  int32_t channels, height, width;

  __host__ __device__ int64_t plane_size() const { return int64_t(height) * width; }

  __device__ int64_t output_plane(int64_t sample, int direction, int channel) const {
    return ((sample * 4 + direction) * channels + channel) * plane_size();
  }
};

struct Scan {
  int32_t stages, warps;
  int32_t least_shared_bytes;  // more than the stages need keeps other blocks off the SM
};

struct ForwardParams {
  Shape shape;
  const void *x, *weight, *bias;
  void* output;
  int32_t vector;
  Scan scan;
};
TCH_OPS_LAUNCHER(irnn_forward, ForwardParams);

struct BackwardParams {
  Shape shape;
  const void *grad, *output, *weight;
  void *x_gradient, *weight_gradient, *bias_gradient;  // each may be null
  // Of accumulator type, as [channel][direction][group of samples][strip][weight, bias].
  // It has room for strips of 32 lines.
  void* partials;
  int64_t samples_per_group;
  int32_t vector, sharers;
  Scan horizontal, vertical;

  __host__ __device__ int64_t groups() const { return ceil_div(shape.batch, samples_per_group); }
};
TCH_OPS_LAUNCHER(irnn_backward, BackwardParams);

}  // namespace tch_ops::irnn
