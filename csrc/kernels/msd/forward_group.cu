// Feeds five slots from one read of the channels that precede them all. This is most of a deep block's
// forward arithmetic; forward_layer.cu finishes the column sums that it leaves.
//
// Tile:   32 x 32 pixels, one channel at a time. Where the tiles are few, several blocks split the channels.
// Loads:  All threads stage the tile, with a halo above and below, and the five slots' taps, by cp.async.
// Math:   FFMA, with 120 accumulators in each thread.
// Shared: Four stages.
// Bound:  FFMA.
#include "kernels/msd/msd.cuh"

namespace tch_ops::msd {

namespace {

// A thread has four pixels in each of two rows.
constexpr int kTile = 32, kThreads = 128, kRowsPerPass = kThreads / (kTile / 4), kStages = 4;
constexpr int kWeightBytes = 256, kWeightPitch = 12, kPasses = (kTile + 2 * kMaxHalo) / kRowsPerPass;
static_assert(kTile == 2 * kRowsPerPass && kGroupSlots * kWeightPitch * 4 <= kWeightBytes);

// Byte distances in shared memory, worked out on the host so that they cost no registers.
struct Layout {
  int halo, stage, centre, above[kGroupSlots], below[kGroupSlots];
};

// `Far` also takes a halo beyond kMaxHalo, for whose rows no register is left.
template <class T, bool Aligned, bool Far>
__global__ __launch_bounds__(kThreads, 3) void group_kernel(const __grid_constant__ GroupParams p,
                                                            const __grid_constant__ Layout layout) {
  await_previous_kernel();
  const Volume& v = p.volume;
  Digits block{blockIdx.x};
  const int x = block.next(ceil_div(v.width, kTile)) * kTile + threadIdx.x % 8 * 4;
  const int row = threadIdx.x / 8, y = block.next(ceil_div(v.height, kTile)) * kTile + row;
  const ChannelSplit split(p, block.next(ceil_div(p.channels, p.split_channels)));
  char* const own = dynamic_shared + threadIdx.x * 4 * sizeof(T);

  auto source_of = [&](int pass) -> uint32_t {
    return mirror(y - layout.halo + pass * kRowsPerPass, v.height) * v.pitch + (x < v.width ? x : 0);
  };
  uint32_t sources[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) sources[pass] = settled(source_of(pass));
  // A slot's nine taps are copied by the first nine of twelve threads.
  const bool copies_weight = threadIdx.x < kGroupSlots * kWeightPitch && threadIdx.x % kWeightPitch < 9;
  const float* weight =
      settled(static_cast<const float*>(p.weights.data) + threadIdx.x / kWeightPitch * p.weights.slot_stride +
              split.first * 9 + threadIdx.x % kWeightPitch);
  auto fetch = [&](int channel) {
    if (channel < split.count) {
      const int stage = unsigned(channel) % kStages * layout.stage;
      const T* plane = settled(p.input.at<T>(block.rest, split.first + channel));
      auto has_row = [&](int pass) {
        return pass < 2 || row < kTile + 2 * layout.halo - pass * kRowsPerPass;
      };
      auto copy = [&](int pass, uint32_t source) {
        cp_async_some<4, Aligned>(
            reinterpret_cast<T*>(own + stage + kWeightBytes) + pass * kRowsPerPass * kTile, plane + source,
            Aligned ? 4 : v.width - x);
      };
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (has_row(pass)) copy(pass, sources[pass]);
      }
      if constexpr (Far) {
#pragma unroll 1
        for (int pass = kPasses; has_row(pass); ++pass) copy(pass, source_of(pass));
      }
      if (copies_weight)
        cp_async<1>(reinterpret_cast<float*>(dynamic_shared + stage) + threadIdx.x, weight + channel * 9u);
    }
    cp_async_commit();
  };

  float accumulators[kGroupSlots][2][3][4] = {};
#pragma unroll 1
  for (int channel = 0; channel < kStages - 1; ++channel) fetch(channel);
#pragma unroll 1
  for (int channel = 0; channel < split.count; ++channel) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(channel + kStages - 1);

    const int stage = unsigned(channel) % kStages * layout.stage;
    auto pixels_at = [&](int distance, int r) {
      return widen(load<4>(reinterpret_cast<const T*>(own + (stage + distance)) + r * kRowsPerPass * kTile));
    };
    const Vector<float, 4> middle[2] = {pixels_at(layout.centre, 0), pixels_at(layout.centre, 1)};
#pragma unroll
    for (int slot = 0; slot < kGroupSlots; ++slot) {
      const float* taps = reinterpret_cast<const float*>(dynamic_shared + stage) + slot * kWeightPitch;
      const Vector<float, 4> w[3] = {load<4>(taps), load<4>(taps + 4), {taps[8]}};
#pragma unroll
      for (int ky = 0; ky < 3; ++ky) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const Vector<float, 4> pixels =
              ky == 1 ? middle[r] : pixels_at(ky == 0 ? layout.above[slot] : layout.below[slot], r);
#pragma unroll
          for (int tap = 3 * ky; tap < 3 * ky + 3; ++tap) {
#pragma unroll
            for (int i = 0; i < 4; ++i) accumulators[slot][r][tap % 3][i] += w[tap / 4][tap % 4] * pixels[i];
          }
        }
      }
    }
  }

  if (x >= v.width) return;
#pragma unroll
  for (int i = 0; i < kGroupSlots * 3; ++i) {
    float* plane = column_sums_of(p.column_sums, v, split.index * kGroupSlots + i / 3, i % 3, block.rest);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* s = accumulators[i / 3][r][i % 3];
      const int line = y + r * kRowsPerPass;
      if (line < v.height) store<4>(plane + (line * column_sums_pitch(v) + x), {s[0], s[1], s[2], s[3]});
    }
  }
}

template <class T>
Error launch_group(const GroupParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    if (p.loads == Loads::Mma) return launch_group_mma<T>(p, target);
  }
  if constexpr (is_double<T>) {
    return no_instantiation();
  } else {
    auto row_start = [](int row) { return int(kWeightBytes + row * kTile * sizeof(T)); };
    Layout layout{p.halo, row_start(kTile + 2 * p.halo), row_start(p.halo)};
    for (int slot = 0; slot < kGroupSlots; ++slot) {
      layout.above[slot] = row_start(p.halo - p.dilations[slot]);
      layout.below[slot] = row_start(p.halo + p.dilations[slot]);
    }
    const int64_t blocks = group_blocks(p, kTile);
    const size_t shared = kStages * layout.stage;
    if (p.loads != Loads::Vector)
      return launch<group_kernel<T, false, true>>(target, blocks, kThreads, shared, p, layout);
    return with_flag(p.halo > kMaxHalo, [&](auto is_far) {
      return launch<group_kernel<T, true, is_far()>>(target, blocks, kThreads, shared, p, layout);
    });
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(msd_group, GroupParams, launch_group)

}  // namespace tch_ops::msd
