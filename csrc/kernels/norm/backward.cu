// The `Pass` of batch_norm.cuh for the gradients, with batch statistics or with given ones.
#include "kernels/norm/batch_norm.cuh"

namespace tch_ops::norm {

namespace {

// Where the ReLU passed: everywhere, by the forward formula, or by the stored output. Or the slope of any
// activation, by the forward formula with its residual.
enum Mask { kNone, kRecomputed, kStored, kSlope };

// `General` takes the last, and only that, so that the others keep their registers.
template <class T, bool General>
struct Backward {
  using A = Acc<T>;
  BackwardParams p;

  template <class Walk>
  __device__ __forceinline__ void keep(const Walk& walk) const {
    walk.template keep<T>(0, p.x);
    walk.template keep<T>(1, p.grad);
  }

  template <class Walk>
  __device__ __forceinline__ void prefetch_start(const Walk& walk) const {
    walk.template prefetch_start<T>(p.x);
    walk.template prefetch_start<T>(p.grad);
  }

  struct Given {
    Line<A> line;
    A inverse_deviation;
  };
  struct Constants {
    Line<A> line;
    Vector<A, 2> corrections;
  };

  __device__ Given given(int64_t channel) const {
    return {line_of<T>(p.norm, channel), inverse_deviation_of<T>(p.norm, channel)};
  }

  __device__ bool clamps() const { return p.norm.activation != Activation::None; }

  // Calls `use(place, grad, x)` with the gradient before the activation.
  template <Mask mask, int N, Schedule schedule, class Channel, class Use>
  __device__ __forceinline__ void each(const Walk<N, schedule>& walk, const void* grad,
                                       const Channel* channels, Use&& use) const {
    constexpr bool Stored = mask == kStored;
    // No value reaches NaN, not even an infinity.
    const A ceiling = p.norm.activation == Activation::Relu6 ? 6 : NAN;
    constexpr int kLanes = Walk<N, schedule>::kLanes;
    constexpr int kAhead = General && (N == 8 || schedule == Schedule::Resident) ? 2
                           : schedule != Schedule::Nchw || N * sizeof(T) < 16    ? 4
                                                                                 : 2;
    walk.template each<kAhead>(
        [&](int64_t place, int index) {
          Vector<Vector<T, N>, 4> vectors{walk.template read<T, General>(1, grad, place, index),
                                          walk.template read<T, General>(0, p.x, place, index)};
          if (Stored) vectors[2] = load<N>(static_cast<const T*>(p.output) + place);
          if (mask == kSlope)
            vectors[2] = load_if<N>(!!p.residual, static_cast<const T*>(p.residual) + place);
          return vectors;
        },
        [&](int64_t place, int index, const Vector<Vector<T, N>, 4>& vectors) {
          auto grads = widen(vectors[0]), x = widen(vectors[1]), third = widen(vectors[2]);
          if constexpr (mask == kSlope) {
            Vector<A, N> inputs;
#pragma unroll
            for (int i = 0; i < N; ++i) inputs[i] = channels[i % kLanes].line(x[i]);
            if (p.residual) add_to(inputs, third);
            backpropagate<T>(p.norm.activation, grads, [&](int i) { return inputs[i]; });
          } else if (mask != kNone) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
              const A y = Stored ? third[i] : channels[i % kLanes].line(x[i]);
              if (y <= 0 || (!Stored && y >= ceiling)) grads[i] = 0;
            }
          }
          if (Stored && p.masked_grad) store_global(static_cast<T*>(p.masked_grad) + place, narrow<T>(grads));
          if (Stored && schedule == Schedule::Resident)
            store(walk.template kept<T>(1, index), narrow<T>(grads));
          use(place, grads, x);
        });
  }

  // Of the gradient, and of its product with x - mean.
  template <int N, Schedule schedule>
  __device__ __forceinline__ void sum(const Walk<N, schedule>& walk, const Given* given,
                                      double2* totals) const {
    constexpr int kLanes = Walk<N, schedule>::kLanes;
    A sums[kLanes] = {}, products[kLanes] = {};
    auto add = [&](int64_t place, const Vector<A, N>& grads, const Vector<A, N>& x) {
      if (General && p.masked_grad) store_global(static_cast<T*>(p.masked_grad) + place, narrow<T>(grads));
#pragma unroll
      for (int i = 0; i < N; ++i)
        sums[i % kLanes] += grads[i], products[i % kLanes] += grads[i] * (x[i] - given[i % kLanes].line.mean);
    };
    General    ? each<kSlope>(walk, p.grad, given, add)
    : p.output ? each<kStored>(walk, p.grad, given, add)
    : clamps() ? each<kRecomputed>(walk, p.grad, given, add)
               : each<kNone>(walk, p.grad, given, add);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) totals[i] = {sums[i], products[i]};
  }

  __device__ Constants finish(int64_t channel, const Given& given, double2 total, bool writes) const {
    const double inverse = given.inverse_deviation, scale = given.line.scale, share = p.tiling.inverse_count;
    const Vector<A, 2> corrections{A(total.x * share), A(total.y * inverse * inverse * share)};
    if (writes) {
      set<T>(p.weight_gradient, channel, total.y * inverse);
      set<T>(p.bias_gradient, channel, total.x);
      set<T>(p.mean_gradient, channel, -scale * total.x);
      set<T>(p.var_gradient, channel, -0.5 * scale * inverse * inverse * total.y);
      if (p.corrections) static_cast<Vector<A, 2>*>(p.corrections)[channel] = corrections;
    }
    return {given.line, corrections};
  }

  __device__ Constants finished(int64_t channel) const {
    return {line_of<T>(p.norm, channel),
            p.corrections ? static_cast<const Vector<A, 2>*>(p.corrections)[channel] : Vector<A, 2>{}};
  }

  // After `sum`, if the mask is the output's.
  template <int N, Schedule schedule>
  __device__ __forceinline__ void map(const Walk<N, schedule>& walk, const Constants* constants) const {
    auto finish = [&](int64_t place, Vector<A, N> grads, const Vector<A, N>& x) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Constants& own = constants[i % Walk<N, schedule>::kLanes];
        // Given statistics leave x out of it, even where it is not finite.
        if (p.corrections) grads[i] -= own.corrections[0] + own.corrections[1] * (x[i] - own.line.mean);
        grads[i] *= own.line.scale;
      }
      store_global(static_cast<T*>(p.x_gradient) + place, narrow<T>(grads));
    };
    General                 ? each<kSlope>(walk, p.grad, constants, finish)
    : clamps() && !p.output ? each<kRecomputed>(walk, p.grad, constants, finish)
                            : each<kNone>(walk, p.output ? p.masked_grad : p.grad, constants, finish);
  }

  __device__ void after_map() const {}
};

template <class T>
Error launch_backward(const BackwardParams& p, const Target& target) {
  return with_flag(p.norm.activation > Activation::Relu6 || p.residual, [&](auto is_general) {
    return launch_pass<T>(Backward<T, is_general()>{p}, p.sums, p.x_gradient, target);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(batch_norm_backward, BackwardParams, launch_backward)

}  // namespace tch_ops::norm
