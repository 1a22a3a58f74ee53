// Group norm with its activation. Each pass takes two sums over each split of each channel of each sample; a
// second launch finishes them for each group, and a third maps each element. Backward, a fourth beside it
// adds the same sums over the samples, which gives the parameters' gradients.
//
// Tile:   NCHW: one split of one channel for each 1 to 32 lanes. NHWC: some neighbouring vectors of channels,
//         in every `splits`-th group of pixels of one sample.
// Loads:  Each thread its own vectors, two to eight ahead.
// Math:   f32 within a thread, and f64 between threads.
// Shared: In NHWC, the threads' sums.
// Bound:  Memory. The data is read twice; the map runs backwards, from what L2 still holds.
#include "epilogue/activation.cuh"
#include "kernels/norm/parameter_sums.cuh"

namespace tch_ops::norm {
namespace {

// One channel of one sample, and the number of its group among those of all samples.
struct Plane {
  int64_t sample, group;
  uint32_t channel, first_of_group;

  __device__ Plane(const GroupParams& p, int64_t sample, uint32_t channel)
      : sample(sample), channel(channel) {
    const uint32_t own = p.per_group.quotient(channel);
    group = sample * p.groups + own, first_of_group = own * p.per_group.divisor;
  }

  __device__ static Plane first_of(const GroupParams& p, int64_t group) {
    return {p, group / p.groups, uint32_t(group % p.groups) * p.per_group.divisor};
  }
};

__device__ double2& partial_sum(const GroupParams& p, int64_t sample, int split, int64_t channel) {
  return static_cast<double2*>(p.partials)[(sample * p.splits + split) * p.tiling.channels + channel];
}

// A thread's vectors. One that has none has the last channels there are, so that it may read their constants.
template <int N, bool Nhwc>
struct GroupShare {
  using Steps = Walk<N, Nhwc ? Schedule::Columns : Schedule::Nchw>;
  int64_t sample;
  int split, first_channel;
  bool is_present;
  Steps walk;

  __device__ GroupShare(const GroupParams& p, uint32_t block) : walk(0, 0, 0) {
    const SampleTiling& s = p.tiling;
    if constexpr (Nhwc) {
      Digits digits{block};
      const uint32_t own = (digits.next(ceil_div(s.channels / N, blockDim.x)) * blockDim.x + threadIdx.x) * N;
      split = digits.next(p.splits), sample = digits.rest;
      is_present = own < s.channels, first_channel = is_present ? own : s.channels - N;
      const int64_t pixel = int64_t(split) * blockDim.y + threadIdx.y,
                    pixels = int64_t(p.splits) * blockDim.y;
      walk = {(sample * s.inner + pixel) * s.channels + first_channel, pixels * s.channels,
              is_present ? int(ceil_div(s.inner - pixel, pixels)) : 0};
    } else {
      DigitsOf<uint64_t> digits{uint64_t(block) * blockDim.y + threadIdx.y};
      split = digits.next(p.splits), first_channel = digits.next(s.channels);
      is_present = digits.rest < s.outer, sample = is_present ? digits.rest : s.outer - 1;
      const int64_t vectors = s.inner / N, share = round_up(ceil_div(vectors, p.splits), 32);
      const int64_t first = split * share + threadIdx.x, end = min(vectors, (split + 1) * share);
      walk = {(sample * s.channels + first_channel) * s.inner + first * N, blockDim.x * N,
              is_present ? int(ceil_div(end - first, blockDim.x)) : 0};
    }
  }

  __device__ Plane plane(const GroupParams& p, int lane) const {
    return {p, sample, uint32_t(first_channel + lane)};
  }
};

template <class T>
struct GroupForward {
  using A = Acc<T>;
  GroupParams p;

  __device__ const T* x() const { return static_cast<const T*>(p.tensors.x); }

  // The sums are of the distances from the group's first value, and of their squares.
  __device__ A origin(const Plane& plane) const {
    const SampleTiling& s = p.tiling;
    return widen(x()[plane.sample * s.channels * s.inner + plane.first_of_group * (p.is_nhwc ? 1 : s.inner)]);
  }

  template <class Share>
  __device__ __forceinline__ void sum(const Share& share, double2* totals) const {
    sum_distances(share.walk, x(), [&](int lane) { return origin(share.plane(p, lane)); }, totals);
  }

  // A channel's factor in its group's sums.
  __device__ double factor(int64_t) const { return 1; }

