// All four scans in one launch. Those of one plane run side by side, so that L2 serves most reads of x.
//
// Tile:   32 rows of 128 bytes, or of 32 elements if the tensors are not aligned alike. A warp passes through
//         its strip's tiles.
// Loads:  Each warp its own, by cp.async, two tiles ahead.
// Math:   A lane carries one line, or in a vertical strip of halves two.
// Shared: Up to three stages for each warp.
// Bound:  The stores, which are four times the input.
#include "kernels/irnn/strips.cuh"

namespace tch_ops::irnn {

namespace {

constexpr int kStages = kForwardStages;

template <class T, int N, bool Skewed, bool Vertical, bool Reverse>
__device__ __forceinline__ void scan_strip(const Shape& s, int channel, int strip, const T* x, T* output,
                                           Acc<T> weight, Acc<T> bias, T* tiles) {
  using G = Tile<T, N, Skewed, Vertical>;
  // Unaligned rows share their sectors with other tiles, so they must wait in L2 for the rest.
  auto store_result = [](T* place, const auto& values) {
    N > 1 && !Skewed ? store_streaming(place, values) : store_global(place, values);
  };
  const int steps = G::steps(s);
  auto tile_at = [&](int step) { return G(s, channel, Reverse, strip, step); };
  auto stage_at = [&](unsigned step) { return staged_tile(tiles, step % kStages * G::tile_size(s)); };

  Acc<T> carried[G::kChains] = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step + kStages - 1 < steps) tile_at(step + kStages - 1).fetch(stage_at(step + kStages - 1), x);
    cp_async_commit();
    if (step < 0) continue;
    cp_async_wait<kStages - 1>();
    __syncwarp();
    const auto tile = tile_at(step);
    T *stage = stage_at(step), *corner = tile.corner(output);
    tile.template scan<Reverse>([&](int row, int column, uint32_t present, bool is_ragged) {
      auto values = widen(tile.read(stage, row, column));
#pragma unroll
      for (int k = 0; k < G::kEach; ++k) {
        const int i = Reverse ? G::kEach - 1 - k : k;
        values[i] = relu(carried[Vertical ? i : 0] + values[i]);
        if (Vertical || present >> i & 1) carried[Vertical ? i : 0] = weight * values[i] + bias;
      }
      if (is_ragged) {
        G::store_present(corner + tile.offset(row, column), narrow<T>(values), present);
      } else if (Vertical) {
        store_result(corner + tile.offset(row, column), narrow<T>(values));
      } else {
        store(stage + row * G::kPitch + column, narrow<T>(values));
      }
    });
    __syncwarp();
    if constexpr (!Vertical) {
      tile.template for_vectors<true>(
          [&](int, int inside, auto at) { store_result(corner + at, load<N>(stage + inside)); });
    }
  }
}

template <class T, int N, bool Skewed>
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
      return scan_strip<T, N, Skewed, true, true>(s, channel, strip, x, output, weight, bias, tiles);
    case kDown:
      return scan_strip<T, N, Skewed, true, false>(s, channel, strip, x, output, weight, bias, tiles);
    case kRight:
      return scan_strip<T, N, Skewed, false, false>(s, channel, strip - across, x, output, weight, bias,
                                                    tiles);
    case kLeft:
      return scan_strip<T, N, Skewed, false, true>(s, channel, strip - across, x, output, weight, bias,
                                                   tiles);
  }
}

template <class T>
Error launch_forward(const ForwardParams& p, const Target& target) {
  const Shape& s = p.shape;
  return with_scan_vector<T>(p.vector, s, [&](auto n, auto is_skewed) {
    using G = Tiling<T, n()>;
    const int64_t strips = s.batch * s.channels * 2 * (G::strips(s, true) + G::strips(s, false));
    return launch<forward_kernel<T, n(), is_skewed()>>(
        target, ceil_div(strips, p.scan.warps), p.scan.warps * 32, shared_bytes<T, n()>(s, p.scan, 1), p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(irnn_forward, ForwardParams, launch_forward)

}  // namespace tch_ops::irnn
