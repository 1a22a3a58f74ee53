// Describes the card that a stream runs on.
#include "common/driver.cuh"

namespace tch_ops {
namespace {

// Its bound tells whether the code that the card runs was built for sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(32) void probe_kernel() {}
#else
__global__ void probe_kernel() {}
#endif

Error ask(int device, Card& card) {
  cudaFuncAttributes probe;
  if (Error error = describe(cudaFuncGetAttributes(&probe, probe_kernel))) return error;
  card.has_wgmma = probe.maxThreadsPerBlock == 32;
  cudaDeviceGetAttribute(&card.shared_bytes_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  cudaDeviceGetAttribute(&card.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  return describe(cudaDeviceGetAttribute(&card.sms, cudaDevAttrMultiProcessorCount, device));
}

}  // namespace

// Also gives the thread a context, which one of autograd's may not have yet, and which a tensor map needs.
extern "C" Error tch_ops_describe_card(Target* target) {
  static const auto current = TCH_OPS_DRIVER_FUNCTION(cuCtxGetCurrent, 12000);
  CUcontext context = nullptr;
  if (!current || current(&context) != CUDA_SUCCESS || !context) {
    if (Error error = describe(cudaSetDevice(target->device))) return error;
  }
  thread_local Card card;
  thread_local int device = -1;
  if (device != target->device) {
    device = -1;
    if (Error error = ask(target->device, card)) return error;
    device = target->device;
  }
  target->card = card;
  return nullptr;
}

}  // namespace tch_ops
