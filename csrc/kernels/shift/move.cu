// Moves each channel of an image by its own distance, or a gradient back. With a stride, only every so-manyth
// pixel of the moved image is kept.
//
// Tile:   A thread has one vector of results. In the tiled NHWC kernel, a block has up to 16 x 16 pixels of
//         128 bytes.
// Loads:  Single elements through L1; or all threads stage the tile and its halo by cp.async.
// Shared: Only that tile.
// Bound:  Memory in f32, and the instructions for each element in halves. For single elements of NHWC, the
//         sectors that each load wastes.
#include "abi/shift.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/shift.cuh"

namespace tch_ops::shift {

namespace {

constexpr int kThreads = 256;

enum Form { kPlain, kBordered, kStrided };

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

// Whether the source has this pixel of the whole image, and where in its plane.
template <Form form>
__device__ bool find(const MoveParams& p, uint32_t y, uint32_t x, int64_t& pixel) {
  bool exists = is_inside(p, y, x);
  if (form == kStrided) exists &= (p.source.spacing_y.divmod(y) | p.source.spacing_x.divmod(x)) == 0;
  pixel = int64_t(int(y)) * p.source.width.divisor + int(x);
  return exists;
}

template <class T, Form form>
__device__ T pixel_or_zero(const MoveParams& p, const T* plane, int64_t spacing, int y, int x) {
  int64_t pixel;
  return find<form>(p, y, x, pixel) ? plane[pixel * spacing] : T(0.f);
}

// One result, from `read(dy, dx)`. The gradient of a border pixel comes from itself and from an inner one.
template <class T, Form form, class Read>
__device__ __forceinline__ T shifted(const MoveParams& p, int y, int x, int2 d, Read&& read) {
  if constexpr (form == kBordered) {
    if (p.is_adjoint)
      return T((is_inner(p, y, x) ? 0 : widen(read(0, 0))) +
               (is_inner(p, y + d.y, x + d.x) ? widen(read(d.y, d.x)) : 0));
    if (!is_inner(p, y, x)) return read(0, 0);
  }
  return is_inside(p, y + d.y, x + d.x) ? read(d.y, d.x) : T(0.f);
}

// A thread has N neighbours of a sample, or one element of a channels-last tensor.
template <class T, int N, Form form>
__global__ __launch_bounds__(kThreads) void shift_kernel(const __grid_constant__ MoveParams p) {
  DigitsOf<uint64_t> index{thread_index() * N};
  auto next = [&](const Divisor& base) -> int {
    if (index.rest >> 31) return index.next(base.divisor);
    uint32_t rest = index.rest;
    const int digit = base.divmod(rest);
    return index.rest = rest, digit;
  };
  const bool is_nhwc = N == 1 && p.is_nhwc;
  const int height = p.target.height.divisor, width = p.target.width.divisor, channels = p.channels.divisor;
  int channel = is_nhwc ? next(p.channels) : 0, x = next(p.target.width), y = next(p.target.height);
  if (!is_nhwc) channel = next(p.channels);
  await_previous_kernel();
  if (index.rest >= p.batch) return;
  int2 d = distance_of(p, channel);
  const int64_t spacing = is_nhwc ? channels : 1, plane_size = p.source.pixels();
  const T* source = static_cast<const T*>(p.source.data);
  Vector<T, N> results;
  auto run = [&](bool leaves_plane) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (form == kStrided) {
        const T* plane = source + index.rest * channels * plane_size + channel * (is_nhwc ? 1 : plane_size);
        results[i] = pixel_or_zero<T, form>(p, plane, spacing, y * p.target.spacing_y.divisor + d.y,
                                            x * p.target.spacing_x.divisor + d.x);
      } else {
        const T* own = source + thread_index() * N;
        results[i] = shifted<T, form>(
            p, y, x, d, [&](int dy, int dx) { return own[(int64_t(dy) * width + dx + i) * spacing]; });
      }
      if (++x == width) x = 0, ++y;
      if (leaves_plane && i + 1 < N && y == height) y = 0, d = distance_of(p, ++channel);
    }
  };
  N > 1 && int64_t(height - y) * width - x < N ? run(true) : run(false);
  store(static_cast<T*>(p.target.data) + thread_index() * N, results);
}

