// The wgrad of the direct convolution: a GEMM whose K is the pixels, split over blocks. gemm/split_k.cu adds
// up.
//
// Tile:   A slab's channels under all taps (M), up to 64 filters (N), and up to 512 pixels (K).
// Loads:  All threads stage the input's patch and the gradient's tile.
// Math:   Eight warps with mma.sync, each with 5 to 9 M tiles of 16 and 8 or 16 filters. Spare warps share
//         the pixels.
// Shared: Two stages of both, up to 44 KB each.
// Bound:  ldmatrix, or with very few channels the staging.
#include "kernels/conv/patch.cuh"

namespace tch_ops::conv {

namespace {

// Which element of which of an M tile's units a lane's accumulators belong to. Floats are dealt so that they
// load in pairs.
template <class T>
__device__ int2 unit_and_element(int lane, int half) {
  return sizeof(T) == 2 ? int2{half, lane / 4} : int2{lane / 8, lane / 4 % 2 * 2 + half};
}

template <class T, int MTiles, int NTiles>
__global__ __launch_bounds__(kThreads,
                             2) void direct_wgrad_kernel(const __grid_constant__ DirectWgradParams p) {
  constexpr int kTileUnits = 16 / kChunk<T>, kTileK = 32 / sizeof(T);
  __shared__ int pixel_offsets[kMaxPixels];
  const Division& d = p.division;
  const int lane = threadIdx.x % 32, chunks = p.patch.chunks.divisor,
            stage_bytes = p.patch.bytes() + p.grad.bytes();
  Digits block{blockIdx.x}, warps{__shfl_sync(kAllLanes, threadIdx.x / 32, 0)};
  const int first_filter = block.next(d.filter_sets()) * d.block_filter_tiles * p.tile_filters,
            own_filter = warps.next(d.block_filter_tiles) * p.tile_filters;
  const int slab = block.next(d.slabs), first_bundle = block.next(d.bundle_sets()) * d.block_bundles,
            own_bundle = warps.next(d.block_bundles);
  const int all_m_tiles = ceil_div(d.units(p.patch), kTileUnits), share = ceil_div(all_m_tiles, p.unit_warps);
  const int first_m_tile = warps.next(p.unit_warps) * share, m_tiles = min(share, all_m_tiles - first_m_tile),
            pixel_warp = warps.rest;

  for (int index = threadIdx.x; index < kMaxPixels; index += kThreads)
    pixel_offsets[index] = p.patch.offset(p.tiling.within(index));
  int units[MTiles];
#pragma unroll
  for (int i = 0; i < MTiles; ++i) {
    const int unit = (first_m_tile + i) * kTileUnits + (sizeof(T) == 2 ? lane / 8 % 2 : lane / 8);
    units[i] = own_bundle * chunks * p.patch.plane_bytes + d.unit_offset(p.patch, unit) +
               (sizeof(T) == 2 ? 0 : lane / 4 % 2 * 8);
  }
  const int own_pixel = sizeof(T) == 2 ? lane / 16 * 8 + lane % 8 : lane % 4;
  const int grad_plane = own_bundle * p.grad.chunks.divisor + own_filter / kChunk<T> +
                         (sizeof(T) == 2 ? NTiles == 2 && lane & 8 : lane / 16);
  const int grad_offset =
      p.patch.bytes() + grad_plane * p.grad.plane_bytes + (sizeof(T) == 2 ? 0 : lane / 4 % 4 * 4);
  __shared__ Strip strips[2][kThreads];
  static_assert(sizeof(pixel_offsets) + sizeof(strips) + 2 * kMaxStageBytes <= kLeastSharedBytes);
  strips[0][threadIdx.x] = own_strip<T>(p.patch, first_bundle),
  strips[1][threadIdx.x] = own_strip<T>(p.grad, first_bundle);
  // The last K tile of a tile also reads the pixels after it, which are never staged.
  for (int i = threadIdx.x; i < 2 * stage_bytes / 16; i += kThreads)
    reinterpret_cast<uint4*>(dynamic_shared)[i] = {};
  const int tile_pixels = p.tiling.samples * p.tiling.sides[0].divisor * p.tiling.sides[1].divisor;
  await_previous_kernel();

  float accumulators[MTiles][NTiles][4] = {};
  auto add = [&](const char* stage, int pixel) {
    const char *grads = stage + grad_offset + pixel * 16, *near = stage + pixel_offsets[pixel];
    const char* far = sizeof(T) == 4 ? stage + pixel_offsets[pixel + 4] : nullptr;
    Vector<uint32_t, 4> filters;
    if constexpr (sizeof(T) == 2) {
      filters = ldmatrix<true>(shared_address(grads));
    } else {
      const auto *first = reinterpret_cast<const uint32_t*>(grads),
                 *second = first + (NTiles - 1) * p.grad.plane_bytes / 2;
      filters = {first[0], second[0], first[16], second[16]};
    }
#pragma unroll
    for (int i = 0; i < MTiles; ++i) {
      Vector<uint32_t, 4> channels;
      if constexpr (sizeof(T) == 2) {
        channels = ldmatrix<true>(shared_address(near + units[i]));
      } else {
        const auto low = load<2>(reinterpret_cast<const uint32_t*>(near + units[i])),
                   high = load<2>(reinterpret_cast<const uint32_t*>(far + units[i]));
        channels = {low[0], low[1], high[0], high[1]};
      }
#pragma unroll
      for (int j = 0; j < NTiles; ++j) mma<T>(accumulators[i][j], channels, filters[j], filters[j + 2]);
    }
  };

  // The first round only stages.
  int buffer = stage_bytes;
#pragma unroll 1
  for (int64_t next = block.rest; next < p.tiling.tiles + p.splits;
       next += p.splits, buffer = stage_bytes - buffer) {
    cp_async_wait<0>();
    __syncthreads();
    if (next < p.tiling.tiles) {
      char* target = dynamic_shared + stage_bytes - buffer;
      stage<T>(p.patch, target, strips[0][threadIdx.x], p.tiling.corner(next), slab * chunks);
      stage<T>(p.grad, target + p.patch.bytes(), strips[1][threadIdx.x], p.tiling.corner(next),
               first_filter / kChunk<T>);
    }
    cp_async_commit();
    if (next == block.rest) continue;
#pragma unroll 1
    for (int first = pixel_warp * kTileK; first < tile_pixels; first += p.pixel_warps * kTileK)
      add(dynamic_shared + buffer, first + own_pixel);
  }

  // The warps that shared the pixels add their accumulators one after the other.
  auto* shared =
      reinterpret_cast<Vector<float, 4>*>(dynamic_shared) + threadIdx.x % (kThreads / p.pixel_warps);
#pragma unroll 1
  for (int giver = 1; giver < p.pixel_warps; ++giver) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < NTiles * MTiles; ++i) {
      if (pixel_warp == giver) memcpy(shared + i * kThreads / 2, accumulators[i / NTiles][i % NTiles], 16);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * NTiles * MTiles; ++i) {
      if (pixel_warp == 0)
        accumulators[i / 4 / NTiles][i / 4 % NTiles][i % 4] += shared[i / 4 * kThreads / 2][i % 4];
    }
  }
  if (pixel_warp > 0) return;

