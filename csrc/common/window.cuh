// The geometry of a sliding window.
#pragma once

#include <numeric>

#include "abi/index.h"

namespace tch_ops {

// From one tap that meets a pixel to the next, the tap grows by `taps` and the output falls by `outputs`.
struct Period {
  int taps, outputs;

  explicit Period(const Axis& axis) {
    int common = std::gcd(axis.stride, axis.dilation);
    taps = axis.stride / common, outputs = axis.dilation / common;
  }
};

// The taps that meet one pixel along one axis.
struct Meetings {
  int tap = 0, output = 0, count = 0;

  __device__ Meetings(int pixel, const Axis& axis, Period period) {
    const int padded = pixel + axis.padding, beyond = padded - (axis.outputs - 1) * axis.stride;
    const int last = min(axis.kernel - 1, axis.dilation == 1 ? padded : padded / axis.dilation);
    if (beyond > 0) tap = axis.dilation == 1 ? beyond : (beyond - 1) / axis.dilation + 1;
    if (axis.stride == 1) {
      output = padded - tap * axis.dilation, count = last - tap + 1;
      return;
    }
    if (axis.dilation == 1) {
      tap += unsigned(padded - tap) % axis.stride;
    } else {
      while (tap <= last && (padded - tap * axis.dilation) % axis.stride != 0) ++tap;
    }
    if (tap <= last)
      output = unsigned(padded - tap * axis.dilation) / axis.stride,
      count = unsigned(last - tap) / period.taps + 1;
  }
};

}  // namespace tch_ops
