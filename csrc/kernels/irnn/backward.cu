// The gradients, from the stored output. One launch takes the horizontal lines and one the vertical; a warp
// runs along its strip and back, adding to the input's gradient while L2 still holds it.
//
// Tile:   As in forward.cu.
// Loads:  Each warp its own, by cp.async, one tile ahead.
// Math:   A lane carries its lines, and its share of the parameters' gradients.
// Shared: Up to two stages of three tiles for each warp.
// Bound:  Memory: the output and its gradient are eight times the input.
#include "common/partial_sums.cuh"
#include "common/reduce.cuh"
#include "kernels/irnn/strips.cuh"

namespace tch_ops::irnn {

namespace {

// A stage holds the incoming gradient, the output, and the input's gradient so far.
constexpr int kTiles = 3;

template <class T>
constexpr int kStages = is_double<T> ? 1 : kBackwardStages;

template <class A>
__device__ Vector<A, 2>* partials_of(const BackwardParams& p, int direction, int channel) {
  const int64_t across = p.groups() * ceil_div(p.shape.width, 32),
                down = p.groups() * ceil_div(p.shape.height, 32);
  return static_cast<Vector<A, 2>*>(p.partials) + (channel * int64_t(2) + direction / 2) * (across + down) +
         direction % 2 * across;
}

// `Reverse` is this pass's own way, against that of the forward scan. `sums` takes the lane's share of the
// parameters' gradients.
template <class T, int N, bool Skewed, bool Vertical, bool Reverse>
__device__ __forceinline__ void scan_strip(const BackwardParams& p, int64_t sample, int channel, int strip,
                                           T* tiles, Vector<Acc<T>, 2>& sums) {
  using G = Tile<T, N, Skewed, Vertical>;
  constexpr int kAhead = kStages<T> - 1;
  constexpr int kDirection = Vertical ? (Reverse ? kDown : kUp) : (Reverse ? kRight : kLeft);
  constexpr bool kAdds = Vertical || Reverse;
  const Shape& s = p.shape;
  const int steps = G::steps(s), size = G::tile_size(s);
  const T* grad = static_cast<const T*>(p.grad) + s.output_plane(sample, kDirection, channel);
  const T* output = static_cast<const T*>(p.output) + s.output_plane(sample, kDirection, channel);
  T* result = static_cast<T*>(p.x_gradient) + (sample * s.channels + channel) * s.plane_size();
  const Acc<T> weight = widen(static_cast<const T*>(p.weight)[int64_t(kDirection) * s.channels + channel]);
  auto tile_at = [&](int step) { return G(s, channel, Reverse, strip, step); };
  auto staged = [&](unsigned step, int tile) {
    return staged_tile(tiles, (step % kStages<T> * kTiles + tile) * size);
  };

  // The gradient at the pixel that the forward scan visited next.
  Acc<T> later[G::kChains] = {};
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step) {
    if (step + kAhead < steps) {
      const auto ahead = tile_at(step + kAhead);
      ahead.template fetch<Reuse::Never>(staged(step + kAhead, 0), grad);
      ahead.template fetch<Reuse::Never>(staged(step + kAhead, 1), output);
      if (kAdds && p.x_gradient) ahead.fetch(staged(step + kAhead, 2), result);
    }
    cp_async_commit();
    if (step < 0) continue;
    const auto tile = tile_at(step);
    cp_async_wait<kAhead>();
    __syncwarp();
    T *grads = staged(step, 0), *outputs = staged(step, 1), *so_far = staged(step, 2),
      *corner = tile.corner(result);
    Acc<T> weight_sum = 0, bias_sum = 0;
    tile.template scan<Reverse>([&](int row, int column, uint32_t present, bool is_ragged) {
      auto values = widen(tile.read(grads, row, column));
      const auto states = widen(tile.read(outputs, row, column));
#pragma unroll
      for (int k = 0; k < G::kEach; ++k) {
        const int i = Reverse ? G::kEach - 1 - k : k;
        if (!(present >> i & 1)) continue;
        Acc<T>& next = later[Vertical ? i : 0];
        // A step that is masked, or past the end, adds nothing, even beside an infinity.
        if (next != 0) weight_sum += next * states[i], values[i] += weight * next;
        bias_sum += next;
        next = values[i] = states[i] <= 0 ? 0 : values[i];
      }
      // The rest of its vector belongs to another strip or row.
      if (is_ragged) {
        if (kAdds) add_to(values, widen(tile.read(so_far, row, column)));
        G::store_present(corner + tile.offset(row, column), narrow<T>(values), p.x_gradient ? present : 0);
      } else {
        store(grads + row * G::kPitch + column, narrow<T>(values));
      }
    });
    sums[0] += weight_sum, sums[1] += bias_sum;
    __syncwarp();
    if ((Skewed && Vertical) || !p.x_gradient) continue;
    tile.template for_vectors<true>([&](int, int inside, auto at) {
      auto values = load<N>(grads + inside);
      if constexpr (kAdds) {
        auto total = widen(values);
        add_to(total, widen(load<N>(so_far + inside)));
        values = narrow<T>(total);
      }
      store_global(corner + at, values);
    });
  }
}

template <class T, int N, bool Skewed, bool Vertical>
__global__ __launch_bounds__(kWarps * 32, 3) void backward_kernel(const __grid_constant__ BackwardParams p) {
  using G = Tiling<T, N>;
  await_previous_kernel();
  const Shape& s = p.shape;
  const int warp = threadIdx.x / 32, strips = G::strips(s, Vertical);
  // Each launch starts where the one before it ended, which is still in L2.
  DigitsOf<uint64_t> task{uint64_t(Vertical ? blockIdx.x : gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) +
                          warp};
  const int strip = task.next(strips), channel = task.next(s.channels);
  const int64_t first = task.rest * p.samples_per_group, end = min(s.batch, first + p.samples_per_group);
  if (first >= s.batch) return;
  T* tiles = reinterpret_cast<T*>(dynamic_shared) +
             warp * (Vertical ? p.vertical : p.horizontal).stages * kTiles * G::tile_size(s);

  Vector<Acc<T>, 2> sums[2] = {};
#pragma unroll 1
  for (int64_t sample = first; sample < end; ++sample) {
    scan_strip<T, N, Skewed, Vertical, false>(p, sample, channel, strip, tiles, sums[0]);
    scan_strip<T, N, Skewed, Vertical, true>(p, sample, channel, strip, tiles, sums[1]);
  }
  if (!p.partials) return;
#pragma unroll
  for (int reverse = 0; reverse < 2; ++reverse) {
    const int direction = Vertical ? (reverse ? kDown : kUp) : (reverse ? kRight : kLeft);
    const Vector<Acc<T>, 2> total{warp_sum(sums[reverse][0]), warp_sum(sums[reverse][1])};
    if (threadIdx.x % 32 == 0) partials_of<Acc<T>>(p, direction, channel)[task.rest * strips + strip] = total;
  }
}

// The weight's and the bias's gradient for one direction and channel, for common/partial_sums.cuh.
template <class T, int N>
struct Parameters {
  using Params = BackwardParams;
  const Params& p;
  int64_t index;
  int direction, channel, count;

