// The CUDA driver's functions, found through the runtime so that nothing links to the driver.
#pragma once

#include <cuda.h>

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

}  // namespace tch_ops
