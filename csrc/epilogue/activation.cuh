// The activations and their slopes, which are PyTorch's at the corners. One is chosen at run time, once for
// each vector.
#pragma once

#include "abi/activation.h"
#include "common/element.cuh"

namespace tch_ops {

__device__ inline double quick_exp(double y) { return exp(y); }
__device__ inline float quick_exp(float y) { return quick_exp2(y * 1.4426950408889634f); }

__device__ inline double sigmoid(double y) { return 1 / (1 + exp(-y)); }
__device__ inline float sigmoid(float y) { return quick_inverse(1 + quick_exp(-y)); }

template <class A>
__device__ A relu6(A y) {
  return y > 6 ? 6 : relu(y);
}

template <class A>
__device__ A normal_density(A y) {
  return A(0.39894228040143268) * quick_exp(A(-0.5) * y * y);
}

__device__ inline double normal_distribution(double y) { return 0.5 + 0.5 * erf(y * 0.70710678118654752); }

// Abramowitz and Stegun's 26.2.17, which is within 7.5e-8. It takes half of erf's instructions, and shares
// its exponential with the slope.
__device__ inline float normal_distribution(float y) {
  const float t = quick_inverse(1 + 0.2316419f * fabsf(y));
  const float tail =
      normal_density(y) * t *
      (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return y < 0 ? tail : 1 - tail;
}

template <class A, int N>
__device__ __forceinline__ void activate(Activation activation, Vector<A, N>& values) {
  auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  };
  if (activation == Activation::None) return;
  if (activation == Activation::Silu) return apply([](A y) { return y * sigmoid(y); });
  if (activation == Activation::Relu) return apply([](A y) { return relu(y); });
  if (activation == Activation::Relu6) return apply([](A y) { return relu6(y); });
  if (activation == Activation::Gelu) return apply([](A y) { return y * normal_distribution(y); });
  apply([](A y) { return y * (relu6(y + 3) * A(1. / 6)); });
}

// Takes `grads` back through the activation, whose input number i was `input(i)`. Where that is flat, even a
// NaN becomes 0.
template <class A, int N, class Input>
__device__ __forceinline__ void backpropagate(Activation activation, Vector<A, N>& grads, Input&& input) {
  if (activation == Activation::None) return;
  Vector<A, N> inputs;
#pragma unroll
  for (int i = 0; i < N; ++i) inputs[i] = input(i);
  auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) grads[i] = function(grads[i], inputs[i]);
  };
  if (activation == Activation::Silu) {
    return apply([](A grad, A y) {
      const A gate = sigmoid(y);
      return grad * gate * (1 + y * (1 - gate));
    });
  }
  if (activation == Activation::Relu) return apply([](A grad, A y) { return y <= 0 ? 0 : grad; });
  if (activation == Activation::Relu6) return apply([](A grad, A y) { return y <= 0 || y >= 6 ? 0 : grad; });
  if (activation == Activation::Gelu)
    return apply([](A grad, A y) { return grad * (normal_distribution(y) + y * normal_density(y)); });
  apply([](A grad, A y) { return y <= -3 ? 0 : y >= 3 ? grad : grad * (y * A(1. / 3) + A(0.5)); });
}

// `activate`, which also gives the slopes; not for a ReLU, whose results show them. Knowing the activation,
// nvcc computes what both need once.
template <class A, int N>
__device__ __forceinline__ Vector<A, N> activate_with_slopes(Activation activation, Vector<A, N>& values) {
  Vector<A, N> slopes;
  auto both = [&](Activation known) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<A, 1> value{values[i]}, slope{1};
      backpropagate(known, slope, [&](int) { return value[0]; });
      activate(known, value);
      values[i] = value[0], slopes[i] = slope[0];
    }
  };
  activation == Activation::Silu    ? both(Activation::Silu)
  : activation == Activation::Gelu  ? both(Activation::Gelu)
  : activation == Activation::Relu6 ? both(Activation::Relu6)
                                    : both(Activation::Hardswish);
  return slopes;
}

}  // namespace tch_ops
