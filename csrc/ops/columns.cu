// im2col, and its adjoint col2im as a gather.
#include "common/launch.cuh"
#include "common/window.cuh"

namespace tch_ops::columns {

// The image is [plane][row][column], and the columns are [plane][ky][kx][output row][output column].
struct Params {
  void *image, *columns;
  int64_t planes;
  Axis y, x;
};

namespace {

constexpr int kThreads = 128;

// Rows of the kernel that lie `phases` apart read the same image rows, one output row later each.
// A *phase* is such a set; without sharing, each row of the kernel is its own.
struct Sharing {
  int phases, rows;
};

// A thread gathers N values of one image row, and stores them everywhere that they are needed.
template <class T, int N>
__global__ void im2col_kernel(const __grid_constant__ Params p, Sharing sharing, int planes_ahead) {
  await_previous_kernel();
  DigitsOf<uint64_t> index{thread_index()};
  const int column = index.next(p.x.outputs / N) * N, row = index.next(sharing.rows),
            phase = index.next(sharing.phases);
  if (index.rest >= p.planes) return;

  const int first = max(0, row - p.y.outputs + 1), last = min(row, (p.y.kernel - 1 - phase) / sharing.phases);
  if (first > last) return;
  const int y = row * p.y.stride + phase * p.y.dilation - p.y.padding;
  const unsigned width = unsigned(y) < unsigned(p.y.size) ? p.x.size : 0;
  const T* source = settled(static_cast<const T*>(p.image) + (int64_t(index.rest) * p.y.size + y) * p.x.size);
  // A load that goes to memory would wait behind all the stores, so later threads' pixels are called into L2.
  if (width && index.rest + planes_ahead < p.planes)
    prefetch(source + int64_t(planes_ahead) * p.y.size * p.x.size + min(column * p.x.stride, p.x.size - 1));
  const int64_t tap_size = int64_t(p.y.outputs) * p.x.outputs;
  const int64_t hop = int64_t(sharing.phases) * p.x.kernel * tap_size - p.x.outputs;
  T* target = static_cast<T*>(p.columns) + (index.rest * p.y.kernel + phase) * p.x.kernel * tap_size +
              int64_t(row) * p.x.outputs + column + first * hop;
#pragma unroll 1
  for (int kx = 0; kx < p.x.kernel; ++kx, target += tap_size) {
    Pack<T, N> values;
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
Error launch_im2col(const Params& p, const Target& target) {
  const int step = p.y.dilation == 1 ? std::min(p.y.stride, p.y.kernel) : p.y.kernel;
  const Sharing sharing{step, p.y.outputs + (p.y.kernel - 1) / step};
  // About one and a half waves of threads.
  const int planes_ahead = ceil_div(int64_t(kProcessors) * 3072 * 16,
                                    int64_t(sharing.phases) * sharing.rows * p.x.outputs * sizeof(T));
  return with_widest_pack<Word<T>>(alignment_of<T>({p.columns}, p.x.outputs), [&](auto n) {
    int64_t threads = p.planes * sharing.phases * sharing.rows * (p.x.outputs / n());
    return launch<im2col_kernel<Word<T>, n()>>(target, ceil_div(threads, 2 * kThreads), 2 * kThreads, 0, p,
                                               sharing, planes_ahead);
  });
}

// A thread has one pixel in each of several planes, which share its index arithmetic.
// It loads `Rows` x `Columns` taps of each before it adds the first.
template <class T, int Planes, int Rows, int Columns>
__global__ __launch_bounds__(kThreads) void col2im_kernel(const __grid_constant__ Params p, Period down,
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
Error launch_taps(const Params& p, const Target& target) {
  int64_t threads = ceil_div(p.planes, Planes) * p.y.size * p.x.size;
  return launch<col2im_kernel<T, Planes, Rows, Columns>>(target, ceil_div(threads, kThreads), kThreads, 0, p,
                                                         Period(p.y), Period(p.x));
}

template <class T>
Error launch_col2im(const Params& p, const Target& target) {
  const bool is_small = ceil_div(p.x.kernel, Period(p.x).taps) <= 3;
  return is_small ? launch_taps<T, 4, 3, 3>(p, target)
                  : launch_taps<T, sizeof(T) == 2 ? 8 : 4, 1, 4>(p, target);
}

}  // namespace

TCH_OPS_KERNEL(im2col, Params, launch_im2col)
TCH_OPS_KERNEL(col2im, Params, launch_col2im)

}  // namespace tch_ops::columns
