// The way from Rust to a kernel. A launcher decides nothing: it finds the instantiation that its parameters
// name, and fails if there is none.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "abi/launch.h"
#include "common/index.cuh"
#include "common/vector.cuh"
#include "ptx/grid_dependency.cuh"

namespace tch_ops {

extern __shared__ __align__(128) char dynamic_shared[];

Error describe(cudaError_t error);

inline Error no_instantiation() { return strdup("no kernel was compiled for this config"); }

template <int Value>
using Int = std::integral_constant<int, Value>;

// Calls `body` with the flag as a compile-time constant.
template <class Body>
Error with_flag(bool flag, Body&& body) {
  return flag ? body(std::true_type()) : body(std::false_type());
}

// Calls `body` with a vector's width as a constant: 16 bytes, four halves, or one element. f64 only has to be
// right.
template <class T, class Body>
Error with_vector(int width, Body&& body) {
  if constexpr (sizeof(T) == 2) {
    if (width == 8) return body(Int<8>());
  }
  if constexpr (sizeof(T) <= 4) {
    if (width == 4) return body(Int<4>());
  }
  return width == 1 ? body(Int<1>()) : no_instantiation();
}

// One instantiation of a kernel. All enter a list when the library is loaded, so that a test can find those
// that nothing reaches.
struct Instantiation {
  const void* function;
  const char* name;
  const Instantiation* next;
  std::atomic<uint8_t> ptx_versions[128] = {};  // for the first contexts; 0 before the first launch

  Instantiation(const void* function, const char* name);

  // Lets the kernel use all shared memory, once per context.
  Error prepare(const Target& target, int& ptx_version);
  // How many blocks the card runs at once, for the grid of a persistent kernel. At least 1.
  int resident_blocks(const Target& target, int threads, size_t shared_bytes);
  Error launch(const Target& target, bool is_cooperative, int cluster, int64_t blocks, dim3 threads,
               size_t shared_bytes, void** arguments);
};

template <auto Kernel>
const char* name_of() {
  return __PRETTY_FUNCTION__;
}

template <auto Kernel>
inline Instantiation instantiation{reinterpret_cast<const void*>(Kernel), name_of<Kernel>()};

// `Early` is a programmatic dependent launch. `Cooperative` makes all blocks run at once, so that they may
// wait for each other.
enum class Start { Early, Cooperative };

// Only Hopper has clusters of more than one block.
template <auto Kernel, Start start = Start::Early, class... Arguments>
Error launch_clusters(const Target& target, int cluster, int64_t blocks, dim3 threads, size_t shared_bytes,
                      const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>, "the kernel takes other types");
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  return instantiation<Kernel>.launch(target, start == Start::Cooperative, cluster, blocks, threads,
                                      shared_bytes, pointers);
}

template <auto Kernel, Start start = Start::Early, class... Arguments>
Error launch(const Target& target, int64_t blocks, dim3 threads, size_t shared_bytes,
             const Arguments&... arguments) {
  return launch_clusters<Kernel, start>(target, 1, blocks, threads, shared_bytes, arguments...);
}

template <auto Kernel, Start start = Start::Early, class... Arguments>
Error launch_grid(const Target& target, const Grid& grid, const Arguments&... arguments) {
  return launch<Kernel, start>(target, grid.blocks, dim3(grid.threads[0], grid.threads[1]), grid.shared_bytes,
                               arguments...);
}

// Defines a TCH_OPS_LAUNCHER of csrc/abi as `launcher<T>(params, target)`.
#define TCH_OPS_DEFINE_LAUNCHER(name, Params, launcher)                                \
  extern "C" Error tch_ops_launch_##name(const Params* params, const Target* target) { \
    switch (target->element) {                                                         \
      case ElementType::Float:                                                         \
        return launcher<float>(*params, *target);                                      \
      case ElementType::Double:                                                        \
        return launcher<double>(*params, *target);                                     \
      case ElementType::Half:                                                          \
        return launcher<__half>(*params, *target);                                     \
      case ElementType::BFloat16:                                                      \
        return launcher<__nv_bfloat16>(*params, *target);                              \
    }                                                                                  \
    return no_instantiation();                                                         \
  }

}  // namespace tch_ops
