// The gradients, from the stored output. One launch takes the horizontal lines and one the vertical; a warp
// runs along its strip and back, adding to the input's gradient while L2 still holds it.
#include "common/reduce.cuh"
#include "ops/irnn/strips.cuh"

namespace tch_ops::irnn {

struct BackwardParams {
  Shape shape;
  const void *grad, *output, *weight;
  void *x_gradient, *weight_gradient, *bias_gradient;  // each may be null
  // Of accumulator type, as [channel][direction][group of samples][strip][weight, bias].
  // It has room for strips of 32 lines.
  void* partials;
  int64_t samples_per_group;

  __host__ __device__ int64_t groups() const { return ceil_div(shape.batch, samples_per_group); }

  template <class A>
  __device__ Pack<A, 2>* partials_of(int direction, int channel) const {
    const int64_t across = groups() * ceil_div(shape.width, 32), down = groups() * ceil_div(shape.height, 32);
    return static_cast<Pack<A, 2>*>(partials) + (channel * int64_t(2) + direction / 2) * (across + down) +
           direction % 2 * across;
  }
};

namespace {

// A stage holds the incoming gradient, the output, and the input's gradient so far.
constexpr int kTiles = 3;

// f64 takes fewer, to fit the shared memory of every card.
template <class T>
constexpr int kStages = is_double<T> ? 1 : 2;

// `Reverse` is this pass's own way, against that of the forward scan. `sums` takes the lane's share of the
// parameters' gradients.
template <class T, int N, bool Vertical, bool Reverse>
__device__ __forceinline__ void scan_strip(const BackwardParams& p, int64_t sample, int channel, int strip,
                                           T* tiles, Pack<Acc<T>, 2>& sums) {
  using G = Tiling<T, N>;
  constexpr int kPack = Vertical ? G::kChains : N, kAhead = kStages<T> - 1;
  constexpr int kDirection = Vertical ? (Reverse ? kDown : kUp) : (Reverse ? kRight : kLeft);
  constexpr bool kAdds = Vertical || Reverse;
  const Shape& s = p.shape;
  const int steps = G::strips(s, !Vertical), size = G::tile_size(s);
  const T* grad = static_cast<const T*>(p.grad) + s.output_plane(sample, kDirection, channel);
  const T* output = static_cast<const T*>(p.output) + s.output_plane(sample, kDirection, channel);
  T* result = static_cast<T*>(p.x_gradient) + (sample * s.channels + channel) * s.plane_size();
  const Acc<T> weight = widen(static_cast<const T*>(p.weight)[int64_t(kDirection) * s.channels + channel]);
  auto tile_at = [&](int step) { return Tile<T, N>(s, Vertical, Reverse, strip, step); };
  auto stage_at = [&](unsigned step) { return tiles + step % kStages<T> * kTiles * size; };

  // The gradient at the pixel that the forward scan visited next.
  Acc<T> later[G::kChains] = {};
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step) {
    if (step + kAhead < steps) {
      const auto ahead = tile_at(step + kAhead);
      ahead.template fetch<Reuse::Never>(stage_at(step + kAhead), grad);
      ahead.template fetch<Reuse::Never>(stage_at(step + kAhead) + size, output);
      if (kAdds && p.x_gradient) ahead.fetch(stage_at(step + kAhead) + 2 * size, result);
    }
    commit_copies();
    if (step < 0) continue;
    const auto tile = tile_at(step);
    await_copies<kAhead>();
    __syncwarp();
    T* stage = stage_at(step);
    Acc<T> weight_sum = 0, bias_sum = 0;
    tile.template scan<Vertical, Reverse>([&](int row, int column) {
      T* place = stage + row * G::kPitch + column;
      auto values = widen(load<kPack>(place));
      const auto states = widen(load<kPack>(place + size));
#pragma unroll
      for (int k = 0; k < kPack; ++k) {
        const int i = Reverse ? kPack - 1 - k : k;
        Acc<T>& next = later[Vertical ? i : 0];
        weight_sum += next * states[i], bias_sum += next;
        next = values[i] = states[i] <= 0 ? 0 : values[i] + weight * next;
      }
      store(place, narrow<T>(values));
    });
    sums[0] += weight_sum, sums[1] += bias_sum;
    __syncwarp();
    if (!p.x_gradient) continue;
    tile.for_packs([&](int, int inside, int64_t place) {
      auto values = load<N>(stage + inside);
      if constexpr (kAdds) {
        auto sum = widen(values), other = widen(load<N>(stage + 2 * size + inside));
#pragma unroll
        for (int i = 0; i < N; ++i) sum[i] += other[i];
        values = narrow<T>(sum);
      }
      store(result + place, values);
    });
  }
}

template <class T, int N, bool Vertical>
__global__ __launch_bounds__(kWarps * 32, 3) void backward_kernel(const __grid_constant__ BackwardParams p,
                                                                  int stages) {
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
  T* tiles = reinterpret_cast<T*>(dynamic_shared) + warp * stages * kTiles * G::tile_size(s);

  Pack<Acc<T>, 2> sums[2] = {};
#pragma unroll 1
  for (int64_t sample = first; sample < end; ++sample) {
    scan_strip<T, N, Vertical, false>(p, sample, channel, strip, tiles, sums[0]);
    scan_strip<T, N, Vertical, true>(p, sample, channel, strip, tiles, sums[1]);
  }
  if (!p.partials) return;
#pragma unroll
  for (int reverse = 0; reverse < 2; ++reverse) {
    const int direction = Vertical ? (reverse ? kDown : kUp) : (reverse ? kRight : kLeft);
    const Pack<Acc<T>, 2> total{warp_sum(sums[reverse][0]), warp_sum(sums[reverse][1])};
    if (threadIdx.x % 32 == 0) p.partials_of<Acc<T>>(direction, channel)[task.rest * strips + strip] = total;
  }
}

// A block has one channel, and each of its warps one direction.
template <class T>
__global__ void sum_kernel(const __grid_constant__ BackwardParams p, int across, int down) {
  await_previous_kernel();
  const int direction = threadIdx.x / 32, channel = blockIdx.x;
  const auto* partials = p.partials_of<Acc<T>>(direction, channel);
  double weight = 0, bias = 0;
  for (int64_t i = threadIdx.x % 32; i < p.groups() * (direction % 2 ? down : across); i += 32)
    weight += partials[i][0], bias += partials[i][1];
  weight = warp_sum(weight), bias = warp_sum(bias);
  if (threadIdx.x % 32 > 0) return;
  const int64_t place = int64_t(direction) * p.shape.channels + channel;
  if (p.weight_gradient) static_cast<T*>(p.weight_gradient)[place] = T(Acc<T>(weight));
  if (p.bias_gradient) static_cast<T*>(p.bias_gradient)[place] = T(Acc<T>(bias));
}

template <class T>
Error launch_backward(const BackwardParams& p, const Target& target) {
  const Shape& s = p.shape;
  return with_scan_pack<T>(alignment_of<T>({p.grad, p.output, p.x_gradient}, s.width), [&](auto n) -> Error {
    using G = Tiling<T, n()>;
    auto scan = [&](auto vertical) {
      const int stages = std::min(kStages<T>, G::strips(s, !vertical)), warps = stages > 1 ? 1 : kWarps;
      return launch<backward_kernel<T, decltype(n)::value, vertical()>>(
          target, ceil_div(p.groups() * s.channels * G::strips(s, vertical), warps), warps * 32,
          std::max(warps * stages * kTiles * G::tile_size(s) * sizeof(T),
                   stages > 1 && n > 1 ? shared_for(G::strips(s, !vertical) <= 16 ? 5 : 8) : 0),
          p, stages);
    };
    if (Error error = scan(std::false_type())) return error;
    if (Error error = scan(std::true_type())) return error;
    return p.partials ? launch<sum_kernel<T>>(target, s.channels, 4 * 32, 0, p, G::strips(s, true),
                                              G::strips(s, false))
                      : nullptr;
  });
}

}  // namespace

TCH_OPS_KERNEL(irnn_backward, BackwardParams, launch_backward)

}  // namespace tch_ops::irnn
