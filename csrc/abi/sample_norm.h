// Layer norm and group norm, whose statistics each belong to one sample.
#pragma once

#include "abi/norm.h"

namespace tch_ops::norm {

constexpr int kSampleThreads = kColumnThreads;
// How many values of a row one thread keeps in registers, by the width of its vectors.
constexpr int kRowValuesBy8 = 24, kRowValuesBy4 = 16, kRowValuesBy1 = 8;

struct SampleTiling {
  // A parameter has a value for each channel. Layer norm's data is [outer][channels][inner].
  int64_t outer, channels, inner;
  double inverse_count;
  int32_t vector;
  int32_t sharers;  // of the partial sums of a channel's parameters
  Grid grid;
};

struct SampleTensors {
  const void *x, *grad;  // the forward pass has no `grad`
  void* output;          // the result, or the input's gradient, which may be null
  PerChannel weight, bias;
  // The forward pass writes them. The second is 1 / sqrt(variance + eps).
  PerChannel mean, inverse;
  PerChannel weight_gradient, bias_gradient;
  double eps;
};

// The statistics are [outer][inner], of the accumulator's type. The parameters are aligned to 16 bytes.
struct LayerParams {
  SampleTiling tiling;
  SampleTensors tensors;
  // For the parameters' gradients, or null: pairs of accumulators as [block][channel].
  void* partials;
  int32_t by_rows;  // else by columns
};
TCH_OPS_LAUNCHER(layer_norm, LayerParams);

// `outer` counts the samples, and `inner` the pixels. The statistics are [sample][group].
struct GroupParams {
  SampleTiling tiling;
  SampleTensors tensors;
  void* partials;  // pairs of f64 as [sample][split][channel]
  // Pairs of accumulators as [sample][group], which the sums leave for the map.
  void* finished;
  Divisor per_group;  // of channels
  Activation activation;
  int32_t groups, splits, is_nhwc;
  int32_t group_sharers;  // of a group's partial sums
};
TCH_OPS_LAUNCHER(group_norm, GroupParams);

}  // namespace tch_ops::norm
