// im2col.
//
// Tile:   A thread has one vector of outputs, for all taps that read one row of the image.
// Loads:  Single elements, through L1. Nothing lies in shared memory.
// Bound:  The stores, which are the kernel's size times the loads.
#include "abi/im2col.h"
#include "common/launch.cuh"

namespace tch_ops::im2col {

namespace {

constexpr int kThreads = 256;

// A thread gathers N values of one image row, and stores them everywhere that they are needed.
template <class T, int N>
__global__ void im2col_kernel(const __grid_constant__ Im2colParams p) {
  await_previous_kernel();
  DigitsOf<uint64_t> index{thread_index()};
  const int column = index.next(p.x.outputs / N) * N, row = index.next(p.rows), phase = index.next(p.phases);
  if (index.rest >= p.planes) return;

  const int first = max(0, row - p.y.outputs + 1), last = min(row, (p.y.kernel - 1 - phase) / p.phases);
  if (first > last) return;
  const int y = row * p.y.stride + phase * p.y.dilation - p.y.padding;
  const unsigned width = unsigned(y) < unsigned(p.y.size) ? p.x.size : 0;
  const T* source = settled(static_cast<const T*>(p.image) + (int64_t(index.rest) * p.y.size + y) * p.x.size);
  // A load that goes to memory would wait behind all the stores, so later threads' pixels are called into L2.
  if (width && index.rest + p.planes_ahead < p.planes)
    prefetch(source + int64_t(p.planes_ahead) * p.y.size * p.x.size + min(column * p.x.stride, p.x.size - 1));
  const int64_t tap_size = int64_t(p.y.outputs) * p.x.outputs;
  const int64_t hop = int64_t(p.phases) * p.x.kernel * tap_size - p.x.outputs;
  T* target = static_cast<T*>(p.columns) + (index.rest * p.y.kernel + phase) * p.x.kernel * tap_size +
              int64_t(row) * p.x.outputs + column + first * hop;
#pragma unroll 1
  for (int kx = 0; kx < p.x.kernel; ++kx, target += tap_size) {
    Vector<T, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const unsigned x = (column + i) * p.x.stride + kx * p.x.dilation - p.x.padding;
      values[i] = x < width ? source[x] : T(0);
    }
    T* copy = target;
#pragma unroll 1
    for (int ky = first; ky <= last; ++ky, copy += hop) store_streaming(copy, values);
  }
}

template <class T>
Error launch_im2col(const Im2colParams& p, const Target& target) {
  return with_vector<Word<T>>(p.vector, [&](auto n) {
    const int64_t threads = p.planes * p.phases * p.rows * (p.x.outputs / n());
    return launch<im2col_kernel<Word<T>, n()>>(target, ceil_div(threads, kThreads), kThreads, 0, p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(im2col, Im2colParams, launch_im2col)

}  // namespace tch_ops::im2col
