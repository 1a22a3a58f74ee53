// Finishes slots of one layer: adds the channels that their group did not, the bias and the ReLU. With no
// group, this is the whole convolution.
//
// Tile:   Some chains of two or four rows, up to 1,024 pixels wide, of one slot.
// Loads:  Each thread its own vectors of four, straight from global memory.
// Math:   FFMA, into three column sums for each pixel.
// Shared: The outer column sums, on their way to the pixels one dilation aside.
// Bound:  Memory, or L2 in a block.
#include "common/partial_sums.cuh"
#include "kernels/msd/msd.cuh"

namespace tch_ops::msd {

namespace {

constexpr int kThreads = kLayerThreads;

template <class T, int Rows, int ZTaps, bool Aligned>
__global__ __launch_bounds__(kThreads,
                             Rows == 4 ? 2 : 3) void layer_kernel(const __grid_constant__ LayerParams p) {
  __shared__ float shifted[2][Rows][4][kThreads];
  const Volume& v = p.volume;
  const Chains& chains = p.chains;
  const int d = p.dilation;
  Digits block{blockIdx.x};
  const int slot = block.next(p.slots), start = block.next(chains.segments) * chains.inner;
  const int local_chain = threadIdx.x / chains.threads_per_chain,
            first_thread = local_chain * chains.threads_per_chain;
  const int chain = block.next(chains.blocks_per_slice) * chains.chains_per_block + local_chain;
  const int z = block.next(v.depth), phase = chain / chains.chains_per_phase;
  const int y = phase + chain % chains.chains_per_phase * Rows * d;
  const int x = start - chains.halo + 4 * (threadIdx.x - first_thread);
  const bool active = phase < d && y < v.height && x >= 0 && x < v.width;
  await_previous_kernel();
  if (p.starts_next) let_next_kernel_start();

  Vector<float, 4> accumulators[Rows][3] = {};
  if (active) {
    auto column_sums = [&](int split, int i) {
      return load<4>(column_sums_of(p.column_sums, v, split * kGroupSlots + slot, i % 3, block.rest) +
                     (min(y + i / 3 * d, v.height - 1) * column_sums_pitch(v) + x));
    };
    if (p.splits > 0) {
#pragma unroll
      for (int i = 0; i < Rows * 3; ++i) accumulators[i / 3][i % 3] = column_sums(0, i);
    }
#pragma unroll 1
    for (int split = 1; split < p.splits; ++split) {
#pragma unroll
      for (int i = 0; i < Rows * 3; ++i) add_to(accumulators[i / 3][i % 3], column_sums(split, i));
    }
    uint32_t rows[Rows + 2];
#pragma unroll
    for (int r = 0; r < Rows + 2; ++r) rows[r] = mirror(y + (r - 1) * d, v.height) * v.pitch + x;
    const float* w = static_cast<const float*>(p.weights.data) + slot * p.weights.slot_stride;
    const T* channel = p.input.at<T>(block.rest, 0);
#pragma unroll(ZTaps == 1 && Aligned ? 2 : 1)
    for (int c = 0; c < p.channels; ++c, channel += p.input.channel_stride) {
#pragma unroll
      for (int kz = 0; kz < ZTaps; ++kz, w += 9) {
        const T* slice =
            settled(ZTaps == 1 ? channel : channel + mirror(z + (kz - 1) * d, v.depth) * v.slice_size());
#pragma unroll
        for (int r = 0; r < Rows + 2; ++r) {
          auto pixels = widen(load_some<4, Aligned>(slice + rows[r], v.width - x));
#pragma unroll
          for (int tap = 0; tap < 9; ++tap) {
            if (r < tap / 3 || r - tap / 3 >= Rows) continue;
#pragma unroll
            for (int i = 0; i < 4; ++i) accumulators[r - tap / 3][tap % 3][i] += w[tap] * pixels[i];
          }
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shifted[0][r][i][threadIdx.x] = accumulators[r][0][i];
      shifted[1][r][i][threadIdx.x] = accumulators[r][2][i];
    }
  }
  const float bias = p.bias ? widen(static_cast<const T*>(p.bias)[slot]) : 0.f;
  __syncthreads();
  if (!active || x < start || x >= start + chains.inner) return;

  T* output = settled(p.output.at<T>(block.rest, slot) + z * v.slice_size());
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (y + r * d >= v.height) break;
    Vector<float, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto neighbour = [&](int side) {
        int at = mirror(min(x + i, v.width - 1) + (2 * side - 1) * d, v.width) - (start - chains.halo);
        return shifted[side][r][at & 3][first_thread + (at >> 2)];
      };
      float sum = neighbour(0) + accumulators[r][1][i] + neighbour(1) + bias;
      result[i] = p.relu ? relu(sum) : sum;
    }
    store_some<Aligned>(output + uint32_t((y + r * d) * v.pitch + x), narrow<T>(result), v.width - x);
  }
}

// For f64, huge slices, and dilations beyond a segment's halo.
template <class T>
__global__ void plain_layer_kernel(const __grid_constant__ LayerParams p) {
  await_previous_kernel();
  const Volume& v = p.volume;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, plane = index / v.size();
  const int64_t sample = plane / p.slots, slot = plane % p.slots, pixel = index % v.size();
  if (sample >= v.batch) return;
  const int z = pixel / v.slice_size(), y = pixel / v.pitch % v.height, x = pixel % v.pitch, d = p.dilation;
  if (x >= v.width) return;

  Acc<T> sum = p.bias ? widen(static_cast<const T*>(p.bias)[slot]) : 0;
  for (int tap = 0; tap < v.taps(); ++tap) {
    const T* input = p.input.at<T>(sample, 0) +
                     mirror(z + (tap / 9 - v.z_taps / 2) * d, v.depth) * v.slice_size() +
                     int64_t(mirror(y + (tap / 3 % 3 - 1) * d, v.height)) * v.pitch +
                     mirror(x + (tap % 3 - 1) * d, v.width);
    const Acc<T>* w = static_cast<const Acc<T>*>(p.weights.data) + slot * p.weights.slot_stride + tap;
    for (int64_t c = 0; c < p.channels; ++c)
      sum += w[c * v.taps()] * widen(input[c * p.input.channel_stride]);
  }
  p.output.at<T>(sample, slot)[pixel] = T(p.relu ? relu(sum) : sum);
}

template <class T, int Rows, bool Aligned>
Error launch_chains(const LayerParams& p, const Target& target) {
  const Volume& v = p.volume;
  const int64_t blocks = v.batch * v.depth * p.chains.blocks_per_slice * p.chains.segments * p.slots;
  const int threads = p.chains.chains_per_block * p.chains.threads_per_chain;
  return v.z_taps == 1 ? launch<layer_kernel<T, Rows, 1, Aligned>>(target, blocks, threads, 0, p)
                       : launch<layer_kernel<T, Rows, 3, Aligned>>(target, blocks, threads, 0, p);
}

template <class T>
Error launch_layer(const LayerParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.chains.rows == 2 && p.loads == Loads::Scalar) return launch_chains<T, 2, false>(p, target);
    if (p.chains.rows == 2 && p.loads == Loads::Vector) return launch_chains<T, 2, true>(p, target);
    if (p.chains.rows == 4 && p.loads == Loads::Vector) return launch_chains<T, 4, true>(p, target);
  }
  if (p.chains.rows != 0 || p.splits > 0) return no_instantiation();
  const int64_t pixels = p.volume.batch * p.volume.size() * p.slots;
  return launch<plain_layer_kernel<T>>(target, ceil_div(pixels, kThreads), kThreads, 0, p);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(msd_layer, LayerParams, launch_layer)

}  // namespace tch_ops::msd