  __device__ Parameters(const Params& p, int64_t index)
      : p(p),
        index(index),
        direction(index / p.shape.channels),
        channel(index % p.shape.channels),
        count(direction < 4 ? p.groups() * Tiling<T, N>::strips(p.shape, direction % 2 == 0) : 0) {}

  __device__ Vector<double, 2> load(int i) const {
    const auto sums = partials_of<Acc<T>>(p, direction, channel)[i];
    return {sums[0], sums[1]};
  }

  __device__ void store(const Vector<double, 2>& total) const {
    if (p.weight_gradient) static_cast<T*>(p.weight_gradient)[index] = T(Acc<T>(total[0]));
    if (p.bias_gradient) static_cast<T*>(p.bias_gradient)[index] = T(Acc<T>(total[1]));
  }
};

template <class T, int N, bool Skewed, bool Vertical>
Error launch_scan(const BackwardParams& p, const Target& target) {
  const Scan& scan = Vertical ? p.vertical : p.horizontal;
  const int64_t strips = p.groups() * p.shape.channels * Tiling<T, N>::strips(p.shape, Vertical);
  return launch<backward_kernel<T, N, Skewed, Vertical>>(
      target, ceil_div(strips, scan.warps), scan.warps * 32, shared_bytes<T, N>(p.shape, scan, kTiles), p);
}

template <class T>
Error launch_backward(const BackwardParams& p, const Target& target) {
  return with_scan_vector<T>(p.vector, p.shape, [&](auto n, auto is_skewed) -> Error {
    if (Error error = launch_scan<T, n(), is_skewed(), false>(p, target)) return error;
    if (Error error = launch_scan<T, n(), is_skewed(), true>(p, target)) return error;
    if (!p.partials) return nullptr;
    return launch_partial_sums<Parameters<T, n()>>(p, int64_t(4) * p.shape.channels, p.sharers, target);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(irnn_backward, BackwardParams, launch_backward)

}  // namespace tch_ops::irnn
