// griddepcontrol: programmatic dependent launch.
#pragma once

namespace tch_ops {

// Every kernel calls this before it touches memory that earlier ones may still use. On Hopper `launch` lets a
// kernel be scheduled while its predecessor still runs, which hides the gap between the two. Loads through
// `__restrict__` or `__ldg` could be moved above it, so kernels use neither.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel be scheduled now. It still waits for this one to end before it reads its results.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tch_ops
