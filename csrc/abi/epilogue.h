// What happens to a finished accumulator before it is stored.
#pragma once

#include "abi/activation.h"
#include "abi/per_channel.h"

namespace tch_ops {

// Batch norm by given statistics, which follows the bias.
struct FoldedNorm {
  PerChannel weight, bias, mean, var;
  double eps;
  int64_t first_channel;

  __host__ __device__ bool is_present() const { return mean.data; }
};

// What comes last. The two tensors lie as the output does, so many bytes after it; 0 means absent.
struct Ending {
  int64_t residual;
  int64_t slope;  // gets the activation's derivative, for the backward pass
  Activation activation;

  // Whether it is at most a ReLU.
  __host__ __device__ bool is_plain() const { return !(residual | slope) && activation <= Activation::Relu; }
  __host__ __device__ bool is_empty() const { return !residual && activation == Activation::None; }
};

struct Epilogue {
  const void* bias;  // may be null
  // The bias's and the norm's strides. One of the first two is 1, and the other 0.
  int32_t bias_m, bias_n, bias_batch;
  Ending ending;
  FoldedNorm norm;

  // Whether it has no more than a bias and a ReLU.
  __host__ __device__ bool is_plain() const { return ending.is_plain() && !norm.is_present(); }
  __host__ __device__ bool is_at_most_bias() const { return ending.is_empty() && !norm.is_present(); }
  __host__ __device__ bool is_empty() const { return !bias && is_at_most_bias(); }
};

}  // namespace tch_ops
