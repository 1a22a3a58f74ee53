// The mixed-scale dense kernels. A *slot* is one output channel of one layer.
#pragma once

#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::msd {

// The widest halo that dgrad stages, and for which a group's loads are unrolled.
constexpr int kMaxHalo = 16;

// An image is a volume of depth 1 with one tap along z. The tiled kernels index a slice with 32 bits.
struct Volume {
  int64_t batch;
  int32_t depth, height, width, z_taps;
  // From one row to the next, in all planes. Wgrad needs zeros after the input's rows; else any values may
  // follow.
  int32_t pitch;

  __host__ __device__ int64_t slice_size() const { return int64_t(height) * pitch; }
  __host__ __device__ int64_t size() const { return depth * slice_size(); }
  __host__ __device__ int taps() const { return 9 * z_taps; }
};

// Channels that are each contiguous.
struct Planes {
  void* data;
  int64_t batch_stride, channel_stride;

  template <class T>
  __device__ T* at(int64_t sample, int64_t channel) const {
    return static_cast<T*>(data) + sample * batch_stride + channel * channel_stride;
  }
};

// A tensor of any layout, with the strides of sample, channel, z, y and x.
struct Strided {
  const void* data;
  int64_t strides[5];

  template <class T>
  __device__ const T* at(int64_t sample, int channel, int z, int y, int x) const {
    return static_cast<const T*>(data) + sample * strides[0] + channel * strides[1] + z * strides[2] +
           y * strides[3] + x * strides[4];
  }
};

// Weights of accumulator type as [slot][channel][tap].
struct Weights {
  const void* data;
  int64_t slot_stride;
};

struct Slot {
  int32_t dilation;
  int32_t gradient_channels;  // how many of its weights' channels need a gradient
};

// A record holds nine taps for each of 16 channels, then the bias, then padding.
constexpr int kRecordChannels = 16, kRecordBias = 9 * kRecordChannels, kRecordSize = 160;

// Wgrad's partial sums, of accumulator type, as [split][slot][z tap][group of channels][record].
struct Records {
  void* data;
  int32_t splits, slices, groups;

  template <class A>
  __device__ A* at(int64_t split, int slice, int group) const {
    return static_cast<A*>(data) + ((split * slices + slice) * groups + group) * kRecordSize;
  }
};

struct Layer {
  void* weight;  // contiguous; when summing, its gradient or null
  int32_t first_slot, width, channels;
  Slot slot;
};

constexpr int kListLength = 100;

// The layers travel as kernel arguments, which a CUDA graph can capture.
struct Layers {
  Layer layers[kListLength];
  int32_t count, taps;
  int64_t largest;  // the most weights and biases in one layer
};

struct PackParams {
  Layers list;
  Weights weights;
  Slot* table;
};
TCH_OPS_LAUNCHER(msd_pack, PackParams);

struct SumParams {
  Layers list;
  Records records;
  void* bias;  // may be null
  int32_t sharers;
};
TCH_OPS_LAUNCHER(msd_sum, SumParams);

constexpr int kGroupSlots = 5;
// A group's stages fit the shared memory of every card up to these halos. The second is on tensor cores.
constexpr int kMaxGroupHalo = 64, kMaxMmaHalo = 15;

// Whether all rows can be accessed four elements at a time; for `Mma`, eight.
enum class Loads : int32_t { Scalar, Vector, Mma };

// The forward pass keeps three *column sums* per pixel, one for each column of taps. Between kernels they are
// stored as [split][slot][column][sample][row][pitch rounded up to 4]. A *split* is a range of the channels.
struct GroupParams {
  Volume volume;
  Planes input;
  Weights weights;
  float* column_sums;
  int32_t channels, split_channels;
  int32_t dilations[kGroupSlots], halo;
  Loads loads;
};
TCH_OPS_LAUNCHER(msd_group, GroupParams);

constexpr int kLayerThreads = 256;

// A thread has four pixels in each row of a *chain*: rows one dilation apart, which share their loads.
// A block has some chains of one segment of the rows.
struct Chains {
  int32_t rows;  // in a chain; 0 for the plain kernel, which has a thread for each pixel
  int32_t segments, inner, halo, threads_per_chain;
  int32_t chains_per_phase, chains_per_block, blocks_per_slice;
};

struct LayerParams {
  Volume volume;
  Planes input, output;
  Weights weights;
  float* column_sums;  // of so many `splits`, which may be 0
  const void* bias;    // may be null
  int32_t splits, channels, slots, dilation, relu;
  // Whether the next launch may start early. That suits a chain of short layers; larger blocks would crowd on
  // the SMs that are free first.
  int32_t starts_next;
  Chains chains;
  Loads loads;
};
TCH_OPS_LAUNCHER(msd_layer, LayerParams);

constexpr int kDgradChannels = 8;  // the most that a block has

// The *errors* of a slot are its gradients before the ReLU.
struct DgradParams {
  Volume volume;
  Planes errors;
  Weights weights;
  const Slot* table;
  // The accumulators start from `incoming`; else from `partial` if `resumes`; else from zero.
  Strided incoming;
  // Of accumulator type. It takes the channels below `first_finished`, and `output` the others.
  Planes partial, output;
  // The forward result, whose ReLU masks the channels from `first_masked` on.
  Planes activations;
  int32_t slots, channels, resumes, first_finished, first_masked, max_dilation;
  int32_t block_channels;  // 0 for the plain kernel, which has a thread for each pixel
  Loads loads;
};
TCH_OPS_LAUNCHER(msd_dgrad, DgradParams);

constexpr int kWgradWidth = 32, kWgradRows = 8, kWgradWarps = 8;

// In 3D, each z tap of a slot (a *slice* of its weights) counts as a slot.
struct WgradParams {
  Volume volume;
  Planes input, errors;
  const Slot* table;
  Records records;
  int32_t channels;
  int32_t warps_per_slice;  // 1; or all, which then share the rows, each as a split of its own
  int32_t is_aligned;       // whether the input's rows can be accessed four elements at a time
  int32_t uses_mma;
};
TCH_OPS_LAUNCHER(msd_wgrad, WgradParams);

}  // namespace tch_ops::msd
