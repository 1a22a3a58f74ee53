// Describes a tensor to TMA.
#pragma once

#include <string>

#include "abi/tma.h"
#include "common/driver.cuh"

namespace tch_ops {

// A box has `box.x` elements in a line and `box.y` lines; in tiled mode, `box.z` times over.
inline Error encode(CUtensorMap& map, const TmaTensor& tensor, CUtensorMapDataType type, int3 box,
                    const Target& target) {
  if (target.is_simulated) return nullptr;
  static const auto tiled = TCH_OPS_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);
  static const auto im2col = TCH_OPS_DRIVER_FUNCTION(cuTensorMapEncodeIm2col, 12000);
  if (!tiled || !im2col) return strdup("the CUDA driver cannot describe tensors");
  const uint32_t sides[4] = {uint32_t(box.x), uint32_t(box.y), uint32_t(box.z), 1}, units[4] = {1, 1, 1, 1},
                 steps[4] = {1, uint32_t(tensor.steps[0]), uint32_t(tensor.steps[1]), 1};
  auto call = [&](auto function, auto... shape) {
    return function(&map, type, 4, tensor.data, tensor.sizes, tensor.strides, shape...,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  const CUresult result = tensor.is_im2col
                              ? call(im2col, tensor.lower, tensor.upper, sides[0], sides[1], steps)
                              : call(tiled, sides, units);
  if (result == CUDA_SUCCESS) return nullptr;
  return strdup(("the CUDA driver refused a tensor with error " + std::to_string(result)).c_str());
}

}  // namespace tch_ops
