// Splits values into two halves by the sign of x, and joins two halves again for the gradient. A thread
// loads, computes and stores one vector, with no shared memory. Memory bounds it.
#include "abi/ncrelu.h"
#include "common/launch.cuh"

namespace tch_ops::ncrelu {

namespace {

constexpr int kThreads = 256;

template <class T, int N, bool Joins>
__global__ void ncrelu_kernel(const __grid_constant__ NcreluParams p) {
  await_previous_kernel();
  const uint64_t index = thread_index() * N, row = index / uint64_t(p.inner);
  if (row >= p.outer) return;
  T *single = static_cast<T*>(p.single) + index, *first = static_cast<T*>(p.halves) + index + row * p.inner;
  const Vector<T, N> stored = load<N>(static_cast<const T*>(p.x) + index);
  const auto x = widen(stored);
  // A NaN passes neither test, and so reaches both halves.
  if constexpr (Joins) {
    auto sum = widen(load<N>(first)), second = widen(load<N>(first + p.inner));
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = (x[i] < 0 ? 0 : sum[i]) + (x[i] >= 0 ? 0 : second[i]);
    store_global(single, narrow<T>(sum));
  } else {
    auto positive = widen(p.single == p.x ? stored : load<N>(single)), negative = positive;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (x[i] < 0) positive[i] = 0;
      if (x[i] >= 0) negative[i] = 0;
    }
    store_global(first, narrow<T>(positive));
    store_global(first + p.inner, narrow<T>(negative));
  }
}

template <class T>
Error launch_ncrelu(const NcreluParams& p, const Target& target) {
  return with_vector<T>(p.vector, [&](auto n) {
    return with_flag(p.joins, [&](auto joins) {
      return launch<ncrelu_kernel<T, n(), joins()>>(target, ceil_div(p.outer * p.inner / n(), kThreads),
                                                    kThreads, 0, p);
    });
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(ncrelu, NcreluParams, launch_ncrelu)

}  // namespace tch_ops::ncrelu
