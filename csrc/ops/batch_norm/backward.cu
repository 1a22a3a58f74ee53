// The gradients, with batch statistics or with given ones.
#include "ops/batch_norm/batch_norm.cuh"

namespace tch_ops::batch_norm {

struct BackwardParams {
  Split split;
  Normalisation norm;
  const void *grad, *x;
  // With a residual and a ReLU only the output tells where the ReLU passed. Otherwise both are null.
  const void* output;
  void* masked_grad;
  void* x_gradient;  // may be null, as may the next four
  PerChannel weight_gradient, bias_gradient, mean_gradient, var_gradient;
  // In training, two values of accumulator type per channel: what the statistics take off the gradient.
  void* corrections;
  int32_t relu, sums;
};

namespace {

// Where the ReLU passed: everywhere, by the forward formula, or by the stored output.
enum Mask { kNone, kRecomputed, kStored };

template <class T>
struct Backward {
  using A = Acc<T>;
  BackwardParams p;

  static constexpr int kKept = 2;

  template <class Walk>
  __device__ __forceinline__ void keep(const Walk& walk) const {
    walk.template keep<T>(0, p.x);
    walk.template keep<T>(1, p.grad);
  }

  struct Given {
    Line<A> line;
    A inverse_deviation;
  };
  struct Constants {
    Line<A> line;
    Pack<A, 2> corrections;
  };

  __device__ Given given(int64_t channel) const {
    return {p.norm.line<T>(channel), p.norm.inverse_deviation(p.norm.var.get<T>(channel))};
  }

  // Calls `use(place, grad, x)` with the gradient before the ReLU.
  template <Mask mask, int N, Mode mode, class Channel, class Use>
  __device__ __forceinline__ void each(const Walk<N, mode>& walk, const void* grad, const Channel* channels,
                                       Use&& use) const {
    constexpr bool Stored = mask == kStored;
    const A ceiling = p.norm.ceiling;
    constexpr int kAhead = mode == Mode::Resident ? 4 : mode == Mode::Columns || N * sizeof(T) < 16 ? 4 : 2;
    walk.template each<kAhead>(
        [&](int64_t place, int index) {
          Pack<Pack<T, N>, 4> packs{walk.template read<T>(1, grad, place, index),
                                    walk.template read<T>(0, p.x, place, index)};
          if (Stored) packs[2] = load<N>(static_cast<const T*>(p.output) + place);
          return packs;
        },
        [&](int64_t place, int index, const Pack<Pack<T, N>, 4>& packs) {
          auto grads = widen(packs[0]), x = widen(packs[1]), output = widen(packs[2]);
          if (mask != kNone) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
              const A y = Stored ? output[i] : channels[i % Walk<N, mode>::kLanes].line(x[i]);
              if (y <= 0 || (!Stored && y >= ceiling)) grads[i] = 0;
            }
          }
          if (Stored && p.masked_grad) store(static_cast<T*>(p.masked_grad) + place, narrow<T>(grads));
          if (Stored && mode == Mode::Resident) store(walk.template kept<T>(1, index), narrow<T>(grads));
          use(place, grads, x);
        });
  }

  // Of the gradient, and of its product with x - mean.
  template <int N, Mode mode>
  __device__ __forceinline__ void sum(const Walk<N, mode>& walk, const Given* given, double2* totals) const {
    constexpr int kLanes = Walk<N, mode>::kLanes;
    A sums[kLanes] = {}, products[kLanes] = {};
    auto add = [&](int64_t, const Pack<A, N>& grads, const Pack<A, N>& x) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        sums[i % kLanes] += grads[i], products[i % kLanes] += grads[i] * (x[i] - given[i % kLanes].line.mean);
    };
    p.output ? each<kStored>(walk, p.grad, given, add)
    : p.relu ? each<kRecomputed>(walk, p.grad, given, add)
             : each<kNone>(walk, p.grad, given, add);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) totals[i] = {sums[i], products[i]};
  }

  __device__ Constants finish(int64_t channel, const Given& given, double2 total, bool writes) const {
    const double inverse = given.inverse_deviation, scale = given.line.scale, share = p.split.inverse_count;
    const Pack<A, 2> corrections{A(total.x * share), A(total.y * inverse * inverse * share)};
    if (writes) {
      p.weight_gradient.set<T>(channel, total.y * inverse);
      p.bias_gradient.set<T>(channel, total.x);
      p.mean_gradient.set<T>(channel, -scale * total.x);
      p.var_gradient.set<T>(channel, -0.5 * scale * inverse * inverse * total.y);
      if (p.corrections) static_cast<Pack<A, 2>*>(p.corrections)[channel] = corrections;
    }
    return {given.line, corrections};
  }

  __device__ Constants finished(int64_t channel) const {
    return {p.norm.line<T>(channel),
            p.corrections ? static_cast<const Pack<A, 2>*>(p.corrections)[channel] : Pack<A, 2>{}};
  }

  // After `sum`, if the mask is the output's.
  template <int N, Mode mode>
  __device__ __forceinline__ void map(const Walk<N, mode>& walk, const Constants* constants) const {
    auto finish = [&](int64_t place, Pack<A, N> grads, const Pack<A, N>& x) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Constants& own = constants[i % Walk<N, mode>::kLanes];
        // Given statistics leave x out of it, even where it is not finite.
        if (p.corrections) grads[i] -= own.corrections[0] + own.corrections[1] * (x[i] - own.line.mean);
        grads[i] *= own.line.scale;
      }
      store(static_cast<T*>(p.x_gradient) + place, narrow<T>(grads));
    };
    p.relu && !p.output ? each<kRecomputed>(walk, p.grad, constants, finish)
                        : each<kNone>(walk, p.output ? p.masked_grad : p.grad, constants, finish);
  }
};

template <class T>
Error launch_backward(const BackwardParams& p, const Target& target) {
  return launch_pass<T>(Backward<T>{p}, p.sums, p.x_gradient,
                        {p.grad, p.x, p.output, p.masked_grad, p.x_gradient}, target);
}

}  // namespace

TCH_OPS_KERNEL(batch_norm_backward, BackwardParams, launch_backward)

}  // namespace tch_ops::batch_norm