// Channels-last, where a pixel's channels come from different pixels. A block stages 128 bytes of each pixel
// of a tile, with the halo that those channels need, and a lane then picks one word's channels. Far ones are
// read directly.
template <class T, Form form>
__global__ __launch_bounds__(kThreads) void shift_tiles_kernel(const __grid_constant__ MoveParams p) {
  constexpr int kLine = 128 / sizeof(T), kOwn = 4 / sizeof(T);
  const int rows = p.tile_rows, columns = p.tile_columns, channels = p.channels.divisor;
  const int height = p.target.height.divisor, width = p.target.width.divisor;
  const int down = form == kStrided ? p.target.spacing_y.divisor : 1,
            across = form == kStrided ? p.target.spacing_x.divisor : 1;
  Digits block{blockIdx.x};
  const int first = block.next(ceil_div(channels, kLine)) * kLine, channel = first + threadIdx.x % 32 * kOwn;
  const int left = block.next(ceil_div(width, columns)) * columns,
            top = block.next(ceil_div(height, rows)) * rows;
  const T* source = settled(static_cast<const T*>(p.source.data) + block.rest * p.source.pixels() * channels);
  await_previous_kernel();
  int2 d[kOwn];
  int reach = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    d[i] = distance_of(p, min(channel + i, channels - 1));
    reach = max(reach, max(abs(d[i].x), abs(d[i].y)));
  }
  reach = __reduce_max_sync(kAllLanes, reach);
  const int halo = min(reach, kMoveHalo), pitch = (columns - 1) * across + 1 + 2 * halo;

  T* staged = reinterpret_cast<T*>(dynamic_shared);
  // A thread keeps to a column, whose address then takes one addition for each row.
  auto stage = [&](auto n) {
    constexpr int kLanes = kLine / n();
    const int within = threadIdx.x % kLanes * n(), cells = (rows - 1) * down + 1 + 2 * halo;
    const int64_t row_size = int64_t(p.source.width.divisor) * channels;
    const uint32_t spacing = form == kStrided ? p.source.spacing_y.divisor : 1, upper = top * down - halo;
#pragma unroll 1
    for (int column = threadIdx.x / kLanes; column < pitch; column += kThreads / kLanes) {
      int64_t pixel;
      const bool exists = find<form>(p, 0, left * across - halo + column, pixel) && first + within < channels;
      // The source's first row from `upper` on, and where that lies in the whole image.
      const uint32_t row = p.source.spacing_y.quotient(max(int(upper), 0) + spacing - 1);
      uint32_t next = row * spacing;
      const T* from = source + row * row_size + pixel * channels + first + within;
      T* cell = staged + column * kLine + within;
#pragma unroll 2
      for (uint32_t y = upper; y != upper + cells; ++y, cell += pitch * kLine) {
        cp_async<n()>(cell, from, exists && y == next && y < p.height);
        if (y == next) next += spacing, from += row_size;
      }
    }
  };
  p.vector * sizeof(T) == 16 ? stage(Int<kLine / 8>()) : stage(Int<kLine / 16>());
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  if (channel >= channels) return;

  const int count = min(columns, width - left);
  for (int row = threadIdx.x / 32; row < min(rows, height - top); row += kThreads / 32) {
    const T* line = staged + ((row * down + halo) * pitch + halo) * kLine + channel - first;
    T* target = settled(static_cast<T*>(p.target.data) +
                        ((int64_t(block.rest) * height + top + row) * width + left) * channels + channel);
    auto run = [&](auto&& value) {
#pragma unroll 4
      for (int column = 0; column < count; ++column, target += channels) {
        Vector<T, kOwn> results;
#pragma unroll
        for (int i = 0; i < kOwn; ++i) results[i] = value(column, i);
        store(target, results);
      }
    };
    auto near = [&](int column, int i, int dy, int dx) {
      return line[(dy * pitch + dx + column * across) * kLine + i];
    };
    if (form != kBordered && reach == halo) {
      run([&](int column, int i) { return near(column, i, d[i].y, d[i].x); });
    } else {
      run([&](int column, int i) {
        const int y = (top + row) * down, x = (left + column) * across;
        return shifted<T, form>(p, y, x, d[i], [&](int dy, int dx) {
          return max(abs(dy), abs(dx)) <= halo
                     ? near(column, i, dy, dx)
                     : pixel_or_zero<T, form>(p, source + channel + i, channels, y + dy, x + dx);
        });
      });
    }
  }
}

template <class T, Form form>
Error launch_form(const MoveParams& p, const Target& target) {
  const int64_t height = p.target.height.divisor, width = p.target.width.divisor,
                channels = p.channels.divisor;
  if constexpr (sizeof(T) < 8) {
    if (p.tile_rows > 0) {
      const int64_t blocks = p.batch * ceil_div(height, p.tile_rows) * ceil_div(width, p.tile_columns) *
                             ceil_div(channels * sizeof(T), 128);
      auto side = [](int count, const Divisor& spacing) {
        return (count - 1) * spacing.divisor + 1 + 2 * kMoveHalo;
      };
      const int shared =
          side(p.tile_rows, p.target.spacing_y) * side(p.tile_columns, p.target.spacing_x) * 128;
      return launch<shift_tiles_kernel<T, form>>(target, blocks, kThreads, shared, p);
    }
  }
  return with_vector<T>(p.vector, [&](auto n) {
    return launch<shift_kernel<T, n(), form>>(
        target, ceil_div(p.batch * channels * height * width / n(), kThreads), kThreads, 0, p);
  });
}

template <class T>
Error launch_move(const MoveParams& p, const Target& target) {
  const bool is_strided = p.source.is_strided() || p.target.is_strided();
  if (p.border_y || p.border_x) return is_strided ? no_instantiation() : launch_form<T, kBordered>(p, target);
  return is_strided ? launch_form<Word<T>, kStrided>(p, target) : launch_form<Word<T>, kPlain>(p, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(shift_move, MoveParams, launch_move)

}  // namespace tch_ops::shift
