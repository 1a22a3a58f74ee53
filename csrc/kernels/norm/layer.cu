// Layer norm: the launches of layer_rows.cuh and layer_columns.cuh, and the second stage of the parameters'
// gradients.
#include "common/partial_sums.cuh"
#include "kernels/norm/layer_columns.cuh"
#include "kernels/norm/layer_rows.cuh"

namespace tch_ops::norm {
namespace {

template <class T>
struct LayerParameterSums {
  using Params = LayerParams;
  const Params& p;
  int64_t channel;
  int count;

  __device__ LayerParameterSums(const Params& p, int64_t channel)
      : p(p), channel(channel), count(channel < p.tiling.channels ? p.tiling.grid.blocks : 0) {}

  __device__ Vector<double, 2> load(int block) const {
    const auto sums = static_cast<const Pair<Acc<T>>*>(p.partials)[block * p.tiling.channels + channel];
    return {sums.x, sums.y};
  }

  __device__ void store(const Vector<double, 2>& total) const {
    set<T>(p.tensors.weight_gradient, channel, total[0]);
    set<T>(p.tensors.bias_gradient, channel, total[1]);
  }
};

template <class T, int N>
Error launch_first_stage(const LayerParams& p, const Target& target) {
  const Grid& grid = p.tiling.grid;
  if (!p.by_rows) {
    return p.tensors.grad ? launch_grid<columns_backward_kernel<T, N>>(target, grid, p)
                          : launch_grid<columns_forward_kernel<T, N>>(target, grid, p);
  }
  if constexpr (!is_double<T>) {
    return p.tensors.grad ? launch_grid<rows_backward_kernel<T, N>>(target, grid, p)
                          : launch_grid<rows_forward_kernel<T, N>>(target, grid, p);
  }
  return no_instantiation();
}

template <class T>
Error launch_layer_norm(const LayerParams& p, const Target& target) {
  Error error =
      with_vector<T>(p.tiling.vector, [&](auto n) { return launch_first_stage<T, n()>(p, target); });
  if (error || !p.partials) return error;
  return launch_partial_sums<LayerParameterSums<T>>(p, p.tiling.channels, p.tiling.sharers, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(layer_norm, LayerParams, launch_layer_norm)

}  // namespace tch_ops::norm
