// A loop over strided tensors. NVRTC compiles this file too, without its includes.
#pragma once

#include "abi/index.h"

namespace tch_ops::elementwise {

constexpr int kThreads = 256, kMaxRank = 8;

// Axes that one index runs through, fastest first.
struct Axes {
  int64_t rank, count, sizes[kMaxRank];
  Divisor divisors[kMaxRank];

  // Calls `visit(axis, coordinate)`. A `Rank` above 0 promises that rank and a count below 2^31.
  template <int Rank = 0, class Visit>
  __device__ __forceinline__ void unravel(uint64_t index, Visit&& visit) const {
    if (Rank == 0 && count >> 31) {
#pragma unroll 1
      for (int axis = 0; axis < int(rank); index /= sizes[axis++]) visit(axis, index % sizes[axis]);
      return;
    }
    uint32_t small = index;
#pragma unroll(Rank ? Rank : 1)
    for (int axis = 0; axis < (Rank ? Rank : int(rank)); ++axis) {
      const uint32_t rest = axis + 1 == Rank ? 0 : divisors[axis].quotient(small);
      visit(axis, small - rest * uint32_t(sizes[axis]));
      small = rest;
    }
  }
};

enum class Role : int32_t { Absent, Memory, Reduced, Constant };

// Strides are in elements, and the fastest axis counts vectors.
struct Operand {
  void* data;
  double constant;
  // The strides of a reduced output's splits, of the slabs, and of a vector's elements.
  int64_t split, slab, lane;
  Role role;
  int32_t is_wide;  // whether it has the accumulator's type
  int64_t kept[kMaxRank], reduced[kMaxRank];
};

// A thread has one index of the kept axes, and every `sharers`-th index of one split of the reduced axes.
// With nothing to reduce, all axes count as reduced. The slowest of them is cut into slabs, and `reduced`
// describes the first: one index then serves a load from each slab.
struct Tiling {
  Axes kept, reduced;
  int64_t split_length, all_slabs;
  double scale;
  uint32_t kept_blocks, keepers, sharers, reduces_fastest;
};

}  // namespace tch_ops::elementwise
