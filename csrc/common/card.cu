// Describes the share of a card that a stream runs on.
#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "common/driver.cuh"

namespace tch_ops {
namespace {

// Its bound tells whether the code that the card runs was built for sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(32) void probe_kernel() {}
#else
__global__ void probe_kernel() {}
#endif

// The pause that follows looks like a hang.
void announce_compilation(int capability) {
  static std::once_flag once;
  std::call_once(once, [&] {
    fprintf(
        stderr,
        "tch-ops has no machine code for this card, so the driver compiles each kernel before its first use, "
        "which can take 20 s. Build with TORCH_CUDA_ARCH_LIST=%d.%d to avoid that.\n",
        capability / 10, capability % 10);
  });
}

Error ask(int device, [[maybe_unused]] CUcontext context, Card& card) {
  cudaFuncAttributes probe;
  if (Error error = describe(cudaFuncGetAttributes(&probe, probe_kernel))) return error;
  if (probe.binaryVersion > probe.ptxVersion) announce_compilation(probe.binaryVersion);
  card.has_wgmma = probe.maxThreadsPerBlock == 32;
  cudaDeviceGetAttribute(&card.shared_bytes_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  cudaDeviceGetAttribute(&card.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (Error error = describe(cudaDeviceGetAttribute(&card.sms, cudaDevAttrMultiProcessorCount, device)))
    return error;
#if CUDA_VERSION >= 12040
  // The attribute follows MIG and MPS, but not a green context.
  const auto resource_of = TCH_OPS_DRIVER_FUNCTION(cuCtxGetDevResource, 12040);
  CUdevResource share{};
  if (resource_of && resource_of(context, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
    card.sms = std::min<int>(card.sms, share.sm.smCount);
#endif
  return nullptr;
}

struct Known {
  unsigned long long id;
  int number = -1;
  Card card;
};

}  // namespace

// Also gives the thread a context, which a tensor map needs.
extern "C" Error tch_ops_describe_card(Target* target) {
  if (Error error = ensure_context(target->device)) return error;
  CUcontext context;
  unsigned long long id;  // unlike a context's address, it is never used again
  if (Error error = describe(TCH_OPS_DRIVER_CALL(cuStreamGetCtx, CUstream(target->stream), &context)))
    return error;
  if (Error error = describe(TCH_OPS_DRIVER_CALL(cuCtxGetId, context, &id))) return error;
  thread_local Known last;
  if (last.number < 0 || last.id != id) {
    static std::mutex mutex;
    static std::unordered_map<unsigned long long, Known> all;
    std::lock_guard lock(mutex);
    if (!all.count(id)) {
      Known known{id, int(all.size())};
      if (Error error = ask(target->device, context, known.card)) return error;
      all[id] = known;
    }
    last = all[id];
  }
  target->card = last.card, target->context = last.number;
  return nullptr;
}

}  // namespace tch_ops
