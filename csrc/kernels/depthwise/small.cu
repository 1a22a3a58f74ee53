// Depthwise convolution of any geometry, for layers that take hardly longer than their launch. Code that L2
// does not hold runs at a few hundred instructions in a microsecond, so it is short. Nothing is staged.
//
// Tile:   A thread has one result. In wgrad, the threads that share a tap's pixels add them up in one launch.
// Loads:  Each thread its pixels and its weights, `Rows` x `Columns` taps at a time.
// Math:   FFMA.
// Shared: Only wgrad's sums on their way out.
// Bound:  The latency of memory, once for each round of taps; for larger layers, the instructions.
#include "common/partial_sums.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

using Tiling = SmallTiling;

template <class T, int Rows, int Columns>
__global__ __launch_bounds__(kSmallThreads, 4) void small_kernel(const __grid_constant__ Conv p,
                                                                 const __grid_constant__ Tiling t) {
  const Reach &along_z = t.axes[0], &along_y = t.axes[1], &along_x = t.axes[2];
  uint32_t sample = blockIdx.x * kSmallThreads + threadIdx.x, channel = t.lanes.divmod(sample);
  const int own_x = t.columns.divmod(sample), own_y = t.rows.divmod(sample), own_z = t.slices.divmod(sample);
  channel += t.groups.divmod(sample) * t.lanes.divisor;
  int first_z, first_y, first_x;
  const int first_kz = along_z.first_tap(own_z, first_z), first_ky = along_y.first_tap(own_y, first_y),
            first_kx = along_x.first_tap(own_x, first_x);
  const PairedStart paired(p);
  const bool exists = sample < p.batch && channel < t.channels;

  const T *source = static_cast<const T*>(p.source.data), *weight = static_cast<const T*>(p.weight);
  // Widening it now would wait for it.
  const auto bias = load_if<1>(exists && p.bias, static_cast<const T*>(p.bias) + channel);
  float sum = 0;
  // All lanes make the same rounds, or each load would take two more instructions.
#pragma unroll 1
  for (uint32_t copy = 0; copy < p.per_target.divisor; ++copy) {
    const uint32_t filter = channel * p.per_target.divisor + copy;
#pragma unroll 1
    for (uint32_t kz = 0, z = first_z; kz < p.z.kernel; kz += along_z.tap_step, z += along_z.source_step) {
      const bool has_slice = exists && first_kz + kz < p.z.kernel && z < p.source.depth;
      const uint32_t slice = p.source.offset(sample, p.per_source.quotient(filter), z, 0, 0),
                     first_row = (filter * p.z.kernel + first_kz + kz) * p.y.kernel,
                     rows = has_slice ? p.y.kernel : 0;
#pragma unroll 1
      for (uint32_t ky = 0, y = first_y; ky < p.y.kernel;
           ky += Rows * along_y.tap_step, y += Rows * along_y.source_step) {
#pragma unroll 1
        for (uint32_t kx = 0, x = first_x; kx < p.x.kernel;
             kx += Columns * along_x.tap_step, x += Columns * along_x.source_step) {
          Vector<T, 1> pixels[Rows * Columns], weights[Rows * Columns];
#pragma unroll
          for (uint32_t r = 0; r < Rows; ++r) {
            const uint32_t tap_y = first_ky + ky + r * along_y.tap_step, row = y + r * along_y.source_step;
            const T *line = settled(source + (slice + p.source.offset(0, 0, 0, row, 0))),
                    *taps = settled(weight + (first_row + tap_y) * p.x.kernel);
#pragma unroll
            for (uint32_t c = 0; c < Columns; ++c) {
              const uint32_t tap_x = first_kx + kx + c * along_x.tap_step,
                             column = x + c * along_x.source_step;
              const bool is_present =
                  (tap_y < rows & row < p.source.height) & (tap_x < p.x.kernel & column < p.source.width);
              pixels[r * Columns + c] = load_if<1>(is_present, line + p.source.offset(0, 0, 0, 0, column));
              weights[r * Columns + c] = load_if<1>(is_present, taps + tap_x);
            }
          }
#pragma unroll
          for (int i = 0; i < Rows * Columns; ++i) sum += widen(weights[i][0]) * widen(pixels[i][0]);
        }
      }
    }
  }

  if (!exists) return;
  sum += widen(bias[0]);
  T* place = static_cast<T*>(p.target.data) + p.target.offset(sample, channel, own_z, own_y, own_x);
  if (__builtin_expect(p.is_ended(), false))
    return store_ended<T, 1>(p.ending, place, {affine_of<T>(p.norm, channel)(sum)});
  *place = T(sum);
}

// One tap of one filter, or its bias, for common/partial_sums.cuh. Its terms are the gradient's pixels.
template <class T>
struct TapOverPixels {
  using Params = SmallParams;
  const Conv& p;
  const Tiling& t;
  const T *source, *grad;
  T* target;
  uint32_t dx, dy, dz;
  int count;
  bool is_bias;

  __device__ TapOverPixels(const Params& params, uint32_t index) : p(params.conv), t(params.tiling) {
    uint32_t filter = t.lanes.divmod(index);
    const uint32_t tap = t.taps.divmod(index);
    filter += index * t.lanes.divisor, is_bias = tap == p.taps(), dz = tap;
    dx = t.kernel_columns.divmod(dz) * p.x.dilation - p.x.padding;
    dy = t.kernel_rows.divmod(dz) * p.y.dilation - p.y.padding;
    dz = dz * p.z.dilation - p.z.padding;
    source =
        static_cast<const T*>(p.source.data) + p.source.offset(0, p.per_source.quotient(filter), 0, 0, 0);
    grad = static_cast<const T*>(p.target.data) + p.target.offset(0, p.per_target.quotient(filter), 0, 0, 0);
    T* gradient = static_cast<T*>(is_bias ? p.bias : p.weight);
    target = gradient + (is_bias ? filter : filter * p.taps() + tap);
    count = gradient && filter < t.channels ? t.pixels : 0;
  }

  __device__ Vector<float, 1> load(uint32_t sample) const {
    const uint32_t own_x = t.columns.divmod(sample), own_y = t.rows.divmod(sample),
                   own_z = t.slices.divmod(sample);
    const uint32_t x = own_x * p.x.stride + dx, y = own_y * p.y.stride + dy, z = own_z * p.z.stride + dz;
    const bool meets = !is_bias && z < p.source.depth && p.source.has(y, x);
    const T pixel = load_if<1>(meets, source + p.source.offset(sample, 0, z, y, x))[0],
            factor = load_if<1>(meets || is_bias, grad + p.target.offset(sample, 0, own_z, own_y, own_x))[0];
    return {widen(factor) * (is_bias ? 1 : widen(pixel))};
  }

  __device__ void store(Vector<float, 1> total) const { *target = T(total[0]); }
};

template <class T>
Error launch_small(const SmallParams& p, const Target& target) {
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    if (p.conv.pass == Pass::Wgrad)
      return launch_grid<partial_sums_kernel<TapOverPixels<T>>>(target, p.grid, p, Beside::Neither);
    return p.tiling.is_one_row ? launch_grid<small_kernel<T, 1, 8>>(target, p.grid, p.conv, p.tiling)
                               : launch_grid<small_kernel<T, 3, 3>>(target, p.grid, p.conv, p.tiling);
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_small, SmallParams, launch_small)

}  // namespace tch_ops::depthwise
