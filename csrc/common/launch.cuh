// The way from Rust to a kernel: entry points, the choice of element type, and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>

#include "common/element.cuh"
#include "common/index.cuh"

namespace tch_ops {

// Null, or a message from malloc.
using Error = char*;

// libtorch's numbers for the types.
enum class Kind : int32_t { Half = 5, Float = 6, Double = 7, BFloat16 = 15 };

struct Target {
  cudaStream_t stream;
  int32_t device;
  Kind kind;
};

// Work is split for this many multiprocessors on every card, so that sums keep their order across cards.
constexpr int kProcessors = 132;

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
__host__ __device__ constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Calls `body` with the flag as a compile-time constant.
template <class Body>
__host__ auto with_flag(bool flag, Body&& body) {
  return flag ? body(std::true_type()) : body(std::false_type());
}

template <int Value>
using Int = std::integral_constant<int, Value>;

// The most elements, up to 16 bytes' worth, that divide `count` and to which every pointer is aligned.
template <class T>
int alignment_of(std::initializer_list<const void*> pointers, int64_t count) {
  uint64_t bits = count * sizeof(T) | 16;
  for (const void* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return (bits & -bits) / sizeof(T);
}

// Calls `body` with a pack's size as a constant: 16 bytes, four halves, or one element. f64 only has to be
// right.
template <class T, class Body>
Error with_widest_pack(int alignment, Body&& body) {
  if constexpr (sizeof(T) == 2) {
    if (alignment == 8) return body(Int<8>());
  }
  if constexpr (sizeof(T) <= 4) {
    if (alignment == 4) return body(Int<4>());
  }
  return body(Int<1>());
}

inline Error describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or libtorch would report it again
  std::string text = std::string("CUDA error: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) text += "; add this card to TORCH_CUDA_ARCH_LIST and rebuild";
  return strdup(text.c_str());
}

// Every kernel starts with this, before it touches global memory. On Hopper `launch` lets a kernel be
// scheduled while its predecessor still runs, which hides the gap between the two.
// Loads through `__restrict__` or `__ldg` could be moved above it, so kernels use neither.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

extern __shared__ __align__(128) char dynamic_shared[];

// Lets a kernel use all shared memory, once per device. Gives the PTX version that it was compiled for.
template <auto Kernel>
Error prepare(const Target& target, int& version) {
  static std::atomic<int> versions[128];
  if ((version = versions[target.device])) return nullptr;
  cudaFuncAttributes attributes;
  int most = 0;
  if (Error error = describe(cudaFuncGetAttributes(&attributes, Kernel))) return error;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device);
  most -= attributes.sharedSizeBytes;
  if (Error error =
          describe(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most))) {
    return error;
  }
  versions[target.device] = version = attributes.ptxVersion;
  return nullptr;
}

// How many blocks of a kernel the card runs at once; 0 if it cannot tell.
template <auto Kernel>
int resident_blocks(const Target& target, int threads, size_t shared_bytes) {
  int version, processors = 0, each = 0;
  free(prepare<Kernel>(target, version));
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, target.device);
  free(describe(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, Kernel, threads, shared_bytes)));
  return processors * each;
}

// `Together` makes all blocks run at once, so that they may wait for each other.
enum class Start { Early, Together };

template <auto Kernel, Start start = Start::Early, class... Arguments>
Error launch(const Target& target, int64_t blocks, dim3 threads, size_t shared_bytes,
             const Arguments&... arguments) {
  if (blocks == 0) return nullptr;
  if (blocks > INT32_MAX) return strdup("the tensor is too large for one launch");
  int version;
  if (Error error = prepare<Kernel>(target, version)) return error;

  cudaLaunchAttribute attribute{};
  if (start == Start::Together) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const bool has_attribute = start == Start::Together || version >= 90;
  cudaLaunchConfig_t config{dim3(blocks), threads, shared_bytes, target.stream, &attribute, has_attribute};
  return describe(cudaLaunchKernelEx(&config, Kernel, arguments...));
}

// Defines the function that `kernel!(name, Params)` calls in Rust. It runs `launcher<T>(params, target)`.
#define TCH_OPS_KERNEL(name, Params, launcher)                                                      \
  extern "C" Error tch_ops_kernel_##name(const Params* params, size_t size, const Target* target) { \
    if (size != sizeof(Params)) return strdup(#Params " differs between Rust and CUDA");            \
    switch (target->kind) {                                                                         \
      case Kind::Float:                                                                             \
        return launcher<float>(*params, *target);                                                   \
      case Kind::Double:                                                                            \
        return launcher<double>(*params, *target);                                                  \
      case Kind::Half:                                                                              \
        return launcher<__half>(*params, *target);                                                  \
      case Kind::BFloat16:                                                                          \
        return launcher<__nv_bfloat16>(*params, *target);                                           \
    }                                                                                               \
    return strdup("no kernel for this type");                                                       \
  }

}  // namespace tch_ops
