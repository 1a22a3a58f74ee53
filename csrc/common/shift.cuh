// How far a channel is shifted.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tch_ops {

// `distances` is [channel][y, x], with any values. Beyond the image's size they all mean the same.
__device__ inline int2 shift_of(const int64_t* distances, int64_t channel, int height, int width) {
  return {int(std::clamp<int64_t>(distances[2 * channel + 1], -width, width)),
          int(std::clamp<int64_t>(distances[2 * channel], -height, height))};
}

}  // namespace tch_ops
