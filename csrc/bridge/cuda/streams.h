#pragma once

#include <c10/cuda/CUDAStream.h>

namespace tch_ops {

// libtorch's name for a stream. Its streams live as long as the process.
struct StreamId {
  int64_t id;
  int32_t device;

  static StreamId of(c10::cuda::CUDAStream stream) { return {stream.id(), stream.device_index()}; }

  c10::cuda::CUDAStream get() const { return c10::cuda::CUDAStream::unpack3(id, device, c10::kCUDA); }
};

}  // namespace tch_ops
