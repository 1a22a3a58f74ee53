// Reads and writes the values of abi/per_channel.h.
#pragma once

#include "abi/per_channel.h"
#include "common/element.cuh"

namespace tch_ops {

template <class T>
__device__ Acc<T> get(const PerChannel& values, int64_t channel, Acc<T> fallback = 0) {
  if (!values.data) return fallback;
  return values.is_wide ? static_cast<const Acc<T>*>(values.data)[channel]
                        : widen(static_cast<const T*>(values.data)[channel]);
}

template <class T>
__device__ void set(const PerChannel& values, int64_t channel, Acc<T> value) {
  if (values.data && values.is_wide) static_cast<Acc<T>*>(values.data)[channel] = value;
  if (values.data && !values.is_wide) static_cast<T*>(values.data)[channel] = T(value);
}

}  // namespace tch_ops
