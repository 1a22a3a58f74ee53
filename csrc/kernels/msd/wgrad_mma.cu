// The weight gradients in halves, on the tensor cores: M is 16 channels, N the taps, and K the pixels of a
// row.
//
// Tile:   8 x 32 pixels of 64 channels, for eight slices. A block walks down a range of such tiles.
// Loads:  All threads stage the channels by cp.async. Each lane gathers its own shifted errors through L1.
// Math:   mma.sync. A warp has one slice.
// Shared: Two stages.
// Bound:  The gathering of the errors.
#include "common/reduce.cuh"
#include "kernels/msd/wgrad.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::msd {
namespace {

// The padding spreads two channels over all banks.
constexpr int kGroups = 4, kChannels = kGroups * kRecordChannels, kPitch = (kRows + 1) * kWidth;
constexpr int kStageSize = kChannels * kPitch, kOwn = kWidth / 4;

// The error that meets the input at `at` through a tap, or -1. Near an edge a second, mirrored one does too.
__device__ int error_index(int at, int offset, bool mirrored, int size) {
  const int index = mirrored ? at - offset : at + offset;
  return at < size && (unsigned(index) < unsigned(size)) != mirrored ? mirror(index, size) : -1;
}

// A lane's pixels of one row of errors.
template <class T>
__device__ Vector<uint32_t, 4> read_errors(const T* slice, int row, const int (&columns)[kOwn], int pitch) {
  const T* line = settled(slice + int64_t(row) * pitch);
  T values[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) values[i] = (row | columns[i]) >= 0 ? line[uint32_t(columns[i])] : T(0.f);
  return {pair_of(values[0], values[1]), pair_of(values[2], values[3]), pair_of(values[4], values[5]),
          pair_of(values[6], values[7])};
}

// The eight outer taps are the columns of one product. The middle tap has another, with a column for each
// row.
template <class T>
__global__ __launch_bounds__(kWarps * 32, 2) void wgrad_mma_kernel(const __grid_constant__ WgradParams p,
                                                                   int64_t tiles) {
  await_previous_kernel();
  const Volume& v = p.volume;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), quad = lane / 4;
  Digits block{blockIdx.x};
  const int first_group = block.next(ceil_div(p.records.groups, kGroups)) * kGroups,
            first_channel = first_group * kRecordChannels;
  const int slice = block.next(ceil_div(p.records.slices, kWarps)) * kWarps + warp;
  const int slot = min(slice, p.records.slices - 1) / v.z_taps, d = p.table[slot].dilation;
  const int wanted = slice < p.records.slices ? p.table[slot].gradient_channels - first_channel : 0;
  int staged_groups = 0;
  while (staged_groups < kGroups && __syncthreads_or(wanted > staged_groups * kRecordChannels))
    ++staged_groups;
  if (staged_groups == 0) return;

  const int across = ceil_div(v.width, kWidth), ranges = p.records.splits / across,
            range = block.rest / across;
  const int64_t first_tile = tiles * range / ranges;
  const int tile_count = tiles * (range + 1) / ranges - first_tile;
  T* stages = reinterpret_cast<T*>(dynamic_shared);
  TileCursor tile(block.rest % across * kWidth, first_tile, v), fetched = tile;
  auto fetch = [&](int index) {
    const int x = fetched.left + threadIdx.x % 8 * 4, y = fetched.top + threadIdx.x / 8 % kRows;
#pragma unroll 4
    for (int c = threadIdx.x / 64; c < staged_groups * kRecordChannels; c += 4) {
      const T* source = p.input.at<T>(fetched.sample, first_channel + c) + fetched.z * v.slice_size() +
                        int64_t(y) * v.pitch + x;
      T* target = stages + index % 2 * kStageSize + c * kPitch + threadIdx.x % 64 * 4;
      const int count = y < v.height && first_channel + c < p.channels ? v.width - x : 0;
      p.is_aligned ? cp_async_some<4, true>(target, source, count)
                   : cp_async_some<4, false>(target, source, count);
    }
    cp_async_commit();
    fetched.advance(v);
  };
  fetch(0);

