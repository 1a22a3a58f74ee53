// The last step of a fused operator.
#pragma once

#include <cstdint>

namespace tch_ops {

// Those up to `Relu6` only clamp.
enum class Activation : int32_t { None, Relu, Relu6, Silu, Gelu, Hardswish };

}  // namespace tch_ops
