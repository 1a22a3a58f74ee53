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

// A ReLU that levels off. It keeps NaN.
__device__ inline double clamped(double y, double ceiling) { return y > ceiling ? ceiling : relu(y); }
__device__ inline float clamped(float y, float ceiling) { return min_nan(relu(y), ceiling); }

template <class A>
__device__ A relu6(A y) {
  return clamped(y, A(6));
}

__device__ inline double normal_density(double y) { return 0.39894228040143268 * exp(-0.5 * y * y); }
__device__ inline float normal_density(float y) {
  return quick_exp2(fmaf(-0.72134752f * y, y, -1.32574806f));
}

template <class T>
__device__ double normal_distribution(double y) {
  return 0.5 + 0.5 * erf(y * 0.70710678118654752);
}

// The highest term comes first.
template <class... Terms>
__device__ __forceinline__ float polynomial(float t, float sum, Terms... terms) {
  return ((sum = fmaf(sum, t, terms)), ...);
}

// For a result of type T. The tail's logarithm is a polynomial, which falls for ever, and takes half of erf's
// instructions. For f32 it is fitted to within 5e-8, and up to 6 to within 0.2% of the tail. For halves
// GELU's error is a fifth of f16's rounding.
template <class T>
__device__ float normal_distribution(float y) {
  const float t = fabsf(y);
  const float tail = quick_exp2(
      sizeof(T) == 2
          ? polynomial(t, -3.28243422e-4f, 5.9199937e-3f, -4.86402881e-2f, -0.463358129f, -1.14975891f, -1.f)
          : polynomial(t, -9.87445901e-7f, 1.7230268e-5f, -8.33168742e-5f, -3.73171089e-4f, 7.34728668e-3f,
                       -5.26694804e-2f, -0.459160656f, -1.15110934f, -1.f));
  return y < 0 ? tail : 1 - tail;
}

// Here and below, T is the type in which the results are stored.
template <class T, class A, int N>
__device__ __forceinline__ void activate(Activation activation, Vector<A, N>& values) {
  auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  };
  if (activation == Activation::None) return;
  if (activation == Activation::Silu) return apply([](A y) { return y * sigmoid(y); });
  if (activation == Activation::Relu) return apply([](A y) { return relu(y); });
  if (activation == Activation::Relu6) return apply([](A y) { return relu6(y); });
  if (activation == Activation::Gelu) return apply([](A y) { return y * normal_distribution<T>(y); });
  apply([](A y) { return y * (relu6(y + 3) * A(1. / 6)); });
}

// Takes `grads` back through the activation, whose input number i was `input(i)`. Where that is flat, even a
// NaN becomes 0.
template <class T, class A, int N, class Input>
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
    return apply([](A grad, A y) { return grad * (normal_distribution<T>(y) + y * normal_density(y)); });
  apply([](A grad, A y) { return y <= -3 ? 0 : y >= 3 ? grad : grad * (y * A(1. / 3) + A(0.5)); });
}

// `activate`, which also gives the slopes; not for a ReLU, whose results show them. Knowing the activation,
// nvcc computes what both need once.
template <class T, class A, int N>
__device__ __forceinline__ Vector<A, N> activate_with_slopes(Activation activation, Vector<A, N>& values) {
  Vector<A, N> slopes;
  auto both = [&](Activation known) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<A, 1> value{values[i]}, slope{1};
      backpropagate<T>(known, slope, [&](int) { return value[0]; });
      activate<T>(known, value);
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