  const int pitch = round_up(d.taps[0] * d.taps[1] * d.group_channels, 4);
  float* lines[2 * NTiles];
  int first_channels[2 * NTiles];
#pragma unroll
  for (int j = 0; j < 2 * NTiles; ++j) {
    const int within = j / 2 * 8 + lane % 4 * 2 + j % 2, filter = first_filter + own_filter + within,
              own_group = filter / d.group_filters;
    const int group = (first_bundle + own_bundle) * d.bundle_groups + own_group;
    const bool exists = own_group < d.bundle_groups && group < d.groups;
    lines[j] = exists ? p.partials + ((int64_t(block.rest) * d.groups + group) * d.group_filters +
                                      filter % d.group_filters) *
                                         pitch
                      : nullptr;
    first_channels[j] = own_group * d.group_channels;
  }
#pragma unroll
  for (int i = 0; i < 2 * MTiles; ++i) {
    const int2 own = unit_and_element<T>(lane, i % 2);
    uint32_t tap = (first_m_tile + i / 2) * kTileUnits + own.x;
    if (i / 2 >= m_tiles || tap >= d.units(p.patch)) continue;
    const int channel = (slab * chunks + p.patch.chunks.divmod(tap)) * kChunk<T> + own.y;
#pragma unroll
    for (int j = 0; j < 2 * NTiles; ++j) {
      const unsigned within = channel - first_channels[j];
      if (lines[j] && within < d.group_channels)
        lines[j][tap * d.group_channels + within] = accumulators[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
}

template <class T, int MTiles, int NTiles>
Error launch_tiles(const DirectWgradParams& p, const Target& target) {
  const Division& d = p.division;
  const int64_t blocks = int64_t(d.filter_sets()) * d.slabs * d.bundle_sets() * p.splits;
  const int shared = std::max(2 * (p.patch.bytes() + p.grad.bytes()), MTiles * NTiles * 16 * kThreads / 2);
  return launch<direct_wgrad_kernel<T, MTiles, NTiles>>(target, blocks, kThreads, shared, p);
}

template <class T>
Error launch_wgrad(const DirectWgradParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.m_tiles == 5 && p.tile_filters == 8) return launch_tiles<T, 5, 1>(p, target);
    if (p.m_tiles == 7 && p.tile_filters == 16) return launch_tiles<T, 7, 2>(p, target);
    if (p.m_tiles == 9 && p.tile_filters == 16) return launch_tiles<T, 9, 2>(p, target);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(conv_direct_wgrad, DirectWgradParams, launch_wgrad)

}  // namespace tch_ops::conv
