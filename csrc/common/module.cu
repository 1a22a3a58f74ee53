// Loads and launches kernels that were compiled at run time. The driver's libraries belong to no context, so
// a kernel runs in that of its stream.
#include "common/driver.cuh"

namespace tch_ops {
namespace {

// Loading is no stream work, so it may happen in the middle of a capture.
struct RelaxedCapture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

Error find_kernel(CUlibrary library, const char* name, int device, CUkernel& kernel) {
  const CUresult found = TCH_OPS_DRIVER_CALL(cuLibraryGetKernel, &kernel, library, name);
  if (found == CUDA_ERROR_NOT_FOUND)
    return strdup((std::string("the source has no extern \"C\" __global__ function ") + name).c_str());
  if (Error error = describe(found)) return error;
  int most, fixed;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (Error error = describe(TCH_OPS_DRIVER_CALL(cuKernelGetAttribute, &fixed,
                                                 CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device)))
    return error;
  return describe(TCH_OPS_DRIVER_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      most - fixed, kernel, device));
}

}  // namespace

extern "C" {

Error tch_ops_device_capability(int32_t device, int32_t* major, int32_t* minor) {
  cudaDeviceGetAttribute(major, cudaDevAttrComputeCapabilityMajor, device);
  return describe(cudaDeviceGetAttribute(minor, cudaDevAttrComputeCapabilityMinor, device));
}

Error tch_ops_module_unload(const Module* module) {
  RelaxedCapture relaxed;
  return describe(TCH_OPS_DRIVER_CALL(cuLibraryUnload, CUlibrary(module->library)));
}

// The device is the current one.
Error tch_ops_module_load(const void* cubin, const char* name, int32_t device, Module* module) {
  if (Error error = ensure_context(device)) return error;
  RelaxedCapture relaxed;
  CUlibrary library;
  CUkernel kernel = nullptr;
  if (Error error = describe(
          TCH_OPS_DRIVER_CALL(cuLibraryLoadData, &library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0)))
    return error;
  Error error = find_kernel(library, name, device, kernel);
  *module = {library, kernel};
  if (error) free(tch_ops_module_unload(module));
  return error;
}

// 0 past the last parameter, and -1 if the driver is too old to tell.
Error tch_ops_module_parameter_size(const Module* module, size_t index, int64_t* size) {
  static const auto ask =
      driver_function<CUresult(CUkernel, size_t, size_t*, size_t*)>("cuKernelGetParamInfo", 12040);
  size_t offset, bytes;
  *size = !ask                                                                    ? -1
          : ask(CUkernel(module->kernel), index, &offset, &bytes) == CUDA_SUCCESS ? int64_t(bytes)
                                                                                  : 0;
  return nullptr;
}

Error tch_ops_module_launch(const Module* module, const ModuleLaunch* launch, bool* is_captured) {
  if (Error error = ensure_context(launch->device)) return error;
  const auto stream = CUstream(launch->stream);
  CUstreamCaptureStatus capture;
  if (Error error = describe(TCH_OPS_DRIVER_CALL(cuStreamIsCapturing, stream, &capture))) return error;
  *is_captured = capture != CU_STREAM_CAPTURE_STATUS_NONE;
  const uint32_t *blocks = launch->blocks, *threads = launch->threads;
  return describe(TCH_OPS_DRIVER_CALL(cuLaunchKernel, CUfunction(module->kernel), blocks[0], blocks[1],
                                      blocks[2], threads[0], threads[1], threads[2], launch->shared_bytes,
                                      stream, static_cast<void**>(launch->arguments), nullptr));
}

}  // extern "C"
}  // namespace tch_ops
