// Copies that change where elements lie.
#pragma once

#include "abi/launch.h"
#include "abi/strided.h"

namespace tch_ops::elementwise {

// Each matrix of a batch is read as [rows][columns] and written as [columns][rows].
struct TransposeParams {
  const void* source;
  void* target;
  int64_t rows, columns, source_pitch, target_pitch;
  Axes batch;
  int64_t source_strides[kMaxRank], target_strides[kMaxRank];
  int32_t vector;
};
TCH_OPS_LAUNCHER(transpose, TransposeParams);

constexpr int kSliceElements = 16;  // of each thread

enum class Indexing : int32_t { ThreeAxes32, AnyAxes32, AnyAxes64 };

// The axes, at least one, are the contiguous target's. Along each, the coordinates from `first` to `end` lie
// in the source.
struct SliceParams {
  const void* source;  // the element at `first`
  void* target;
  Axes axes;
  int64_t first[kMaxRank], end[kMaxRank], strides[kMaxRank];
  Indexing indexing;
};
TCH_OPS_LAUNCHER(slice, SliceParams);

}  // namespace tch_ops::elementwise
