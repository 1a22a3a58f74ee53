// Moves each channel of an image by its own distance, or a gradient back.
//
// Tile:   A thread has one vector of results. In the tiled NHWC kernel, a block has up to 16 x 16 pixels of
//         128 bytes.
// Loads:  Single elements through L1; or all threads stage the tile and its halo by cp.async.
// Shared: Only that tile.
// Bound:  Memory, or for single elements of NHWC the sectors that each load wastes.
#include "abi/shift.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/shift.cuh"

namespace tch_ops::shift {

namespace {

constexpr int kThreads = 256;

// From a pixel to the one that it reads.
__device__ int2 distance_of(const MoveParams& p, int64_t channel) {
  const auto [x, y] = shift_of(p.distances, channel, p.height, p.width);
  return p.is_adjoint ? int2{-x, -y} : int2{x, y};
}

__device__ bool is_inside(const MoveParams& p, int y, int x) {
  return unsigned(y) < unsigned(p.height) && unsigned(x) < unsigned(p.width);
}

__device__ bool is_inner(const MoveParams& p, int y, int x) {
  return y >= p.border_y && y < p.height - p.border_y && x >= p.border_x && x < p.width - p.border_x;
}

// One result, from `read(dy, dx)`. The gradient of a border pixel comes from itself and from an inner one.
template <class T, bool KeepsBorder, class Read>
__device__ __forceinline__ T shifted(const MoveParams& p, int y, int x, int2 d, Read&& read) {
  if constexpr (KeepsBorder) {
    if (p.is_adjoint)
      return T((is_inner(p, y, x) ? 0 : widen(read(0, 0))) +
               (is_inner(p, y + d.y, x + d.x) ? widen(read(d.y, d.x)) : 0));
    if (!is_inner(p, y, x)) return read(0, 0);
  }
  return is_inside(p, y + d.y, x + d.x) ? read(d.y, d.x) : T(0.f);
}

// A thread has N neighbours in a plane, or one element of a channels-last tensor.
template <class T, int N, bool KeepsBorder>
__global__ __launch_bounds__(kThreads) void shift_kernel(const __grid_constant__ MoveParams p) {
  await_previous_kernel();
  DigitsOf<uint64_t> index{thread_index()};
  auto next = [&](const Divisor& base) -> int {
    if (index.rest >> 31) return index.next(base.divisor);
    uint32_t rest = index.rest;
    const int digit = base.divmod(rest);
    return index.rest = rest, digit;
  };
  int channel = p.is_nhwc ? next(p.by_channels) : 0;
  uint32_t within = next(p.by_vectors) * N;
  int x = p.by_columns.divmod(within), y = within + next(p.by_runs);
  if (!p.is_nhwc) channel = next(p.by_channels);
  if (index.rest >= p.batch) return;
  const int2 d = distance_of(p, channel);
  const T* own = static_cast<const T*>(p.source) + thread_index() * N;
  const int64_t column = N == 1 && p.is_nhwc ? p.channels : 1;
  Vector<T, N> results;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    results[i] = shifted<T, KeepsBorder>(
        p, y, x, d, [&](int dy, int dx) { return own[(int64_t(dy) * p.width + dx + i) * column]; });
    if (++x == p.width) x = 0, ++y;
  }
  store(static_cast<T*>(p.target) + thread_index() * N, results);
}

// Channels-last, where a pixel's channels come from different pixels. A block stages 128 bytes of each pixel
// of a tile, with the halo that those channels need, and a lane then picks one word's channels. Far ones are
// read directly.
constexpr int kMaxHalo = 2;

template <class T, bool KeepsBorder>
__global__ __launch_bounds__(kThreads) void shift_tiles_kernel(const __grid_constant__ MoveParams p) {
  const int rows = p.tile_rows, columns = p.tile_columns;
  constexpr int kLine = 128 / sizeof(T), kVector = 16 / sizeof(T), kOwn = 4 / sizeof(T);
  await_previous_kernel();
  Digits block{blockIdx.x};
  const int first = block.next(ceil_div(p.channels, kLine)) * kLine,
            channel = first + threadIdx.x % 32 * kOwn;
  const int left = block.next(ceil_div(p.width, columns)) * columns,
            top = block.next(ceil_div(p.height, rows)) * rows;
  const int64_t image = int64_t(block.rest) * p.height * p.width * p.channels;
  auto offset = [&](int y, int x) { return image + (int64_t(y) * p.width + x) * p.channels; };
  const T* source = static_cast<const T*>(p.source);
  int2 d[kOwn];
  int reach = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    d[i] = distance_of(p, min(channel + i, p.channels - 1));
    reach = max(reach, max(abs(d[i].x), abs(d[i].y)));
  }
  reach = __reduce_max_sync(kAllLanes, reach);
  const int halo = min(reach, kMaxHalo), pitch = columns + 2 * halo;

