// Batch norm, of data that is [outer][channels][inner].
#pragma once

#include "abi/activation.h"
#include "abi/index.h"
#include "abi/launch.h"
#include "abi/per_channel.h"

namespace tch_ops::norm {

constexpr int kNchwThreads = 512, kColumnThreads = 256, kResidentThreads = 256;
constexpr int kMaxNormCluster = 8;

enum class Schedule : int32_t {
  // A block has one split of one channel.
  Nchw,
  // The same, but it keeps its split in shared memory between the sums and the map.
  Resident,
  // A thread keeps to a few of the channels * inner columns, and the splits take the rows round robin.
  Columns,
  // The same in one cooperative launch.
  CooperativeColumns,
  // A block, or the splits as a cluster, has all rows of a few channels, each one column.
  WholeColumns,
};

struct Tiling {
  int64_t outer, channels, inner;
  // Pairs of f64 as [split][channel or column]. If resident they are [channel][split], and start as zeros.
  // Null if one block or cluster has a whole channel, or nothing is summed.
  void* partials;
  double inverse_count;
  Schedule schedule;
  int32_t splits, vector;
  int32_t lead;     // of the prefetches, in a thread's steps; 0 for none
  int32_t sharers;  // of a channel's partial sums, where a launch of its own adds them
  Grid grid;

  __host__ __device__ bool by_columns() const { return schedule >= Schedule::Columns; }
  __host__ __device__ int64_t columns() const { return channels * inner; }
  // The vectors in one split of a channel.
  __device__ int64_t share(int width) const { return round_up(ceil_div(outer * inner / width, splits), 32); }
};

struct Normalisation {
  PerChannel weight, bias, mean, var;
  double eps;
  Activation activation;
  int32_t is_inverted;  // whether `var` holds 1 / sqrt(variance + eps), which is what libtorch saves
};

struct RunningStatistics {
  PerChannel mean, var;
  double momentum, unbiasing;
};

struct ForwardParams {
  Tiling tiling;
  Normalisation norm;
  const void *x, *residual;  // the residual may be null
  void* output;
  RunningStatistics running;  // training moves them, unless they are null
  // Evaluation writes the mean, the variance and 1 / sqrt(variance + eps) here, unless they are null.
  PerChannel saved_mean, saved_var, saved_inverse;
  // Unless null, the sums of the values and of their squares, as pairs of f64 in [split][channel]. Training
  // then takes none of its own.
  const void* given_sums;
  int32_t given_splits, given_sharers;
  // Whether the map starts beside the launch that adds those. It then has only as much L1 as the convolution
  // left, which slows a long one.
  int32_t starts_early;
  int32_t training;  // it writes the mean and the variance
};
TCH_OPS_LAUNCHER(batch_norm_forward, ForwardParams);

struct BackwardParams {
  Tiling tiling;
  Normalisation norm;
  const void *grad, *x;
  // After a residual, the output tells where a ReLU passed, and other activations need the residual itself.
  // Otherwise all three are null.
  const void *output, *residual;
  void* masked_grad;  // the gradient before the activation
  void* x_gradient;   // may be null, as may the next four
  PerChannel weight_gradient, bias_gradient, mean_gradient, var_gradient;
  // In training, two values of accumulator type per channel: what the statistics take off the gradient.
  void* corrections;
  int32_t sums;
};
TCH_OPS_LAUNCHER(batch_norm_backward, BackwardParams);

struct UpdateParams {
  RunningStatistics running;
  PerChannel mean, var;
  int64_t channels;
};
TCH_OPS_LAUNCHER(batch_norm_update, UpdateParams);

}  // namespace tch_ops::norm
