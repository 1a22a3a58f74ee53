// The sums of forward_group.cu for half precision, on tensor cores. A product takes 16 pixels of a row in 8
// channels, and one row of one slot's taps.
#include "common/mma.cuh"
#include "ops/msd/group.cuh"

namespace tch_ops::msd {
namespace {

// A warp has two rows of the tile.
constexpr int kTile = 32, kThreads = 512, kChannels = 8, kStages = 3, kRowBytes = 2 * kTile;
constexpr int kFragments = 3 * kSlots, kWeightBytes = kFragments * 32 * 4, kMostShared = 99 * 1024;

// The padding keeps the channels of a matrix on different banks.
__host__ __device__ constexpr int channel_bytes(int halo) { return (kTile + 2 * halo) * kRowBytes + 16; }
__host__ __device__ constexpr int stage_bytes(int halo) {
  return kWeightBytes + kChannels * channel_bytes(halo);
}

template <class T>
__global__ __launch_bounds__(kThreads, 1) void group_kernel(const __grid_constant__ GroupParams p, int halo) {
  await_previous_kernel();
  const Volume& v = p.volume;
  Digits block{blockIdx.x};
  const int left = block.next(ceil_div(v.width, kTile)) * kTile,
            top = block.next(ceil_div(v.height, kTile)) * kTile;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, steps = ceil_div(p.channels, kChannels);

  // A thread copies eight pixels from every 16th row of one channel.
  const int own_channel = threadIdx.x / 64, own_row = threadIdx.x / 4 % 16,
            own_x = left + threadIdx.x % 4 * 8;
  uint32_t sources[4];
#pragma unroll
  for (int pass = 0; pass < 4; ++pass)
    sources[pass] = mirror(top - halo + own_row + 16 * pass, v.height) * v.width + own_x;
  auto fetch = [&](int step) {
    const int channel = step * kChannels + own_channel;
    const bool present = channel < p.channels && own_x < v.width;
    const T* plane = settled(p.input.at<T>(block.rest, min(channel, p.channels - 1)));
    char* target = dynamic_shared + unsigned(step) % kStages * stage_bytes(halo) + kWeightBytes +
                   own_channel * channel_bytes(halo) + threadIdx.x % 64 * 16;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      if (step < steps && own_row + 16 * pass < kTile + 2 * halo)
        copy_async<8>(reinterpret_cast<T*>(target + 16 * pass * kRowBytes),
                      plane + (present ? sources[pass] : 0), present);
    }
    commit_copies();
  };
  // Each of the first warps prepares one fragment of weights. They were halves, so they convert back exactly.
  const float* own_taps =
      static_cast<const float*>(p.weights.data) + warp / 3 * p.weights.slot_stride + warp % 3 * 3 + lane / 4;
  auto weights_of = [&](int step) {
    auto tap = [&](int channel) {
      return warp < kFragments && lane < 12 && channel < p.channels ? own_taps[channel * 9u] : 0.f;
    };
    return Pack<float, 2>{tap(step * kChannels + lane % 4 * 2), tap(step * kChannels + lane % 4 * 2 + 1)};
  };

  fetch(0);
  fetch(1);
  auto next_weights = weights_of(0);
  float sums[kSlots][2][2][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    char* stage = dynamic_shared + unsigned(step) % kStages * stage_bytes(halo);
    if (warp < kFragments) store(reinterpret_cast<T*>(stage) + 2 * threadIdx.x, narrow<T>(next_weights));
    next_weights = weights_of(step + 1);
    await_copies<kStages - 2>();
    __syncthreads();
    fetch(step + 2);

    const uint32_t centre = shared_address(stage + kWeightBytes + lane % 8 * channel_bytes(halo) +
                                           (halo + 2 * warp) * kRowBytes + lane / 8 * 16);
    const Pack<uint32_t, 4> middle[2] = {load_matrices<true>(centre),
                                         load_matrices<true>(centre + kRowBytes)};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const uint32_t taps = reinterpret_cast<const uint32_t*>(stage)[i * 32 + lane];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto pixels =
            i % 3 == 1 ? middle[r]
                       : load_matrices<true>(centre + (r + (i % 3 - 1) * p.dilations[i / 3]) * kRowBytes);
        multiply_add_short<T>(sums[i / 3][r][0], pixels[0], pixels[1], taps);
        multiply_add_short<T>(sums[i / 3][r][1], pixels[2], pixels[3], taps);
      }
    }
  }

  // Only three of a product's eight columns are taps.
#pragma unroll
  for (int i = 0; i < 2 * kSlots; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    if (column >= 3) continue;
    float* plane =
        p.sums.plane(v, i / 2, column, block.rest) + (int64_t(top + 2 * warp) * v.width + left + lane / 4);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int r = k / 4, x = k % 4 * 8;
      if (top + 2 * warp + r < v.height && left + x < v.width)
        plane[r * v.width + x] = sums[i / 2][r][k % 4 / 2][k % 2 * 2 + i % 2];
    }
  }
}

}  // namespace

template <class T>
std::optional<Error> try_group_on_tensor_cores(const GroupParams& p, int halo, const Target& target) {
  const Volume& v = p.volume;
  const bool is_aligned =
      alignment_of<T>({p.input.data}, v.width | p.input.batch_stride | p.input.channel_stride) == 8;
  if (!is_aligned || kStages * stage_bytes(halo) > kMostShared) return {};
  return launch<group_kernel<T>>(target, v.batch * ceil_div(v.height, kTile) * ceil_div(v.width, kTile),
                                 kThreads, kStages * stage_bytes(halo), p, halo);
}

template std::optional<Error> try_group_on_tensor_cores<__half>(const GroupParams&, int, const Target&);
template std::optional<Error> try_group_on_tensor_cores<__nv_bfloat16>(const GroupParams&, int,
                                                                       const Target&);

}  // namespace tch_ops::msd
