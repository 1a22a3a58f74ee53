// TMA: Hopper's copies of boxes between a four-dimensional tensor and shared memory.
#pragma once

#include <cuda.h>

#include "ptx/mbarrier.cuh"

namespace tch_ops {

// Shows this thread's writes of shared memory to TMA and wgmma.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Spares the first copy the wait for its descriptor.
__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Issues a load, whose bytes `barrier` counts. In im2col mode, `tap` is the offset within the window.
__device__ inline void tma_load(uint32_t target, const CUtensorMap* map, bool is_im2col, int4 at, int2 tap,
                                Mbarrier& barrier) {
#define TCH_OPS_LOAD(mode, rest)                                                                          \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global" mode                                      \
               ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6]" rest ";" ::"r"(target), \
               "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),       \
               "h"(uint16_t(tap.x)), "h"(uint16_t(tap.y))                                                 \
               : "memory")
  if (is_im2col) {
    TCH_OPS_LOAD(".im2col", ", {%7, %8}");
  } else {
    TCH_OPS_LOAD("", "");
  }
#undef TCH_OPS_LOAD
}

// Issues a store, as a group of its own.
__device__ inline void tma_store(uint32_t source, const CUtensorMap* map, bool is_im2col, int4 at) {
#define TCH_OPS_STORE(mode)                                                                           \
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta" mode                                      \
               ".bulk_group [%1, {%2, %3, %4, %5}], [%0]; cp.async.bulk.commit_group;" ::"r"(source), \
               "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)                                   \
               : "memory")
  if (is_im2col) {
    TCH_OPS_STORE(".im2col_no_offs");
  } else {
    TCH_OPS_STORE("");
  }
#undef TCH_OPS_STORE
}

// Until all but `Pending` of this thread's stores have read their source.
template <int Pending>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tch_ops
