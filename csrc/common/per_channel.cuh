// Reads and writes the values of abi/per_channel.h.
#pragma once

#include "abi/per_channel.h"
#include "common/element.cuh"
#include "ptx/global.cuh"

namespace tch_ops {

// It has no branch, so the loads of several calls are under way together.
template <class T>
__device__ Acc<T> get(const PerChannel& values, int64_t channel, Acc<T> fallback = 0) {
  const bool is_given = values.data, is_wide = sizeof(T) > 2 || values.is_wide;
  Acc<T> value = load_if<1>(is_given && is_wide, static_cast<const Acc<T>*>(values.data) + channel)[0];
  if constexpr (sizeof(T) == 2) {
    const T narrow = load_if<1>(is_given && !is_wide, static_cast<const T*>(values.data) + channel)[0];
    value = is_wide ? value : widen(narrow);
  }
  return is_given ? value : fallback;
}

template <class T>
__device__ void set(const PerChannel& values, int64_t channel, Acc<T> value) {
  if (values.data && values.is_wide) static_cast<Acc<T>*>(values.data)[channel] = value;
  if (values.data && !values.is_wide) static_cast<T*>(values.data)[channel] = T(value);
}

}  // namespace tch_ops
