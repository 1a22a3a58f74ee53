// Between the layers' own tensors and the dense arrays of the other kernels: packs the weights, with a thread
// for each, and adds wgrad's records into gradients. Both take about as long as a launch.
#include "common/partial_sums.cuh"
#include "kernels/msd/msd.cuh"

namespace tch_ops::msd {

namespace {

constexpr int kPackThreads = 256;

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

// One weight of one slot, or its bias, for common/partial_sums.cuh. Each layer has `largest` indices.
template <class T>
struct Weight {
  using Params = SumParams;
  const Records& records;
  T* target;
  int slice, group, offset, count = 0;

  __device__ Weight(const Params& p, int64_t index) : records(p.records) {
    if (index >= p.list.count * p.list.largest) return;
    const Layer& layer = p.list.layers[index / p.list.largest];
    const int taps = p.list.taps, z_taps = taps / 9;
    const int64_t size = int64_t(layer.channels) * taps, own = index % p.list.largest;
    const int64_t output = own / (size + 1), element = own % (size + 1);
    const bool is_bias = element == size;
    const int slot = layer.first_slot + output, channel = is_bias ? 0 : element / taps, tap = element % taps;
    slice = slot * z_taps + (is_bias ? z_taps / 2 : tap / 9), group = channel / kRecordChannels;
    offset = is_bias ? kRecordBias : channel % kRecordChannels * 9 + tap % 9;
    target =
        is_bias ? static_cast<T*>(p.bias) + slot : static_cast<T*>(layer.weight) + output * size + element;
    if (output < layer.width && (is_bias ? p.bias : layer.weight)) count = records.splits;
  }

  __device__ Vector<Acc<T>, 1> load(int split) const {
    return {records.at<Acc<T>>(split, slice, group)[offset]};
  }
  __device__ void store(Vector<Acc<T>, 1> total) const { *target = T(total[0]); }
};

template <class T>
Error launch_pack(const PackParams& p, const Target& target) {
  return launch<pack_kernel<T>>(target, p.list.count * ceil_div(p.list.largest, kPackThreads), kPackThreads,
                                0, p);
}

template <class T>
Error launch_sum(const SumParams& p, const Target& target) {
  return launch_partial_sums<Weight<T>>(p, p.list.count * p.list.largest, p.sharers, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(msd_pack, PackParams, launch_pack)
TCH_OPS_DEFINE_LAUNCHER(msd_sum, SumParams, launch_sum)

}  // namespace tch_ops::msd
