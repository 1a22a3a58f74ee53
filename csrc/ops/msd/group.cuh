// A group of slots that are fed from one read of the channels before them.
#pragma once

#include <optional>

#include "ops/msd/msd.cuh"

namespace tch_ops::msd {

constexpr int kSlots = 5;

struct GroupParams {
  Volume volume;
  Planes input;
  Weights weights;
  ColumnSums sums;
  int32_t channels;
  int32_t dilations[kSlots];
};

// Empty unless rows are aligned to 16 bytes and the halo fits.
template <class T>
std::optional<Error> try_group_on_tensor_cores(const GroupParams&, int halo, const Target&);

}  // namespace tch_ops::msd
