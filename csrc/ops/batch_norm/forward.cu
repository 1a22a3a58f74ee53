// The statistics, the normalisation with its residual and ReLU, and the running statistics.
#include "ops/batch_norm/batch_norm.cuh"

namespace tch_ops::batch_norm {

struct ForwardParams {
  Split split;
  Normalisation norm;
  const void *x, *residual;  // the residual may be null
  void* output;
  int32_t training, relu;  // training writes the mean and the variance
};

struct UpdateParams {
  PerChannel running_mean, running_var, mean, var;
  int64_t channels;
  double momentum, unbiasing;
};

namespace {

template <class T>
struct Forward {
  using A = Acc<T>;
  ForwardParams p;

  __device__ const T* x() const { return static_cast<const T*>(p.x); }

  static constexpr int kKept = 1;

  template <class Walk>
  __device__ __forceinline__ void keep(const Walk& walk) const {
    walk.template keep<T>(0, p.x);
  }

  // The sums are of the distances from `origin`, the channel's first value, and of their squares.
  struct Given {
    A origin, weight, bias;
  };
  using Constants = Line<A>;

  __device__ Given given(int64_t channel) const {
    return {widen(x()[channel * p.split.inner]), p.norm.weight.get<T>(channel, 1),
            p.norm.bias.get<T>(channel)};
  }

  // A thread measures from its own first value, so that neither a large mean nor an outlier costs f32 its
  // digits.
  template <int N, Mode mode>
  __device__ __forceinline__ void sum(const Walk<N, mode>& walk, const Given* given, double2* totals) const {
    constexpr int kLanes = Walk<N, mode>::kLanes;
    Pack<A, kLanes> start{};
    if (walk.count > 0)
      start = widen(load<kLanes>(mode == Mode::Resident ? walk.template kept<T>(0, 0) : x() + walk.place));
    A sums[kLanes] = {}, squares[kLanes] = {};
    walk.template each<(mode == Mode::Resident                        ? 4
                        : mode == Mode::Columns || N * sizeof(T) < 16 ? 8
                                                                      : 4)>(
        [&](int64_t place, int index) { return walk.template read<T>(0, p.x, place, index); },
        [&](int64_t, int, const Pack<T, N>& pack) {
          const auto values = widen(pack);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const A distance = values[i] - start[i % kLanes];
            sums[i % kLanes] += distance, squares[i % kLanes] += distance * distance;
          }
        });
    const double count = max(walk.count, 0) * (N / kLanes);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const double offset = double(start[i]) - given[i].origin;
      totals[i] = {sums[i] + count * offset, squares[i] + offset * (2 * double(sums[i]) + count * offset)};
    }
  }

  __device__ Constants finish(int64_t channel, const Given& given, double2 total, bool writes) const {
    const double distance = total.x * p.split.inverse_count;
    const A mean = given.origin + distance, var = relu(total.y * p.split.inverse_count - distance * distance);
    if (writes) p.norm.mean.set<T>(channel, mean), p.norm.var.set<T>(channel, var);
    return {mean, given.weight * p.norm.inverse_deviation(var), given.bias};
  }

  __device__ Constants finished(int64_t channel) const { return p.norm.line<T>(channel); }

  template <int N, Mode mode>
  __device__ __forceinline__ void map(const Walk<N, mode>& walk, const Constants* lines) const {
    constexpr int kLanes = Walk<N, mode>::kLanes,
                  kAhead = mode == Mode::Columns || N * sizeof(T) < 16 ? 8 : 4;
    const A ceiling = p.norm.ceiling;
    auto run = [&](auto adds) {
      walk.template each<(mode == Mode::Resident ? 4
                          : adds()               ? kAhead / 2
                                                 : kAhead)>(
          [&](int64_t place, int index) {
            Pack<Pack<T, N>, 2> packs{walk.template read<T>(0, p.x, place, index)};
            if (adds) packs[1] = load<N>(static_cast<const T*>(p.residual) + place);
            return packs;
          },
          [&](int64_t place, int, const Pack<Pack<T, N>, 2>& packs) {
            auto values = widen(packs[0]), residual = widen(packs[1]);
#pragma unroll
            for (int i = 0; i < N; ++i) {
              values[i] = lines[i % kLanes](values[i]);
              if (adds) values[i] += residual[i];
            }
            if (p.relu) {
#pragma unroll
              for (int i = 0; i < N; ++i) values[i] = values[i] > ceiling ? ceiling : relu(values[i]);
            }
            store(static_cast<T*>(p.output) + place, narrow<T>(values));
          });
    };
    p.residual ? run(std::true_type()) : run(std::false_type());
  }
};

template <class T>
Error launch_forward(const ForwardParams& p, const Target& target) {
  return launch_pass<T>(Forward<T>{p}, p.training, true, {p.x, p.residual, p.output}, target);
}

template <class T>
__global__ void update_kernel(const __grid_constant__ UpdateParams p) {
  await_previous_kernel();
  const int64_t c = thread_index();
  if (c >= p.channels) return;
  p.running_mean.set<T>(c, (1 - p.momentum) * p.running_mean.get<T>(c) + p.momentum * p.mean.get<T>(c));
  p.running_var.set<T>(
      c, (1 - p.momentum) * p.running_var.get<T>(c) + p.momentum * p.unbiasing * p.var.get<T>(c));
}

template <class T>
Error launch_update(const UpdateParams& p, const Target& target) {
  return launch<update_kernel<T>>(target, ceil_div(p.channels, 128), 128, 0, p);
}

}  // namespace

TCH_OPS_KERNEL(batch_norm_forward, ForwardParams, launch_forward)
TCH_OPS_KERNEL(batch_norm_update, UpdateParams, launch_update)

}  // namespace tch_ops::batch_norm
