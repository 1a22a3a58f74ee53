// Layer norm: the launches of layer_rows.cuh and layer_columns.cuh.
#include "kernels/norm/layer_columns.cuh"
#include "kernels/norm/layer_rows.cuh"
#include "kernels/norm/parameter_sums.cuh"

namespace tch_ops::norm {
namespace {

template <class T>
struct LayerPartials {
  using Params = LayerParams;

  __device__ static int count(const Params& p) { return p.tiling.grid.blocks; }

  __device__ static Vector<double, 2> load(const Params& p, int64_t channel, int block) {
    const auto sums = static_cast<const Pair<Acc<T>>*>(p.partials)[block * p.tiling.channels + channel];
    return {sums.x, sums.y};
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
  return error ? error : launch_parameter_sums<T, LayerPartials<T>>(p, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(layer_norm, LayerParams, launch_layer_norm)

}  // namespace tch_ops::norm
