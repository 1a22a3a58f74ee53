// Hopper's clusters: neighbouring blocks that run together, and reach each other's shared memory.
#pragma once

#include "ptx/registers.cuh"

namespace tch_ops {

// A barrier for the cluster's threads that have not ended.
__device__ inline void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// mapa: the same place in the shared memory of the block with this rank.
template <class T>
__device__ T* in_block(T* pointer, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
#endif
  return pointer;
}

}  // namespace tch_ops
