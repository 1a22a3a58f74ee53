// A copy whose source and target have different fastest axes.
//
// Tile:   64 x 64 elements.
// Loads:  All threads load vectors along the source's rows, and store vectors along the target's.
// Shared: The tile, padded so that its columns are free of bank conflicts.
// Bound:  Memory.
#include "abi/copy.h"
#include "common/launch.cuh"

namespace tch_ops::elementwise {
namespace {

constexpr int kTile = 64;

template <class T, int N>
__global__ __launch_bounds__(kThreads) void transpose_kernel(const __grid_constant__ TransposeParams p) {
  constexpr int kLanes = kTile / N, kStep = kThreads / kLanes, kPasses = kTile / kStep;
  __shared__ T tile[kTile][kTile + (sizeof(T) == 2 ? 2 : 1)];
  await_previous_kernel();
  Digits block{blockIdx.x};
  const int64_t left = int64_t(block.next(ceil_div(p.columns, kTile))) * kTile,
                top = int64_t(block.next(ceil_div(p.rows, kTile))) * kTile;
  const int rows = min(p.rows - top, int64_t(kTile)), columns = min(p.columns - left, int64_t(kTile));
  const int along = threadIdx.x % kLanes * N, across = threadIdx.x / kLanes;
  const T* source = static_cast<const T*>(p.source) + (top + across) * p.source_pitch + left + along;
  T* target = static_cast<T*>(p.target) + (left + across) * p.target_pitch + top + along;
  p.batch.unravel(block.rest, [&](int axis, int64_t at) {
    source += at * p.source_strides[axis], target += at * p.target_strides[axis];
  });

  Vector<T, N> vectors[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (along < columns && across + pass * kStep < rows)
      vectors[pass] = load<N>(source + pass * kStep * p.source_pitch);
  }
#pragma unroll
  for (int i = 0; i < kPasses * N; ++i) tile[across + i / N * kStep][along + i % N] = vectors[i / N][i % N];
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int i = 0; i < N; ++i) vectors[pass][i] = tile[along + i][across + pass * kStep];
    if (along < rows && across + pass * kStep < columns)
      store(target + pass * kStep * p.target_pitch, vectors[pass]);
  }
}

template <class T>
Error launch_transpose(const TransposeParams& p, const Target& target) {
  const int64_t blocks = p.batch.count * ceil_div(p.rows, kTile) * ceil_div(p.columns, kTile);
  return with_vector<Word<T>>(p.vector, [&](auto n) {
    return launch<transpose_kernel<Word<T>, n()>>(target, blocks, kThreads, 0, p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(transpose, TransposeParams, launch_transpose)

}  // namespace tch_ops::elementwise
