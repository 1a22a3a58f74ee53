// Copies an operand whose lines TMA cannot address into lines that start on 16 bytes.
//
// Tile:   A warp has 256 neighbouring elements of one line.
// Loads:  Single elements, eight ahead. Nothing lies in shared memory.
// Bound:  Memory.
#include "abi/plain_gemm.h"
#include "common/launch.cuh"

namespace tch_ops::gemm {
namespace {

template <class T>
__global__ __launch_bounds__(32 * kPadWarps) void pad_kernel(const __grid_constant__ PadParams p) {
  constexpr int kEach = kPadRun / 32;
  await_previous_kernel();
  uint32_t index = blockIdx.x * kPadWarps + threadIdx.y;
  if (index >= p.tasks) return;
  const int64_t first = int64_t(p.runs.divmod(index)) * kPadRun + threadIdx.x;
  T* target = static_cast<T*>(p.target) + index * p.pitch + first;
  const T* source = static_cast<const T*>(p.source) + first * p.strides[0];
  source += p.lines.divmod(index) * p.strides[1];
  source += p.batch_across.divmod(index) * p.strides[2];
  source += index * p.strides[3];
  const int room = min(p.length - first, int64_t(kPadRun));
  T values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = 32 * i < room ? source[32 * i * p.strides[0]] : 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (32 * i < room) target[32 * i] = values[i];
  }
}

template <class T>
Error launch_pad(const PadParams& p, const Target& target) {
  if constexpr (is_double<T>)
    return no_instantiation();
  else
    return launch<pad_kernel<Word<T>>>(target, ceil_div(p.tasks, kPadWarps), dim3(32, kPadWarps), 0, p);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_pad, PadParams, launch_pad)

}  // namespace tch_ops::gemm
