// Between the layers' own tensors and the dense arrays of the other kernels: packs the weights, and sums the
// records into gradients. The layers travel as kernel arguments, which a CUDA graph can capture.
#include "ops/msd/records.cuh"

namespace tch_ops::msd {

struct Layer {
  void* weight;  // contiguous; when summing, its gradient or null
  int32_t first_slot, width, channels;
  Slot slot;
};

struct Layers {
  Layer layers[100];
  int32_t count, taps;

  int64_t largest() const {
    int64_t most = 0;
    for (int i = 0; i < count; ++i)
      most = std::max(most, layers[i].width * (int64_t(layers[i].channels) * taps + 1));
    return most;
  }
};

struct PackParams {
  Layers list;
  Weights weights;
  Slot* table;
};

struct SumParams {
  Layers list;
  Records records;
  void* bias;  // may be null
};

namespace {

constexpr int kPackThreads = 256, kSumWarps = 16;

template <class T>
__global__ void pack_kernel(const __grid_constant__ PackParams p) {
  await_previous_kernel();
  Digits block{blockIdx.x};
  const Layer& layer = p.list.layers[block.next(p.list.count)];
  const int64_t index = int64_t(block.rest) * kPackThreads + threadIdx.x,
                size = int64_t(layer.channels) * p.list.taps;
  if (index < layer.width) p.table[layer.first_slot + index] = layer.slot;
  if (index >= layer.width * size) return;
  auto* packed = static_cast<Acc<T>*>(const_cast<void*>(p.weights.data));
  packed[(layer.first_slot + index / size) * p.weights.slot_stride + index % size] =
      widen(static_cast<const T*>(layer.weight)[index]);
}

// Each lane has one value: a slot's weights and then its bias. The warps share the parts.
template <class T>
__global__ void sum_kernel(const __grid_constant__ SumParams p) {
  __shared__ Acc<T> sums[kSumWarps][32];
  await_previous_kernel();
  Digits block{blockIdx.x};
  const Layer& layer = p.list.layers[block.next(p.list.count)];
  const int taps = p.list.taps, z_taps = taps / 9;
  const int64_t index = int64_t(block.rest) * 32 + threadIdx.x, size = int64_t(layer.channels) * taps;
  const int64_t output = index / (size + 1), element = index % (size + 1);
  const bool is_bias = element == size, wanted = output < layer.width && (is_bias ? p.bias : layer.weight);
  const int slot = layer.first_slot + output, channel = is_bias ? 0 : element / taps, tap = element % taps;

  Acc<T> sum = 0;
  if (wanted) {
    const int slice = slot * z_taps + (is_bias ? z_taps / 2 : tap / 9);
    const int offset = is_bias ? kRecordBias : channel % kRecordChannels * 9 + tap % 9;
#pragma unroll 8
    for (int part = threadIdx.y; part < p.records.parts; part += kSumWarps) {
      sum += p.records.at<Acc<T>>(part, slice, channel / kRecordChannels)[offset];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !wanted) return;
  for (int warp = 1; warp < kSumWarps; ++warp) sum += sums[warp][threadIdx.x];
  (is_bias ? static_cast<T*>(p.bias)[slot] : static_cast<T*>(layer.weight)[output * size + element]) = T(sum);
}

template <class T>
Error launch_pack(const PackParams& p, const Target& target) {
  return launch<pack_kernel<T>>(target, p.list.count * ceil_div(p.list.largest(), kPackThreads), kPackThreads,
                                0, p);
}

template <class T>
Error launch_sum(const SumParams& p, const Target& target) {
  return launch<sum_kernel<T>>(target, p.list.count * ceil_div(p.list.largest(), 32), dim3(32, kSumWarps), 0,
                               p);
}

}  // namespace

TCH_OPS_KERNEL(msd_pack, PackParams, launch_pack)
TCH_OPS_KERNEL(msd_sum, SumParams, launch_sum)

}  // namespace tch_ops::msd
