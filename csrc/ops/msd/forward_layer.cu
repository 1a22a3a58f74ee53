// Finishes slots of one layer: adds the channels that their group did not, the bias and the ReLU.
// With no group, this is the whole convolution.
#include "ops/msd/msd.cuh"

namespace tch_ops::msd {

struct LayerParams {
  Volume volume;
  Planes input, output;
  Weights weights;
  ColumnSums sums;   // may be null
  const void* bias;  // may be null
  int32_t channels, slots, dilation, relu;
};

namespace {

constexpr int kThreads = 256, kSpan = 4 * kThreads;

// A thread has four pixels in each row of a *chain*: rows one dilation apart, which share their loads.
// A block has some chains of one segment of the rows.
struct Split {
  int segments, inner, halo, threads_per_chain;
  int chains_per_phase, chains_per_block, blocks_per_slice;
};

template <class T, int Rows, int ZTaps, bool Aligned>
__global__ __launch_bounds__(kThreads,
                             Rows == 4 ? 2 : 3) void layer_kernel(const __grid_constant__ LayerParams p,
                                                                  Split split) {
  __shared__ float shifted[2][Rows][4][kThreads];
  await_previous_kernel();
  const Volume& v = p.volume;
  const int d = p.dilation;
  Digits block{blockIdx.x};
  const int slot = block.next(p.slots), start = block.next(split.segments) * split.inner;
  const int local_chain = threadIdx.x / split.threads_per_chain,
            first_thread = local_chain * split.threads_per_chain;
  const int chain = block.next(split.blocks_per_slice) * split.chains_per_block + local_chain;
  const int z = block.next(v.depth), phase = chain / split.chains_per_phase;
  const int y = phase + chain % split.chains_per_phase * Rows * d;
  const int x = start - split.halo + 4 * (threadIdx.x - first_thread);
  const bool active = phase < d && y < v.height && x >= 0 && x < v.width;

  Pack<float, 4> sums[Rows][3] = {};
  if (active) {
    if (p.sums.data) {
#pragma unroll
      for (int i = 0; i < Rows * 3; ++i) {
        sums[i / 3][i % 3] = load<4>(p.sums.plane(v, slot, i % 3, block.rest) +
                                     (min(y + i / 3 * d, v.height - 1) * ColumnSums::pitch(v) + x));
      }
    }
    uint32_t rows[Rows + 2];
#pragma unroll
    for (int r = 0; r < Rows + 2; ++r) rows[r] = mirror(y + (r - 1) * d, v.height) * v.width + x;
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
            for (int i = 0; i < 4; ++i) sums[r - tap / 3][tap % 3][i] += w[tap] * pixels[i];
          }
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shifted[0][r][i][threadIdx.x] = sums[r][0][i];
      shifted[1][r][i][threadIdx.x] = sums[r][2][i];
    }
  }
  const float bias = p.bias ? widen(static_cast<const T*>(p.bias)[slot]) : 0.f;
  __syncthreads();
  if (!active || x < start || x >= start + split.inner) return;

  T* output = settled(p.output.at<T>(block.rest, slot) + z * v.slice_size());
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (y + r * d >= v.height) break;
    Pack<float, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto neighbour = [&](int side) {
        int at = mirror(min(x + i, v.width - 1) + (2 * side - 1) * d, v.width) - (start - split.halo);
        return shifted[side][r][at & 3][first_thread + (at >> 2)];
      };
      float sum = neighbour(0) + sums[r][1][i] + neighbour(1) + bias;
      result[i] = p.relu ? relu(sum) : sum;
    }
    store_some<Aligned>(output + uint32_t((y + r * d) * v.width + x), narrow<T>(result), v.width - x);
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
  const int z = pixel / v.slice_size(), y = pixel / v.width % v.height, x = pixel % v.width, d = p.dilation;

  Acc<T> sum = p.bias ? widen(static_cast<const T*>(p.bias)[slot]) : 0;
  for (int tap = 0; tap < v.taps(); ++tap) {
    const T* input = p.input.at<T>(sample, 0) +
                     mirror(z + (tap / 9 - v.z_taps / 2) * d, v.depth) * v.slice_size() +
                     int64_t(mirror(y + (tap / 3 % 3 - 1) * d, v.height)) * v.width +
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
  Split split;
  split.halo = v.width <= kSpan ? 0 : round_up(p.dilation, 4);
  split.segments = ceil_div(v.width, kSpan - 2 * split.halo);
  split.inner = round_up(ceil_div(v.width, split.segments), 4);
  split.threads_per_chain = (split.inner + 2 * split.halo) / 4;
  split.chains_per_phase = ceil_div(ceil_div(v.height, p.dilation), Rows);
  int chains = split.chains_per_phase * p.dilation;
  // Small blocks spread more evenly over the multiprocessors.
  split.chains_per_block = std::clamp(kThreads / 2 / split.threads_per_chain, 1, chains);
  split.blocks_per_slice = ceil_div(chains, split.chains_per_block);
  int64_t blocks = v.batch * v.depth * split.blocks_per_slice * split.segments * p.slots;
  int threads = split.chains_per_block * split.threads_per_chain;
  return v.z_taps == 1 ? launch<layer_kernel<T, Rows, 1, Aligned>>(target, blocks, threads, 0, p, split)
                       : launch<layer_kernel<T, Rows, 3, Aligned>>(target, blocks, threads, 0, p, split);
}

template <class T>
Error launch_layer(const LayerParams& p, const Target& target) {
  const Volume& v = p.volume;
  const int64_t pixels = v.batch * v.size() * p.slots;
  if constexpr (!is_double<T>) {
    if (v.has_small_slices() && (v.width <= kSpan || p.dilation <= kSpan / 4)) {
      if (!p.input.has_aligned_rows<T>(v) || !p.output.has_aligned_rows<T>(v)) {
        return launch_chains<T, 2, false>(p, target);
      }
      // Long chains load less, but leave fewer threads.
      bool long_chains = pixels >= kProcessors * kSpan * 4;
      return long_chains ? launch_chains<T, 4, true>(p, target) : launch_chains<T, 2, true>(p, target);
    }
  }
  if (p.sums.data) return strdup("this layer cannot be grouped");
  return launch<plain_layer_kernel<T>>(target, ceil_div(pixels, kThreads), kThreads, 0, p);
}

}  // namespace

TCH_OPS_KERNEL(msd_layer, LayerParams, launch_layer)

}  // namespace tch_ops::msd
