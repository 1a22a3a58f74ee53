// All four scans in one launch. Those of one plane run side by side, so that L2 serves most reads of x.
//
// Tile:   32 rows of 128 bytes, or of 32 elements if they are unaligned. A warp passes through its strip's
//         tiles.
// Loads:  Each warp its own, by cp.async, two tiles ahead.
// Math:   A lane carries one line, or in a vertical strip of halves two.
// Shared: Up to three stages for each warp.
// Bound:  The stores, which are four times the input.
#include "kernels/irnn/strips.cuh"

namespace tch_ops::irnn {

namespace {

constexpr int kStages = kForwardStages;

// Unaligned rows share their sectors with other tiles, so they must wait in L2 for the rest.
template <int N, class T, int Count>
__device__ void store_result(T* place, const Vector<T, Count>& values) {
  N > 1 ? store_streaming(place, values) : store(place, values);
}

template <class T, int N, bool Vertical, bool Reverse>
__device__ __forceinline__ void scan_strip(const Shape& s, int strip, const T* x, T* output, Acc<T> weight,
                                           Acc<T> bias, T* tiles) {
  using G = Tiling<T, N>;
  constexpr int kVector = Vertical ? G::kChains : N;
  const int steps = G::strips(s, !Vertical);
  auto tile_at = [&](int step) { return Tile<T, N>(s, Vertical, Reverse, strip, step); };
  auto stage_at = [&](unsigned step) { return tiles + step % kStages * G::tile_size(s); };

  Acc<T> carried[G::kChains] = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step + kStages - 1 < steps) tile_at(step + kStages - 1).fetch(stage_at(step + kStages - 1), x);
    cp_async_commit();
    if (step < 0) continue;
    cp_async_wait<kStages - 1>();
    __syncwarp();
    const auto tile = tile_at(step);
    T* stage = stage_at(step);
    tile.template scan<Vertical, Reverse>([&](int row, int column) {
      T* place = stage + row * G::kPitch + column;
      auto values = widen(load<kVector>(place));
#pragma unroll
      for (int k = 0; k < kVector; ++k) {
        const int i = Reverse ? kVector - 1 - k : k;
        values[i] = relu(carried[Vertical ? i : 0] + values[i]);
        carried[Vertical ? i : 0] = weight * values[i] + bias;
      }
      if constexpr (Vertical) {
        store_result<N>(output + tile.start + column + int64_t(row) * s.width, narrow<T>(values));
      } else {
        store(place, narrow<T>(values));
      }
    });
    __syncwarp();
    if constexpr (!Vertical) {
      tile.for_vectors(
          [&](int, int inside, int64_t place) { store_result<N>(output + place, load<N>(stage + inside)); });
    }
  }
}

template <class T, int N>
__global__ __launch_bounds__(kWarps * 32) void forward_kernel(const __grid_constant__ ForwardParams p) {
  using G = Tiling<T, N>;
  await_previous_kernel();
  const Shape& s = p.shape;
  const int warp = threadIdx.x / 32, across = G::strips(s, true), down = G::strips(s, false);
  DigitsOf<uint64_t> task{uint64_t(blockIdx.x) * (blockDim.x / 32) + warp};
  const int strip = task.next(across + down), half = task.next(2), channel = task.next(s.channels);
  if (task.rest >= s.batch) return;
  const int direction = 2 * half + (strip >= across);
  const int64_t parameter = int64_t(direction) * s.channels + channel;
  const Acc<T> weight = widen(static_cast<const T*>(p.weight)[parameter]),
               bias = widen(static_cast<const T*>(p.bias)[parameter]);
  const T* x = static_cast<const T*>(p.x) + (task.rest * s.channels + channel) * s.plane_size();
  T* output = static_cast<T*>(p.output) + s.output_plane(task.rest, direction, channel);
  T* tiles = reinterpret_cast<T*>(dynamic_shared) + warp * p.scan.stages * G::tile_size(s);
  switch (direction) {
    case kUp:
      return scan_strip<T, N, true, true>(s, strip, x, output, weight, bias, tiles);
    case kDown:
      return scan_strip<T, N, true, false>(s, strip, x, output, weight, bias, tiles);
    case kRight:
      return scan_strip<T, N, false, false>(s, strip - across, x, output, weight, bias, tiles);
    case kLeft:
      return scan_strip<T, N, false, true>(s, strip - across, x, output, weight, bias, tiles);
  }
}

template <class T>
Error launch_forward(const ForwardParams& p, const Target& target) {
  const Shape& s = p.shape;
  return with_scan_vector<T>(p.vector, [&](auto n) {
    using G = Tiling<T, n()>;
    const int64_t strips = s.batch * s.channels * 2 * (G::strips(s, true) + G::strips(s, false));
    return launch<forward_kernel<T, n()>>(target, ceil_div(strips, p.scan.warps), p.scan.warps * 32,
                                          shared_bytes<T, n()>(s, p.scan, 1), p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(irnn_forward, ForwardParams, launch_forward)

}  // namespace tch_ops::irnn
