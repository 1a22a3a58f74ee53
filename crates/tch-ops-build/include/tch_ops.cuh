// What a crate's own .cu files get from tch-ops. docs/cuda-files.md is the guide.
//
// A launcher is a function `void name(const Params&, const tch_ops::Call&)`, declared in a .h file beside
// its struct. Rust calls it with the device set. To fail, throw a std::exception: Rust gets its message.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace tch_ops {
// Keeps these names apart from those of the library's own kernels.
inline namespace v1 {

// libtorch's numbers for the types.
enum class Element : int32_t {
  Uint8,
  Int8,
  Int16,
  Int32,
  Int64,
  Half,
  Float,
  Double,
  Bool = 11,
  BFloat16 = 15
};

// What a launcher is told besides its parameters.
struct Call {
  cudaStream_t stream;  // libtorch's current one: all work goes there
  Element element;      // the type of the tensor that Rust passed

  // Memory from libtorch's allocator, for the work that this launcher starts. A graph can capture its use.
  template <class T = char>
  T* scratch(size_t count) const {
    void* memory = allocate_(owner_, count, sizeof(T));
    if (!memory) throw std::runtime_error("no scratch memory");
    return static_cast<T*>(memory);
  }

  void* (*allocate_)(void* owner, size_t count, size_t size);
  void* owner_;
};

// The type to compute in: float for the halves.
template <class T>
using Accumulator =
    std::conditional_t<std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>, float, T>;

// Throws a CUDA error, such as one that CUB returns.
inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

namespace detail {
constexpr Element element_of(uint8_t*) { return Element::Uint8; }
constexpr Element element_of(int8_t*) { return Element::Int8; }
constexpr Element element_of(int16_t*) { return Element::Int16; }
constexpr Element element_of(int32_t*) { return Element::Int32; }
constexpr Element element_of(int64_t*) { return Element::Int64; }
constexpr Element element_of(__half*) { return Element::Half; }
constexpr Element element_of(float*) { return Element::Float; }
constexpr Element element_of(double*) { return Element::Double; }
constexpr Element element_of(bool*) { return Element::Bool; }
constexpr Element element_of(__nv_bfloat16*) { return Element::BFloat16; }
}  // namespace detail

// Calls `body(T())` for the call's type. That must be one of `Types`, or by default a floating one.
template <class... Types, class Body>
void dispatch(const Call& call, Body&& body) {
  if constexpr (sizeof...(Types) == 0) {
    dispatch<float, double, __half, __nv_bfloat16>(call, body);
  } else if (!((call.element == detail::element_of(static_cast<Types*>(nullptr)) && (body(Types()), true)) ||
               ...)) {
    throw std::invalid_argument("there is no kernel for this type");
  }
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;

  // Blocks of 256 threads, with at least `count` threads in all.
  static Grid covering(int64_t count) {
    if (count < 0 || count / 256 >= INT32_MAX)
      throw std::length_error("one launch cannot have so many threads");
    return {dim3((count + 255) / 256), dim3(256)};
  }
};

// A thread's number in such a grid.
__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Launches on the call's stream, with up to all of the card's shared memory. No blocks means no launch.
template <class... Parameters, class... Arguments>
void launch(const Call& call, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (!grid.blocks.x || !grid.blocks.y || !grid.blocks.z) return;
  if (grid.shared_bytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)));
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, call.stream>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace v1
}  // namespace tch_ops
