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

// It has the tiles and warps of the last, and one split. A tile spans under 2^31 bytes of each tensor.
struct TinyParams {
  PlainGemm gemm;
};
TCH_OPS_LAUNCHER(gemm_tiny, TinyParams);

constexpr int kPadRun = 256, kPadWarps = 8;

// The tasks count through the runs of a line, the lines and the two batch axes.
struct PadParams {
  const void* source;
  void* target;
  int64_t strides[4], length, pitch;  // the source's along those axes; and of a line in the target
  Divisor runs, lines, batch_across;
  uint32_t tasks;
};
TCH_OPS_LAUNCHER(gemm_pad, PadParams);

}  // namespace tch_ops::gemm
