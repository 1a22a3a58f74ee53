// Hopper's copy engine, which moves boxes of a four-dimensional tensor, and the barriers that it reports to.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"

namespace tch_ops::gemm {

// The driver needs a context to describe a tensor, and one of autograd's threads may not have it yet.
inline Error make_context_current(const Target& target) { return describe(cudaSetDevice(target.device)); }

// A block fills a multiprocessor, and stays for many tiles.
inline int blocks_for(int tiles, const Target& target) {
  int processors = kProcessors;
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, target.device);
  return std::min(tiles, processors);
}

// A tensor as the engine sees it. Without a window, a box is a rectangle of the first two axes. With one, the
// axes are channel, x, y and sample, and a box has a run of the window's positions, for one tap.
struct Boxes {
  void* data;
  uint64_t sizes[4], strides[3];  // the latter in bytes
  int32_t has_window;
  // As (x, y): the first position; the last, counted from the last pixel; and their distance.
  int32_t lower[2], upper[2], steps[2];

  Error encode(CUtensorMap& map, CUtensorMapDataType type, int3 sides) const {
    const uint32_t line = sides.x, lines = sides.y;
    static const auto tiled = find<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    static const auto windowed = find<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    if (!tiled || !windowed) return strdup("the CUDA driver cannot describe tensors");
    const uint32_t box[4] = {line, lines, uint32_t(sides.z), 1}, units[4] = {1, 1, 1, 1},
                   walk[4] = {1, uint32_t(steps[0]), uint32_t(steps[1]), 1};
    auto call = [&](auto function, auto... shape) {
      return function(&map, type, 4, data, sizes, strides, shape..., CU_TENSOR_MAP_INTERLEAVE_NONE,
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    const CUresult result =
        has_window ? call(windowed, lower, upper, line, lines, walk) : call(tiled, box, units);
    return result == CUDA_SUCCESS
               ? nullptr
               : strdup(("the CUDA driver refused a tensor with error " + std::to_string(result)).c_str());
  }

  // Through the runtime, so that nothing links to the driver.
  template <class Function>
  static Function* find(const char* name) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    free(describe(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault)));
#else
    free(describe(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault)));
#endif
    return reinterpret_cast<Function*>(function);
  }
};

struct Barrier {
  uint64_t state;

  __device__ void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The stage whose turn it is, and the parity of its barriers.
struct Ring {
  const int stages;
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Shows this thread's writes of shared memory to the copy engine and the tensor cores.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void load_box(uint32_t target, const CUtensorMap* map, bool has_window, int4 at, int2 tap,
                                Barrier& barrier) {
#define TCH_OPS_LOAD(mode, rest)                                                                          \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global" mode                                      \
               ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6]" rest ";" ::"r"(target), \
               "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),       \
               "h"(uint16_t(tap.x)), "h"(uint16_t(tap.y))                                                 \
               : "memory")
  if (has_window) {
    TCH_OPS_LOAD(".im2col", ", {%7, %8}");
  } else {
    TCH_OPS_LOAD("", "");
  }
#undef TCH_OPS_LOAD
}

__device__ inline void store_box(uint32_t source, const CUtensorMap* map, bool has_window, int4 at) {
#define TCH_OPS_STORE(mode)                                                                           \
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta" mode                                      \
               ".bulk_group [%1, {%2, %3, %4, %5}], [%0]; cp.async.bulk.commit_group;" ::"r"(source), \
               "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)                                   \
               : "memory")
  if (has_window) {
    TCH_OPS_STORE(".im2col_no_offs");
  } else {
    TCH_OPS_STORE("");
  }
#undef TCH_OPS_STORE
}

// Until all but `Pending` of this thread's stores have read their source.
template <int Pending>
__device__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tch_ops::gemm
