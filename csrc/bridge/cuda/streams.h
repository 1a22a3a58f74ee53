#pragma once

#include <c10/cuda/CUDAStream.h>

#include "abi/bridge.h"

namespace tch_ops {

inline StreamId id_of(c10::cuda::CUDAStream stream) { return {stream.id(), stream.device_index()}; }

inline c10::cuda::CUDAStream stream_of(StreamId id) {
  return c10::cuda::CUDAStream::unpack3(id.id, id.device, c10::kCUDA);
}

}  // namespace tch_ops
