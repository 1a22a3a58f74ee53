// What happens to a finished accumulator before it is stored.
#pragma once

#include <cstdint>

namespace tch_ops {

struct Epilogue {
  const void* bias;  // may be null
  // The bias's strides. One of the first two is 1, and the other 0.
  int32_t bias_m, bias_n, bias_batch;
  int32_t relu;
};

}  // namespace tch_ops
