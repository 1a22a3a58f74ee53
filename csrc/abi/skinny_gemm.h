// The GEMM with few tiles. Everything has 32 bits, since a cold launch waits for each line of its parameters.
#pragma once

#include "abi/epilogue.h"
#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::gemm {

// An index of three digits, fastest first. A step of one moves by its stride in elements, and by (y, x).
struct Walk {
  Divisor sizes[2];
  int32_t strides[3], y[3], x[3];
  uint32_t count;
};

// Without an image, it has one pixel. The axis that is contiguous comes in aligned vectors of 16 bytes.
struct SkinnyOperand {
  const void* data;  // of the pixel (y, x), which may lie in the padding
  Walk mn, k;
  int32_t batch[2], y, x, height, width, is_k_major;
};

constexpr int kSkinnyTile = 32, kSkinnyPitch = 36, kSkinnyWarps = 8;

// A `cluster` of blocks shares a tile. The tiles count through N, M and the two batch axes.
struct SkinnyParams {
  SkinnyOperand a, b;
  void* out;
  Walk m, n;
  Epilogue epilogue;
  Divisor tiles_n, tiles_m, batch_across;
  int32_t batch[2], cluster, stores_vectors;
  Grid grid;
};
TCH_OPS_LAUNCHER(gemm_skinny, SkinnyParams);

}  // namespace tch_ops::gemm
