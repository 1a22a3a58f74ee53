// The second stage of the parameters' gradients in layer norm and group norm.
#pragma once

#include "abi/sample_norm.h"
#include "common/partial_sums.cuh"
#include "kernels/norm/statistics.cuh"

namespace tch_ops::norm {

// `Partials` has the `Params`, the `count` of a channel's partial sums, and their `load`: the weight's and
// the bias's.
template <class T, class Partials>
struct ParameterSums {
  using Params = typename Partials::Params;
  const Params& p;
  int64_t channel;
  int count;

  __device__ ParameterSums(const Params& p, int64_t channel)
      : p(p), channel(channel), count(channel < p.tiling.channels ? Partials::count(p) : 0) {}

  __device__ Vector<double, 2> load(int index) const { return Partials::load(p, channel, index); }

  __device__ void store(const Vector<double, 2>& total) const {
    set<T>(p.tensors.weight_gradient, channel, total[0]);
    set<T>(p.tensors.bias_gradient, channel, total[1]);
  }
};

template <class T, class Partials>
Error launch_parameter_sums(const typename Partials::Params& p, const Target& target,
                            Beside beside = Beside::Neither) {
  if (!p.tensors.weight_gradient.data && !p.tensors.bias_gradient.data) return nullptr;
  return launch_partial_sums<ParameterSums<T, Partials>>(p, p.tiling.channels, p.tiling.sharers, target,
                                                         beside);
}

}  // namespace tch_ops::norm
