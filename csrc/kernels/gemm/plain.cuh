// The tasks of a GEMM whose indices each have one stride.
#pragma once

#include "abi/plain_gemm.h"
#include "kernels/gemm/places.cuh"

namespace tch_ops::gemm {

// One split of K for one tile. One beyond the last task repeats it, with a depth of 0.
struct Task {
  int64_t m, n;  // the tile's corner
  uint32_t split, batch;
  int depth;

  __device__ Task(const PlainGemm& gemm, uint32_t index, int tile_m, int tile_n) {
    const bool is_present = index < gemm.tasks;
    batch = min(index, gemm.tasks - 1);
    n = int64_t(gemm.tiles_n.divmod(batch)) * tile_n, m = int64_t(gemm.tiles_m.divmod(batch)) * tile_m;
    split = gemm.splits.divmod(batch);
    depth = is_present ? min(gemm.k_per_split, gemm.k - split * gemm.k_per_split) : 0;
  }

  // `row` is its M or N.
  template <class T>
  __device__ const T* start(const PlainGemm& gemm, const Plain& operand, int64_t row) const {
    return static_cast<const T*>(operand.data) + gemm.out.batch_offset(operand.batch, batch) +
           row * operand.mn + split * gemm.k_per_split * operand.k;
  }

  // In bytes.
  __device__ int64_t output_offset(const Output& out) const {
    return out.batch_offset(out.batch, batch) + split * out.split_stride + m * out.m.digits[0].stride +
           n * out.n.digits[0].stride;
  }
};

}  // namespace tch_ops::gemm
