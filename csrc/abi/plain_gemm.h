// GEMMs without an image, whose indices each have one stride.
#pragma once

#include "abi/gemm.h"

namespace tch_ops::gemm {

// Its strides are in elements.
struct Plain {
  const void* data;
  int64_t mn, k, batch[2];
  int32_t is_k_major;
};

// The tasks count through the tiles of N, those of M, the splits and the batch.
struct PlainGemm {
  Plain a, b;
  Output out;
  int64_t k, k_per_split;
  Divisor tiles_n, tiles_m, splits;
  uint32_t tasks;
  Grid grid;
};

constexpr int kVectorThreads = 256;

struct VectorParams {
  PlainGemm gemm;
  int32_t vector, is_k_major;  // vectors run along K in both operands, or else along N in `b`
  int32_t stores_vectors;
};
TCH_OPS_LAUNCHER(gemm_vector, VectorParams);

constexpr int kSmallTile = 32, kSmallPitch = 36, kSmallWarps = 8;

struct SmallParams {
  PlainGemm gemm;
  int32_t slices;  // the warps that share a tile: a power of two
};
TCH_OPS_LAUNCHER(gemm_small, SmallParams);

}  // namespace tch_ops::gemm
