// Launches, and the list of all kernels.
#include <string>

#include "common/launch.cuh"

namespace tch_ops {
namespace {

const Instantiation* last_instantiation = nullptr;

}  // namespace

Error describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or libtorch would report it again
  std::string text = std::string("CUDA error: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) text += "; add this card to TORCH_CUDA_ARCH_LIST and rebuild";
  return strdup(text.c_str());
}

Instantiation::Instantiation(const void* function, const char* name)
    : function(function), name(name), next(last_instantiation) {
  last_instantiation = this;
}

Error Instantiation::prepare(const Target& target, int& ptx_version) {
  const bool has_place = target.context < std::size(ptx_versions);
  if (has_place && (ptx_version = ptx_versions[target.context])) return nullptr;
  cudaFuncAttributes attributes;
  if (Error error = describe(cudaFuncGetAttributes(&attributes, function))) return error;
  const int most = target.card.shared_bytes_per_block - attributes.sharedSizeBytes;
  if (Error error =
          describe(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most)))
    return error;
  ptx_version = attributes.ptxVersion;
  if (has_place) ptx_versions[target.context] = ptx_version;
  return nullptr;
}

int Instantiation::resident_blocks(const Target& target, int threads, size_t shared_bytes) {
  int each = 0, ptx_version;
  if (!target.is_simulated) {
    // The launch that follows meets any error again.
    free(prepare(target, ptx_version));
    free(describe(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, function, threads, shared_bytes)));
  }
  return target.card.sms * std::max(each, 1);
}

Error Instantiation::launch(const Target& target, bool is_cooperative, int cluster, int64_t blocks,
                            dim3 threads, size_t shared_bytes, void** arguments) {
  if (blocks == 0) return nullptr;
  if (blocks > INT32_MAX) return strdup("the tensor is too large for one launch");
  if (shared_bytes > target.card.shared_bytes_per_block)
    return strdup("the card has too little shared memory");
  if (target.observe) target.observe(name);
  if (target.is_simulated) return nullptr;
  int ptx_version;
  if (Error error = prepare(target, ptx_version)) return error;

  cudaLaunchAttribute attributes[2] = {}, &attribute = attributes[0];
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
  if (is_cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  // Code for older cards does not wait for its predecessor.
  const bool has_attribute = is_cooperative || ptx_version >= 90;
  const cudaLaunchConfig_t config{dim3(blocks), threads,
                                  shared_bytes, static_cast<cudaStream_t>(target.stream),
                                  attributes,   cluster > 1 ? 2u : has_attribute};
  return describe(cudaLaunchKernelExC(&config, function, arguments));
}

extern "C" Error tch_ops_for_each_kernel(void (*visit)(void* state, const char* name), void* state) {
  for (const Instantiation* kernel = last_instantiation; kernel; kernel = kernel->next)
    visit(state, kernel->name);
  return nullptr;
}

}  // namespace tch_ops
