// col2im, as a gather, so that it needs no atomics.
//
// Tile:   A thread has one pixel in four or eight planes.
// Loads:  Single elements, with lanes on neighbours. Nothing lies in shared memory.
// Bound:  Memory in f32, and the load instructions in halves.
#include "abi/im2col.h"
#include "common/launch.cuh"
#include "common/window.cuh"

namespace tch_ops::im2col {

namespace {

constexpr int kThreads = 128;

// A thread has one pixel in each of several planes, which share its index arithmetic.
// It loads `Rows` x `Columns` taps of each before it adds the first.
template <class T, int Planes, int Rows, int Columns>
__global__ __launch_bounds__(kThreads) void col2im_kernel(const __grid_constant__ Col2imParams p, Period down,
                                                          Period across) {
  await_previous_kernel();
  DigitsOf<uint64_t> index{thread_index()};
  const int x = index.next(p.x.size), y = index.next(p.y.size);
  const int64_t plane = index.rest * Planes;
  if (plane >= p.planes) return;
  const int planes = min(p.planes - plane, int64_t(Planes));
  const Meetings rows(y, p.y, down), columns(x, p.x, across);
  const int64_t tap_size = int64_t(p.y.outputs) * p.x.outputs,
                plane_size = tap_size * p.y.kernel * p.x.kernel;
  const int64_t row_hop = int64_t(down.taps) * p.x.kernel * tap_size - int64_t(down.outputs) * p.x.outputs;
  const int64_t column_hop = across.taps * tap_size - across.outputs;
  const T* first = static_cast<const T*>(p.columns) + plane * plane_size +
                   (int64_t(rows.tap) * p.x.kernel + columns.tap) * tap_size +
                   int64_t(rows.output) * p.x.outputs + columns.output;

  Acc<T> sums[Planes] = {};
#pragma unroll 1
  for (int r = 0; r < rows.count; r += Rows) {
#pragma unroll 1
    for (int c = 0; c < columns.count; c += Columns) {
      T values[Rows * Columns][Planes];
#pragma unroll
      for (int i = 0; i < Rows * Columns; ++i) {
        const T* source = settled(first + (r + i / Columns) * row_hop + (c + i % Columns) * column_hop);
        const bool present = r + i / Columns < rows.count && c + i % Columns < columns.count;
        // Planes past the last read the first again.
#pragma unroll
        for (int k = 0; k < Planes; ++k)
          values[i][k] = present ? source[k < planes ? k * plane_size : 0] : T(0.f);
      }
#pragma unroll
      for (int i = 0; i < Rows * Columns * Planes; ++i)
        sums[i % Planes] += widen(values[i / Planes][i % Planes]);
    }
  }
  T* target = static_cast<T*>(p.image) + (plane * p.y.size + y) * p.x.size + x;
#pragma unroll
  for (int k = 0; k < Planes; ++k) {
    if (k < planes) target[int64_t(p.y.size) * p.x.size * k] = T(sums[k]);
  }
}

template <class T, int Planes, int Rows, int Columns>
Error launch_taps(const Col2imParams& p, const Target& target) {
  int64_t threads = ceil_div(p.planes, Planes) * p.y.size * p.x.size;
  return launch<col2im_kernel<T, Planes, Rows, Columns>>(target, ceil_div(threads, kThreads), kThreads, 0, p,
                                                         Period(p.y), Period(p.x));
}

template <class T>
Error launch_col2im(const Col2imParams& p, const Target& target) {
  if (p.tap_rows == 3 && p.tap_columns == 3) return launch_taps<T, 4, 3, 3>(p, target);
  if (p.tap_rows == 1 && p.tap_columns == 4) return launch_taps<T, sizeof(T) == 2 ? 8 : 4, 1, 4>(p, target);
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(col2im, Col2imParams, launch_col2im)

}  // namespace tch_ops::im2col
