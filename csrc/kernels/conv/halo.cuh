// What the two kernels on tiles with a halo share. abi/halo.h has the words.
#pragma once

#include "abi/halo.h"
#include "common/launch.cuh"
#include "common/tensor_map.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tch_ops::conv {

// As TMA's coordinates.
__device__ inline int4 corner_of(const HaloTiling& t, uint32_t tile, int channel) {
  const int x = t.across.divmod(tile) * kHaloSide, y = t.down.divmod(tile) * kHaloSide;
  return {channel, x, y, int(tile)};
}

__device__ inline void load_with_halo(uint32_t target, const CUtensorMap& map, const HaloTiling& t,
                                      int4 corner, Mbarrier& barrier) {
  corner.y += t.origin[1], corner.z += t.origin[0];
  tma_load(target, &map, false, corner, {}, barrier);
}

__host__ __device__ inline int loaded_bytes(const HaloTiling& t) {
  return t.sides[0] * t.sides[1] * kLineBytes;
}

inline Error encode_halves(CUtensorMap& map, const TmaTensor& tensor, int width, int height,
                           const Target& target) {
  return encode(map, tensor, CU_TENSOR_MAP_DATA_TYPE_UINT16, {kHaloChunk, width, height}, target);
}

// The swizzle goes by addresses.
__device__ inline uint32_t aligned_shared() {
  if (shared_address(dynamic_shared) % (8 * kLineBytes) != 0) __trap();
  return shared_address(dynamic_shared);
}

}  // namespace tch_ops::conv