  __device__ Pair<A> finish(int64_t group, double2 total) const {
    const Moments<A> moments(origin(Plane::first_of(p, group)), total, p.tiling.inverse_count);
    const A inverse = moments.inverse_deviation(p.tensors.eps);
    set<T>(p.tensors.mean, group, moments.mean);
    set<T>(p.tensors.inverse, group, inverse);
    return {moments.mean, inverse};
  }

  template <int N, bool Nhwc>
  __device__ __forceinline__ void map(const GroupShare<N, Nhwc>& share) const {
    constexpr int kLanes = Nhwc ? N : 1;
    Line<A> lines[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Plane plane = share.plane(p, i);
      const Pair<A> statistics = static_cast<const Pair<A>*>(p.finished)[plane.group];
      lines[i] = {statistics.x, get<T>(p.tensors.weight, plane.channel, 1) * statistics.y,
                  get<T>(p.tensors.bias, plane.channel)};
    }
    auto read = [&](int64_t place, int index) { return share.walk.template read<T>(0, x(), place, index); };
    share.walk.template each<4>(read, [&](int64_t place, int, const Vector<T, N>& vector) {
      auto values = widen(vector);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = lines[i % kLanes](values[i]);
      activate<T>(p.activation, values);
      store_global(static_cast<T*>(p.tensors.output) + place, narrow<T>(values));
    });
  }
};

// With g for the gradient before the activation, and d for x - mean, the sums are of g and of g * d. Then
// dx = (g * weight - mean(g * weight) - d * mean(g * d * weight) / deviation²) / deviation.
template <class T>
struct GroupBackward {
  using A = Acc<T>;
  GroupParams p;

  // Calls `use(place, grads, distances, lines)`.
  template <int N, bool Nhwc, class Use>
  __device__ __forceinline__ void each(const GroupShare<N, Nhwc>& share, Use&& use) const {
    constexpr int kLanes = Nhwc ? N : 1;
    const SampleTensors& t = p.tensors;
    Line<A> lines[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Plane plane = share.plane(p, i);
      lines[i] = {get<T>(t.mean, plane.group),
                  get<T>(t.weight, plane.channel, 1) * get<T>(t.inverse, plane.group),
                  get<T>(t.bias, plane.channel)};
    }
    auto read = [&](int64_t place, int index) {
      return Vector<Vector<T, N>, 2>{share.walk.template read<T>(0, t.grad, place, index),
                                     share.walk.template read<T>(0, t.x, place, index)};
    };
    constexpr int kAhead = N == 8 && !Nhwc ? 2 : 4;
    share.walk.template each<kAhead>(read, [&](int64_t place, int, const Vector<Vector<T, N>, 2>& vectors) {
      auto grads = widen(vectors[0]), values = widen(vectors[1]);
      backpropagate<T>(p.activation, grads, [&](int i) { return lines[i % kLanes](values[i]); });
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] -= lines[i % kLanes].mean;
      use(place, grads, values, lines);
    });
  }

  template <int N, bool Nhwc>
  __device__ __forceinline__ void sum(const GroupShare<N, Nhwc>& share, double2* totals) const {
    constexpr int kLanes = Nhwc ? N : 1;
    Pair<A> sums[kLanes] = {};
    each(share, [&](int64_t, const Vector<A, N>& grads, const Vector<A, N>& distances, const Line<A>*) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i % kLanes] += {grads[i], grads[i] * distances[i]};
    });
#pragma unroll
    for (int i = 0; i < kLanes; ++i) totals[i] = {sums[i].x, sums[i].y};
  }

  __device__ double factor(int64_t channel) const { return get<T>(p.tensors.weight, channel, 1); }

  // What the statistics take off the gradient: an offset, and a slope in d.
  __device__ Pair<A> finish(int64_t group, double2 total) const {
    const double inverse = get<T>(p.tensors.inverse, group), share = inverse * p.tiling.inverse_count;
    return {A(total.x * share), A(total.y * inverse * inverse * share)};
  }

  template <int N, bool Nhwc>
  __device__ __forceinline__ void map(const GroupShare<N, Nhwc>& share) const {
    constexpr int kLanes = Nhwc ? N : 1;
    Pair<A> corrections[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      corrections[i] = static_cast<const Pair<A>*>(p.finished)[share.plane(p, i).group];
    each(share, [&](int64_t place, Vector<A, N> grads, const Vector<A, N>& distances, const Line<A>* lines) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Pair<A> own = corrections[i % kLanes];
        grads[i] = grads[i] * lines[i % kLanes].scale - (own.x + own.y * distances[i]);
      }
      store_global(static_cast<T*>(p.tensors.output) + place, narrow<T>(grads));
    });
  }
};

