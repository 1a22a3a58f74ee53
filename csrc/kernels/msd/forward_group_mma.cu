// The column sums of forward_group.cu in halves, on the tensor cores: M is 16 pixels of a row, N one row of
// one slot's taps, and K eight channels.
//
// Tile:   32 x 32 pixels, eight channels at a time.
// Loads:  All threads stage the tiles by cp.async, and the first 15 warps one fragment of weights each.
// Math:   Sixteen warps with mma.sync, each with two rows.
// Shared: Three stages, up to 99 KB.
// Bound:  ldmatrix: each fragment of pixels meets one of weights.
#include "kernels/msd/msd.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::msd {
namespace {

// A warp has two rows of the tile.
constexpr int kTile = 32, kThreads = 512, kChannels = 8, kStages = 3, kRowBytes = 2 * kTile;
constexpr int kFragments = 3 * kGroupSlots, kWeightBytes = kFragments * 32 * 4;

// The padding keeps the channels of a matrix on different banks.
__host__ __device__ constexpr int channel_bytes(int halo) { return (kTile + 2 * halo) * kRowBytes + 16; }
__host__ __device__ constexpr int stage_bytes(int halo) {
  return kWeightBytes + kChannels * channel_bytes(halo);
}
static_assert(kStages * stage_bytes(kMaxMmaHalo) <= 99 * 1024);

template <class T>
__global__ __launch_bounds__(kThreads, 1) void group_mma_kernel(const __grid_constant__ GroupParams p) {
  await_previous_kernel();
  const int halo = p.halo;
  const Volume& v = p.volume;
  Digits block{blockIdx.x};
  const int left = block.next(ceil_div(v.width, kTile)) * kTile,
            top = block.next(ceil_div(v.height, kTile)) * kTile;
  const ChannelSplit split(p, block.next(ceil_div(p.channels, p.split_channels)));
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, k_tiles = ceil_div(split.count, kChannels);

  // A thread copies eight pixels from every 16th row of one channel.
  const int own_channel = threadIdx.x / 64, own_row = threadIdx.x / 4 % 16,
            own_x = left + threadIdx.x % 4 * 8;
  uint32_t sources[4];
#pragma unroll
  for (int pass = 0; pass < 4; ++pass)
    sources[pass] = mirror(top - halo + own_row + 16 * pass, v.height) * v.pitch + own_x;
  auto fetch = [&](int k_tile) {
    const int channel = k_tile * kChannels + own_channel;
    const bool present = channel < split.count && own_x < v.width;
    const T* plane = settled(p.input.at<T>(block.rest, split.first + min(channel, split.count - 1)));
    char* target = dynamic_shared + unsigned(k_tile) % kStages * stage_bytes(halo) + kWeightBytes +
                   own_channel * channel_bytes(halo) + threadIdx.x % 64 * 16;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      if (k_tile < k_tiles && own_row + 16 * pass < kTile + 2 * halo)
        cp_async<8>(reinterpret_cast<T*>(target + 16 * pass * kRowBytes),
                    plane + (present ? sources[pass] : 0), present);
    }
    cp_async_commit();
  };
  // Each of the first warps prepares one fragment of weights. They were halves, so they convert back exactly.
  const float* own_taps =
      static_cast<const float*>(p.weights.data) + warp / 3 * p.weights.slot_stride + warp % 3 * 3 + lane / 4;
  auto weights_of = [&](int k_tile) {
    auto tap = [&](int channel) {
      return warp < kFragments && lane < 12 && channel < split.count ? own_taps[(split.first + channel) * 9u]
                                                                     : 0.f;
    };
    return Vector<float, 2>{tap(k_tile * kChannels + lane % 4 * 2),
                            tap(k_tile * kChannels + lane % 4 * 2 + 1)};
  };

  fetch(0);
  fetch(1);
  auto next_weights = weights_of(0);
  float accumulators[kGroupSlots][2][2][4] = {};
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    char* stage = dynamic_shared + unsigned(k_tile) % kStages * stage_bytes(halo);
    if (warp < kFragments) store(reinterpret_cast<T*>(stage) + 2 * threadIdx.x, narrow<T>(next_weights));
    next_weights = weights_of(k_tile + 1);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(k_tile + 2);

    const uint32_t centre = shared_address(stage + kWeightBytes + lane % 8 * channel_bytes(halo) +
                                           (halo + 2 * warp) * kRowBytes + lane / 8 * 16);
    const Vector<uint32_t, 4> middle[2] = {ldmatrix<true>(centre), ldmatrix<true>(centre + kRowBytes)};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const uint32_t taps = reinterpret_cast<const uint32_t*>(stage)[i * 32 + lane];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto pixels = i % 3 == 1
                                ? middle[r]
                                : ldmatrix<true>(centre + (r + (i % 3 - 1) * p.dilations[i / 3]) * kRowBytes);
        mma_k8<T>(accumulators[i / 3][r][0], pixels[0], pixels[1], taps);
        mma_k8<T>(accumulators[i / 3][r][1], pixels[2], pixels[3], taps);
      }
    }
  }

  // Only three of an mma's eight columns are taps.
#pragma unroll
  for (int i = 0; i < 2 * kGroupSlots; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    if (column >= 3) continue;
    float* plane = column_sums_of(p.column_sums, v, split.index * kGroupSlots + i / 2, column, block.rest) +
                   (int64_t(top + 2 * warp) * v.pitch + left + lane / 4);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int r = k / 4, x = k % 4 * 8;
      if (top + 2 * warp + r < v.height && left + x < v.width)
        plane[r * v.pitch + x] = accumulators[i / 2][r][k % 4 / 2][k % 2 * 2 + i % 2];
    }
  }
}

}  // namespace

template <class T>
Error launch_group_mma(const GroupParams& p, const Target& target) {
  return launch<group_mma_kernel<T>>(target, group_blocks(p, kTile), kThreads, kStages * stage_bytes(p.halo),
                                     p);
}

template Error launch_group_mma<__half>(const GroupParams&, const Target&);
template Error launch_group_mma<__nv_bfloat16>(const GroupParams&, const Target&);

}  // namespace tch_ops::msd