  const int tap = quad + quad / 4, dy = (1 - tap / 3) * d, dx = (1 - tap % 3) * d,
            dz = (v.z_taps / 2 - slice % v.z_taps) * d;
  float outer[kGroups][4] = {}, middle[kGroups][4] = {}, bias[4] = {};
#pragma unroll 1
  for (int index = 0; index < tile_count; ++index, tile.advance(v)) {
    cp_async_wait<0>();
    __syncthreads();
    if (index + 1 < tile_count) fetch(index + 1);
    if (wanted <= 0) continue;
    const T* input = stages + index % 2 * kStageSize + quad * kPitch + lane % 4 * kOwn;
    const int near_edges = (tile.left < d || tile.left + kWidth + d > v.width) |
                           (tile.top < d || tile.top + kRows + d > v.height) << 1 | (v.z_taps > 1) << 2;
    // A bit for each axis along which the errors are the mirrored ones.
#pragma unroll 1
    for (int mirrored = 0; mirrored <= near_edges; ++mirrored) {
      const int z = error_index(tile.z, dz, mirrored & 4, v.depth);
      if (mirrored & ~near_edges || z < 0) continue;
      const T* errors = p.errors.at<T>(tile.sample, slot) + z * v.slice_size();
      int columns[kOwn];
      auto find_columns = [&](int offset) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i)
          columns[i] = error_index(tile.left + lane % 4 * kOwn + i, offset, mirrored & 1, v.width);
      };
      find_columns(0);
      const auto centres =
          read_errors(errors, error_index(tile.top + quad, 0, mirrored & 2, v.height), columns, v.pitch);
      find_columns(dx);
#pragma unroll 1
      for (int first_row = 0; first_row < kRows; first_row += 2) {
        Vector<uint32_t, 4> shifted[2];
#pragma unroll
        for (int r = 0; r < 2; ++r)
          shifted[r] = read_errors(errors, error_index(tile.top + first_row + r, dy, mirrored & 2, v.height),
                                   columns, v.pitch);
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
          if (g * kRecordChannels >= wanted) break;
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const T* row = input + g * kRecordChannels * kPitch + (first_row + r) * kWidth;
            const auto low = load<4>(reinterpret_cast<const uint32_t*>(row)),
                       high = load<4>(reinterpret_cast<const uint32_t*>(row + 8 * kPitch));
            const bool is_own = quad == first_row + r;
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
              const Vector<uint32_t, 4> channels{low[i], high[i], low[i + 1], high[i + 1]};
              mma<T>(outer[g], channels, shifted[r][i], shifted[r][i + 1]);
              mma<T>(middle[g], channels, is_own ? centres[i] : 0, is_own ? centres[i + 1] : 0);
            }
          }
        }
      }
      const uint32_t ones = pair_of(T(1.f), T(1.f));
#pragma unroll
      for (int i = 0; i < 4; i += 2) mma<T>(bias, {ones, ones, ones, ones}, centres[i], centres[i + 1]);
    }
  }

#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    if (g * kRecordChannels >= wanted) return;
    float* record = p.records.at<float>(block.rest, slice, first_group + g);
    record[kRecordBias] = warp_sum<4>(bias[0] + bias[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* taps = record + (quad + i / 2 * 8) * 9;
      const int column = lane % 4 * 2 + i % 2;
      taps[column + column / 4] = outer[g][i];
      if (i % 2 == 0) taps[4] = warp_sum<4>(middle[g][i] + middle[g][i + 1]);
    }
  }
}

}  // namespace

template <class T>
Error launch_wgrad_mma(const WgradParams& p, const Target& target, int64_t tiles) {
  const int64_t blocks =
      int64_t(p.records.splits) * ceil_div(p.records.groups, kGroups) * ceil_div(p.records.slices, kWarps);
  return launch<wgrad_mma_kernel<T>>(target, blocks, kWarps * 32, 2 * kStageSize * sizeof(T), p, tiles);
}

template Error launch_wgrad_mma<__half>(const WgradParams&, const Target&, int64_t);
template Error launch_wgrad_mma<__nv_bfloat16>(const WgradParams&, const Target&, int64_t);

}  // namespace tch_ops::msd
