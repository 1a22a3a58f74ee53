// mbarrier: barriers in shared memory that count arrivals, and the bytes of TMA loads.
#pragma once

#include "ptx/registers.cuh"

namespace tch_ops {

struct Mbarrier {
  uint64_t state;

  // A phase ends after `count` arrivals, and once the expected bytes have come.
  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Until the phase of this parity has ended.
  __device__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};

// A place in a ring of stages. The phase flips with each round.
struct Pipeline {
  const int stages;
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

}  // namespace tch_ops
