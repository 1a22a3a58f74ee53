// What the depthwise kernels share.
#pragma once

#include "abi/depthwise.h"
#include "common/launch.cuh"
#include "epilogue/ending.cuh"

namespace tch_ops::depthwise {

template <class T>
__device__ Acc<T> bias_of(const Conv& p, int64_t channel) {
  return p.bias ? widen(static_cast<const T*>(p.bias)[channel]) : 0;
}

// Lasts for a kernel, in place of `await_previous_kernel`. The two gradients of a pair do not depend on each
// other, so the second starts once all that came before the first is done, and only ends after the first.
struct PairedStart {
  bool follows;

  __device__ explicit PairedStart(const Conv& p) : follows(p.is_paired && p.pass == Pass::Wgrad) {
    if (!follows) await_previous_kernel();
    if (!follows && p.is_paired) let_next_kernel_start();
  }

  __device__ ~PairedStart() {
    if (follows) await_previous_kernel();
  }
};

// The tasks of one split.
struct Share {
  uint32_t first, end;

  __device__ Share(uint32_t tasks, uint32_t split, uint32_t splits) {
    const uint32_t each = tasks / splits, extra = tasks - each * splits;
    first = split * each + min(split, extra), end = first + each + (split < extra);
  }
};

}  // namespace tch_ops::depthwise
