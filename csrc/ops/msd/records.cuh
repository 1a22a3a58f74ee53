// The partial weight gradients that backward_weights.cu writes and layers.cu adds up.
#pragma once

#include "ops/msd/msd.cuh"

namespace tch_ops::msd {

// A record holds nine taps for each of 16 channels, then the bias, then padding.
constexpr int kRecordChannels = 16, kRecordBias = 9 * kRecordChannels, kRecordSize = 160;

// Of accumulator type, as [part][slot][z tap][group of channels][record].
struct Records {
  void* data;
  int32_t parts, slices, groups;

  template <class A>
  __device__ A* at(int64_t part, int slice, int group) const {
    return static_cast<A*>(data) + ((part * slices + slice) * groups + group) * kRecordSize;
  }
};

}  // namespace tch_ops::msd
