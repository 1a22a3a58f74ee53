// What the MSD kernels share. abi/msd.h has the words, and src/kernels/msd schedules the launches.
#pragma once

#include "abi/msd.h"
#include "common/launch.cuh"

namespace tch_ops::msd {

// The symmetric boundary. Indices more than `size` past the end belong to unused rows, and give 0.
__device__ inline int mirror(int index, int size) {
  return max(0, min(max(index, ~index), 2 * size - 1 - index));
}

// In a gradient, the sample from `index + d` meets the first tap and that from `index - d` the last, but a
// mirrored sample meets the opposite tap. This moves the mirrored ones over.
template <class A>
__device__ void fold_mirrored(A& first, A& last, bool first_mirrored, bool last_mirrored) {
  A folded = (first_mirrored ? A(0) : first) + (last_mirrored ? last : A(0));
  last = (last_mirrored ? A(0) : last) + (first_mirrored ? first : A(0));
  first = folded;
}

inline int64_t group_blocks(const GroupParams& p, int tile) {
  const Volume& v = p.volume;
  return v.batch * ceil_div(v.height, tile) * ceil_div(v.width, tile) *
         ceil_div(p.channels, p.split_channels);
}

// The forward pass shifts its column sums only at the end. So every load is aligned, and no tile needs a halo
// at its sides.
__device__ inline uint32_t column_sums_pitch(const Volume& v) { return (v.pitch + 3) & ~3; }

__device__ inline float* column_sums_of(float* all, const Volume& v, int slot, int column, int64_t sample) {
  return settled(all + ((slot * 3 + column) * v.batch + sample) * v.height * column_sums_pitch(v));
}

// The channels of one of a group's blocks.
struct ChannelSplit {
  int index, first, count;

  __device__ ChannelSplit(const GroupParams& p, int index)
      : index(index), first(index * p.split_channels), count(min(p.split_channels, p.channels - first)) {}
};

// The launchers of forward_group_mma.cu and wgrad_mma.cu.
template <class T>
Error launch_group_mma(const GroupParams&, const Target&);
template <class T>
Error launch_wgrad_mma(const WgradParams&, const Target&, int64_t tiles);

}  // namespace tch_ops::msd
