// im2col along one axis that keeps runs of elements together, and its adjoint, which is a gather too.
//
// Tile:   A thread has one vector of a run: in each tap of one window, or in the adjoint of one slice.
// Loads:  Vectors, with lanes on neighbours. Nothing lies in shared memory.
// Bound:  Memory.
#include "abi/im2col.h"
#include "common/launch.cuh"
#include "common/window.cuh"

namespace tch_ops::im2col {
namespace {

constexpr int kThreads = 256, kAhead = 3;

// `index` counts windows, or in the adjoint slices.
template <class T, int N>
struct Place {
  int index;
  bool exists;
  T *image, *stack;  // in slice 0, and in tap 0 of window 0
  int64_t slice_stride, window_stride;

  __device__ Place(const StackParams& p, int count) {
    uint64_t rest = thread_index();
    auto next = [&](uint64_t base) {
      const uint64_t digit = rest % base;
      return rest /= base, digit;
    };
    const int64_t along = next(p.run / N) * N, inner = next(p.inner);
    index = next(count);
    const int64_t outer = next(p.outer);
    exists = rest < p.samples;
    slice_stride = p.inner * p.run, window_stride = p.outer * slice_stride * p.axis.kernel;
    image = static_cast<T*>(p.image) + (rest * p.outer + outer) * p.axis.size * slice_stride + inner * p.run +
            along;
    stack = static_cast<T*>(p.stack) + rest * p.axis.outputs * window_stride +
            (outer * p.inner + inner) * p.axis.kernel * p.run + along;
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads) void stack_kernel(const __grid_constant__ StackParams p) {
  const Place<T, N> own(p, p.axis.outputs);
  await_previous_kernel();
  if (!own.exists) return;
  T* target = own.stack + own.index * own.window_stride;
#pragma unroll 1
  for (int first = 0; first < p.axis.kernel; first += kAhead) {
    Vector<T, N> values[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const uint32_t slice =
          own.index * p.axis.stride + uint32_t(first + i) * p.axis.dilation - p.axis.padding;
      if (first + i < p.axis.kernel && slice < p.axis.size)
        values[i] = load<N>(own.image + slice * own.slice_stride);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < p.axis.kernel) store_global(target + (first + i) * p.run, values[i]);
    }
  }
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void unstack_kernel(const __grid_constant__ StackParams p,
                                                           Period period) {
  const Place<T, N> own(p, p.axis.size);
  const Meetings taps(own.index, p.axis, period);
  await_previous_kernel();
  if (!own.exists) return;
  const T* source = own.stack + taps.output * own.window_stride + taps.tap * p.run;
  const int64_t hop = period.taps * p.run - period.outputs * own.window_stride;
  Vector<Acc<T>, N> sums{};
#pragma unroll 1
  for (int first = 0; first < taps.count; first += kAhead) {
    Vector<T, N> values[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < taps.count) values[i] = load<N>(source + (first + i) * hop);
    }
#pragma unroll
    for (const auto& vector : values) {
      const auto terms = widen(vector);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += terms[i];
    }
  }
  store_global(own.image + own.index * own.slice_stride, narrow<T>(sums));
}

template <class T>
Error launch_stack(const StackParams& p, const Target& target) {
  return with_vector<T>(p.vector, [&](auto n) {
    const int64_t count = p.is_adjoint ? p.axis.size : p.axis.outputs,
                  blocks = ceil_div(p.samples * p.outer * count * p.inner * (p.run / n()), kThreads);
    return p.is_adjoint ? launch<unstack_kernel<T, n()>>(target, blocks, kThreads, 0, p, Period(p.axis))
                        : launch<stack_kernel<Word<T>, n()>>(target, blocks, kThreads, 0, p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(stack, StackParams, launch_stack)

}  // namespace tch_ops::im2col
