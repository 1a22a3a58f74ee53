// The `Pass` of batch_norm.cuh for the statistics and the normalisation, with its residual and activation;
// and the update of the running statistics, a thread for each channel.
#include "kernels/norm/batch_norm.cuh"

namespace tch_ops::norm {

namespace {

// Each pair is a mean and a variance.
template <class T>
__device__ void move_running(const RunningStatistics& running, int64_t channel, Vector<Acc<T>, 2> before,
                             Vector<Acc<T>, 2> batch) {
  const double kept = 1 - running.momentum;
  set<T>(running.mean, channel, kept * before[0] + running.momentum * batch[0]);
  set<T>(running.var, channel, kept * before[1] + running.momentum * running.unbiasing * batch[1]);
}

// Without `General` the activation only clamps, which leaves the registers for more loads.
template <class T, bool General>
struct Forward {
  using A = Acc<T>;
  ForwardParams p;

  __device__ const T* x() const { return static_cast<const T*>(p.x); }

  template <class Walk>
  __device__ __forceinline__ void keep(const Walk& walk) const {
    walk.template keep<T>(0, p.x);
  }

  template <class Walk>
  __device__ __forceinline__ void prefetch_start(const Walk& walk) const {
    walk.template prefetch_start<T>(p.x);
  }

  // The sums are of the distances from `origin`, the channel's first value, and of their squares.
  struct Given {
    A origin, weight, bias, running_mean, running_var;
  };
  using Constants = Line<A>;

  __device__ Given given(int64_t channel) const {
    return {widen(x()[channel * p.tiling.inner]), get<T>(p.norm.weight, channel, 1),
            get<T>(p.norm.bias, channel), get<T>(p.running.mean, channel), get<T>(p.running.var, channel)};
  }

  template <class Walk>
  __device__ __forceinline__ void sum(const Walk& walk, const Given* given, double2* totals) const {
    sum_distances(walk, x(), [&](int lane) { return given[lane].origin; }, totals);
  }

  __device__ Constants finish(int64_t channel, const Given& given, double2 total, bool writes) const {
    const Moments<A> moments(given.origin, total, p.tiling.inverse_count);
    const A mean = moments.mean, var = moments.var, inverse_deviation = moments.inverse_deviation(p.norm.eps);
    if (writes) {
      set<T>(p.norm.mean, channel, mean);
      set<T>(p.norm.var, channel, p.norm.is_inverted ? inverse_deviation : var);
      if (p.running.mean.data)
        move_running<T>(p.running, channel, {given.running_mean, given.running_var}, {mean, var});
    }
    return {mean, given.weight * inverse_deviation, given.bias};
  }

  __device__ Constants finished(int64_t channel) const { return line_of<T>(p.norm, channel); }

  template <int N, Schedule schedule>
  __device__ __forceinline__ void map(const Walk<N, schedule>& walk, const Constants* lines) const {
    constexpr int kLanes = Walk<N, schedule>::kLanes,
                  kAhead = schedule == Schedule::Columns || N * sizeof(T) < 16 ? 8 : 4;
    const A ceiling = p.norm.activation == Activation::Relu6 ? 6 : INFINITY;
    auto run = [&](auto may_add) {
      const bool adds = may_add() && (!General || p.residual);
      walk.template each<(schedule == Schedule::Resident ? (General ? 2 : 4)
                          : may_add()                    ? kAhead / 2
                                                         : kAhead)>(
          [&](int64_t place, int index) {
            Vector<Vector<T, N>, 2> vectors{walk.template read<T, General>(0, p.x, place, index)};
            if (may_add()) vectors[1] = load_if<N>(adds, static_cast<const T*>(p.residual) + place);
            return vectors;
          },
          [&](int64_t place, int, const Vector<Vector<T, N>, 2>& vectors) {
            auto values = widen(vectors[0]);
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = lines[i % kLanes](values[i]);
            if (adds) add_to(values, widen(vectors[1]));
            if constexpr (General) {
              activate<T>(p.norm.activation, values);
            } else if (p.norm.activation != Activation::None) {
#pragma unroll
              for (int i = 0; i < N; ++i) values[i] = clamped(values[i], ceiling);
            }
            store_global(static_cast<T*>(p.output) + place, narrow<T>(values));
          });
    };
    General || p.residual ? run(std::true_type()) : run(std::false_type());
  }

  // The threads of the whole grid take the channels round robin.
  __device__ void after_map() const {
    if (!p.saved_mean.data) return;
    const int64_t threads = blockDim.x * blockDim.y;
#pragma unroll 1
    for (int64_t channel = blockIdx.x * threads + threadIdx.y * blockDim.x + threadIdx.x;
         channel < p.tiling.channels; channel += gridDim.x * threads) {
      set<T>(p.saved_mean, channel, get<T>(p.norm.mean, channel));
      set<T>(p.saved_var, channel, get<T>(p.norm.var, channel));
      set<T>(p.saved_inverse, channel, inverse_deviation_of<T>(p.norm, channel));
    }
  }
};

// The statistics from a convolution's sums, for common/partial_sums.cuh.
template <class T>
struct GivenSums {
  using Params = Forward<T, false>;
  const Params& pass;
  int64_t channel;
  int count;

  __device__ GivenSums(const Params& pass, int64_t channel)
      : pass(pass), channel(channel), count(channel < pass.p.tiling.channels ? pass.p.given_splits : 0) {}

  __device__ Vector<double, 2> load(int split) const {
    return static_cast<const Vector<double, 2>*>(pass.p.given_sums)[split * pass.p.tiling.channels + channel];
  }

  __device__ void store(const Vector<double, 2>& total) const {
    auto given = pass.given(channel);
    given.origin = 0;
    pass.finish(channel, given, {total[0], total[1]}, true);
  }
};

template <class T>
Error launch_forward(const ForwardParams& p, const Target& target) {
  if (p.given_sums) {
    if constexpr (is_double<T>) {
      return no_instantiation();
    } else if (Error error =
                   launch_partial_sums<GivenSums<T>>({p}, p.tiling.channels, p.given_sharers, target,
                                                     p.starts_early ? Beside::Next : Beside::Neither)) {
      return error;
    }
  }
  return with_flag(p.norm.activation > Activation::Relu6, [&](auto is_general) {
    return launch_pass<T>(Forward<T, is_general()>{p}, p.training && !p.given_sums, true, target);
  });
}

template <class T>
__global__ void update_kernel(const __grid_constant__ UpdateParams p) {
  await_previous_kernel();
  const int64_t c = thread_index();
  if (c >= p.channels) return;
  move_running<T>(p.running, c, {get<T>(p.running.mean, c), get<T>(p.running.var, c)},
                  {get<T>(p.mean, c), get<T>(p.var, c)});
}

template <class T>
Error launch_update(const UpdateParams& p, const Target& target) {
  return launch<update_kernel<T>>(target, ceil_div(p.channels, 128), 128, 0, p);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(batch_norm_forward, ForwardParams, launch_forward)
TCH_OPS_DEFINE_LAUNCHER(batch_norm_update, UpdateParams, launch_update)

}  // namespace tch_ops::norm
