// Batch norm by given statistics, between a convolution's bias and its ending.
#pragma once

#include "abi/epilogue.h"
#include "common/per_channel.cuh"

namespace tch_ops {

template <class A>
struct Affine {
  A scale, shift;

  __device__ A operator()(A value) const { return value * scale + shift; }
};

template <class T>
__device__ Affine<Acc<T>> affine_of(const FoldedNorm& norm, int64_t channel) {
  if (!norm.is_present()) return {1, 0};
  channel += norm.first_channel;
  const Acc<T> scale = get<T>(norm.weight, channel, 1) * rsqrt(get<T>(norm.var, channel) + Acc<T>(norm.eps));
  return {scale, get<T>(norm.bias, channel) - get<T>(norm.mean, channel) * scale};
}

// `value(k)` is the k-th of `Count` accumulators. They go round `Channels`, of which the i-th is
// `channel_of(i)`.
template <class T, int Count, int Channels = 1, class Value, class ChannelOf>
__device__ __forceinline__ void normalise(const FoldedNorm& norm, Value&& value, ChannelOf&& channel_of) {
  if (!norm.is_present()) return;
#pragma unroll
  for (int i = 0; i < Channels; ++i) {
    const auto affine = affine_of<T>(norm, channel_of(i));
#pragma unroll
    for (int k = i; k < Count; k += Channels) value(k) = affine(value(k));
  }
}

}  // namespace tch_ops