  T* staged = reinterpret_cast<T*>(dynamic_shared);
  const Divisor by_pitch = Divisor::of_small(pitch);
  for (uint32_t pixel = threadIdx.x / 8; pixel < (rows + 2 * halo) * pitch; pixel += kThreads / 8) {
    uint32_t row = pixel;
    const int x = left - halo + by_pitch.divmod(row), y = top - halo + row,
              within = threadIdx.x % 8 * kVector;
    cp_async<kVector>(staged + pixel * kLine + within, source + offset(y, x) + first + within,
                      is_inside(p, y, x) && first + within < p.channels);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  if (channel >= p.channels) return;

  const int count = min(columns, p.width - left);
  for (int row = threadIdx.x / 32; row < min(rows, p.height - top); row += kThreads / 32) {
    const T* line = staged + ((row + halo) * pitch + halo) * kLine + channel - first;
    T* target = static_cast<T*>(p.target) + offset(top + row, left) + channel;
    auto run = [&](auto&& value) {
#pragma unroll 4
      for (int column = 0; column < count; ++column) {
        Vector<T, kOwn> results;
#pragma unroll
        for (int i = 0; i < kOwn; ++i) results[i] = value(column, i);
        store(target + int64_t(column) * p.channels, results);
      }
    };
    auto near = [&](int column, int i, int dy, int dx) {
      return line[(dy * pitch + dx + column) * kLine + i];
    };
    if (!KeepsBorder && reach == halo) {
      run([&](int column, int i) { return near(column, i, d[i].y, d[i].x); });
    } else {
      run([&](int column, int i) {
        return shifted<T, KeepsBorder>(p, top + row, left + column, d[i], [&](int dy, int dx) {
          return max(abs(dy), abs(dx)) <= halo
                     ? near(column, i, dy, dx)
                     : source[offset(top + row + dy, left + column + dx) + channel + i];
        });
      });
    }
  }
}

template <class T, int N, bool KeepsBorder>
Error launch_runs(const MoveParams& p, const Target& target) {
  const int64_t threads = p.batch * p.channels * p.height * p.width / N;
  return launch<shift_kernel<T, N, KeepsBorder>>(target, ceil_div(threads, kThreads), kThreads, 0, p);
}

template <class T, bool KeepsBorder>
Error launch_kernel(const MoveParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    constexpr int kVector = 16 / sizeof(T);
    if (p.tile_rows > 0) {
      const int64_t blocks = p.batch * ceil_div(p.height, p.tile_rows) * ceil_div(p.width, p.tile_columns) *
                             ceil_div(p.channels, 8 * kVector);
      const int shared = (p.tile_rows + 2 * kMaxHalo) * (p.tile_columns + 2 * kMaxHalo) * 128;
      return launch<shift_tiles_kernel<T, KeepsBorder>>(target, blocks, kThreads, shared, p);
    }
  }
  return with_vector<T>(p.vector, [&](auto n) { return launch_runs<T, n(), KeepsBorder>(p, target); });
}

template <class T>
Error launch_move(const MoveParams& p, const Target& target) {
  return with_flag(p.border_y || p.border_x,
                   [&](auto keeps_border) { return launch_kernel<T, keeps_border()>(p, target); });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(shift_move, MoveParams, launch_move)

}  // namespace tch_ops::shift