template <class Pass, int N, bool Nhwc>
__global__ __launch_bounds__(kSampleThreads,
                             Nhwc ? 2 : 3) void group_sums_kernel(const __grid_constant__ Pass pass) {
  const GroupShare<N, Nhwc> share(pass.p, blockIdx.x);
  await_previous_kernel();
  let_next_kernel_start();
  double2 own[Nhwc ? N : 1];
  pass.sum(share, own);
  auto keep = [&](int lane, double2 total) {
    if (share.is_present) partial_sum(pass.p, share.sample, share.split, share.first_channel + lane) = total;
  };
  if constexpr (Nhwc) {
    sum_over_rows<N>(own, keep);
  } else {
    const double2 total = sum_over_lanes(own[0], blockDim.x);
    if (threadIdx.x == 0) keep(0, total);
  }
}

template <class Pass, int N, bool Nhwc>
__global__ __launch_bounds__(kSampleThreads,
                             Nhwc ? 2 : 3) void group_map_kernel(const __grid_constant__ Pass pass) {
  GroupShare<N, Nhwc> share(pass.p, gridDim.x - 1 - blockIdx.x);
  if (Nhwc) share.walk.reverse();
  await_previous_kernel();
  if (pass.p.tensors.grad) let_next_kernel_start();
  pass.map(share);
}

template <class Pass>
struct GroupSums {
  using Params = Pass;
  const Pass& pass;
  const Plane first;
  int count;

  __device__ GroupSums(const Pass& pass, int64_t group)
      : pass(pass),
        first(Plane::first_of(pass.p, group)),
        count(first.sample < pass.p.tiling.outer ? pass.p.splits * pass.p.per_group.divisor : 0) {}

  __device__ Vector<double, 2> load(uint32_t index) const {
    const int64_t channel = first.channel + pass.p.per_group.divmod(index);
    const double2 sums = partial_sum(pass.p, first.sample, index, channel);
    return {sums.x * pass.factor(channel), sums.y * pass.factor(channel)};
  }

  __device__ void store(const Vector<double, 2>& total) const {
    static_cast<Pair<typename Pass::A>*>(pass.p.finished)[first.group] =
        pass.finish(first.group, {total[0], total[1]});
  }
};

template <class T>
struct GroupPartials {
  using Params = GroupParams;

  __device__ static int count(const Params& p) { return p.tiling.outer * p.splits; }

  __device__ static Vector<double, 2> load(const Params& p, uint32_t channel, int index) {
    const Plane plane(p, index / p.splits, channel);
    const double2 sums = partial_sum(p, plane.sample, index % p.splits, channel);
    return {sums.y * get<T>(p.tensors.inverse, plane.group), sums.x};
  }
};

template <class Pass, int N, bool Nhwc>
Error launch_stages(const Pass& pass, const Target& target) {
  const GroupParams& p = pass.p;
  Error error = launch_grid<group_sums_kernel<Pass, N, Nhwc>>(target, p.tiling.grid, pass);
  if (error || !p.tensors.output) return error;
  error = launch_partial_sums<GroupSums<Pass>>(pass, p.tiling.outer * p.groups, p.group_sharers, target,
                                               Beside::Next);
  return error ? error : launch_grid<group_map_kernel<Pass, N, Nhwc>>(target, p.tiling.grid, pass);
}

template <class T>
Error launch_group_norm(const GroupParams& p, const Target& target) {
  Error error = with_vector<T>(p.tiling.vector, [&](auto n) {
    return with_flag(p.is_nhwc, [&](auto is_nhwc) {
      constexpr int N = decltype(n)::value;
      return p.tensors.grad ? launch_stages<GroupBackward<T>, N, is_nhwc()>({p}, target)
                            : launch_stages<GroupForward<T>, N, is_nhwc()>({p}, target);
    });
  });
  return error ? error
               : launch_parameter_sums<T, GroupPartials<T>>(
                     p, target, p.tensors.output ? Beside::Previous : Beside::Neither);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(group_norm, GroupParams, launch_group_norm)

}  // namespace tch_ops::norm
