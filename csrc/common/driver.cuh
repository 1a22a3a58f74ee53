// The CUDA driver's functions, found through the runtime so that nothing links to the driver.
#pragma once

#include <cuda.h>

#include <string>

#include "common/launch.cuh"

namespace tch_ops {

// Null if the driver lacks the function as that release of CUDA declares it.
template <class Function>
Function* driver_function(const char* name, [[maybe_unused]] int release) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  free(describe(cudaGetDriverEntryPointByVersion(name, &function, release, cudaEnableDefault)));
#else
  free(describe(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault)));
#endif
  return reinterpret_cast<Function*>(function);
}

#define TCH_OPS_DRIVER_FUNCTION(name, release) driver_function<decltype(name)>(#name, release)

inline Error describe(CUresult status) {
  if (status == CUDA_SUCCESS) return nullptr;
  static const auto text_of = TCH_OPS_DRIVER_FUNCTION(cuGetErrorString, 12000);
  const char* text = nullptr;
  if (text_of) text_of(status, &text);
  return strdup((std::string("CUDA error: ") + (text ? text : "unknown")).c_str());
}

// Calls a function that every driver for CUDA 12 has, and gives its CUresult.
#define TCH_OPS_DRIVER_CALL(name, ...)                                          \
  [&] {                                                                         \
    static const auto function = driver_function<decltype(name)>(#name, 12000); \
    return function ? function(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED;         \
  }()

// One of autograd's threads may have no context yet. One that the caller chose stays.
inline Error ensure_context(int device) {
  CUcontext context = nullptr;
  TCH_OPS_DRIVER_CALL(cuCtxGetCurrent, &context);
  return context ? nullptr : describe(cudaSetDevice(device));
}

}  // namespace tch_ops
