// A norm's parameters and statistics.
#pragma once

#include <cstdint>

namespace tch_ops {

// One value per channel, of the data's type or, if wide, of its accumulator's. It may be null.
struct PerChannel {
  void* data;
  int32_t is_wide;
};

}  // namespace tch_ops
