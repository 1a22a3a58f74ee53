// cp.async: copies from global to shared memory that run beside the arithmetic.
#pragma once

#include "ptx/registers.cuh"

namespace tch_ops {

// L2 gives up first what is read for the last time.
enum class Reuse { Likely, Never };

// Copies N aligned elements, or writes zeros without reading unless `present`.
template <int N, Reuse reuse = Reuse::Likely, class T>
__device__ void cp_async(T* shared, const T* global, bool present = true) {
  constexpr int kBytes = N * sizeof(T);
  const uint32_t address = shared_address(shared);
  if constexpr (kBytes > 16) {
    cp_async<N / 2>(shared, global, present);
    cp_async<N / 2>(shared + N / 2, global + N / 2, present);
  } else if constexpr (kBytes == 16 && reuse == Reuse::Never) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address),
                 "l"(global), "r"(present ? 16 : 0), "l"(policy)
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
                 "r"(present ? 16 : 0)
                 : "memory");
  } else if constexpr (kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(global), "n"(kBytes),
                 "r"(present ? kBytes : 0)
                 : "memory");
  } else {
    *shared = present ? *global : T(0.f);
  }
}

// Closes a group of copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until this thread has at most `Pending` groups under way.
template <int Pending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace tch_ops
