#pragma once

#include "abi/launch.h"

namespace tch_ops::ncrelu {

// `x` and `single` are [outer][inner], and `halves` is [outer][2][inner].
struct NcreluParams {
  const void* x;
  void *single, *halves;
  int64_t outer, inner;
  int32_t joins, vector;
};
TCH_OPS_LAUNCHER(ncrelu, NcreluParams);

}  // namespace tch_ops::ncrelu
