// All weight gradients in one launch. A warp multiplies the nine shifted errors of one slot with 16 channels
// that its block shares. In 3D, each z tap of a slot (a *slice* of its weights) counts as a slot.
#include "common/reduce.cuh"
#include "ops/msd/records.cuh"

namespace tch_ops::msd {

struct CorrelateParams {
  Volume volume;
  Planes input, errors;
  const Slot* table;
  Records records;
  int32_t channels;
  // With fewer than eight slices, this many warps share the rows of one, each as a part of its own.
  int32_t warps_per_slice;
};

namespace {

constexpr int kWidth = 32, kRows = 8, kWarps = 8, kStages = 3, kStageSize = kRecordChannels * kRows * kWidth;

// Walks down each strip of tiles, so that the errors' rows are met again in L1.
struct TileCursor {
  int64_t sample;
  int z, left, top;

  __device__ TileCursor(int64_t tile, const Volume& v) {
    const int down = ceil_div(v.height, kRows), across = ceil_div(v.width, kWidth);
    top = tile % down * kRows, tile /= down;
    left = tile % across * kWidth, tile /= across;
    z = tile % v.depth, sample = tile / v.depth;
  }

  // Returns whether a new strip starts.
  __device__ bool advance(const Volume& v) {
    if ((top += kRows) < v.height) return false;
    top = 0;
    if ((left += kWidth) < v.width) return true;
    left = 0;
    if (++z == v.depth) z = 0, ++sample;
    return true;
  }
};

enum Edge { kLeft = 1, kRight = 2, kAbove = 4, kBelow = 8, kOutside = 16 };

// The errors around one pixel, still as loaded, so that nothing waits for them until they are used.
template <class T>
struct Samples {
  T values[3][3];
  int edges;
};

// Loads one slice's samples for a warp's rows, one row after the other.
template <class T>
struct SampleReader {
  const CorrelateParams& p;
  TileCursor tile;
  int tiles_left, slot, z_side, d, row;
  const T* columns[3];
  int edges;
  int64_t second_slice;  // near the faces of a volume a tap meets two slices; else 0

  __device__ __forceinline__ void start_strip() {
    const Volume& v = p.volume;
    const int lane_x = tile.left + threadIdx.x % 32, x = min(lane_x, v.width - 1);
    const int straight = tile.z - z_side * d, folded = tile.z + z_side * d;
    const bool has_straight = unsigned(straight) < unsigned(v.depth),
               has_folded = unsigned(folded) >= unsigned(v.depth);
    const int z = has_straight ? straight : mirror(folded, v.depth);
    // The two differ, since mirrored and straight indices have opposite parity.
    second_slice = has_straight && has_folded ? (mirror(folded, v.depth) - z) * v.slice_size() : 0;
    edges = (x < d ? kLeft : 0) | (x + d >= v.width ? kRight : 0) |
            (lane_x > x || !(has_straight || has_folded) ? kOutside : 0);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      columns[i] = p.errors.at<T>(tile.sample, slot) + z * v.slice_size() + mirror(x + (i - 1) * d, v.width);
    }
  }

  __device__ __forceinline__ void read(Samples<T>& samples) {
    const Volume& v = p.volume;
    if (row >= kRows) {
      row -= kRows;
      if (--tiles_left > 0 && tile.advance(v)) start_strip();
    }
    const int y = tile.top + row;
    row += p.warps_per_slice;
    int rows[3] = {y - d, y, y + d};
    samples.edges = edges;
    if (y < d || y + d >= v.height) {
      samples.edges |=
          (y < d ? kAbove : 0) | (y + d >= v.height ? kBelow : 0) | (y >= v.height ? kOutside : 0);
#pragma unroll
      for (int i = 0; i < 3; ++i) rows[i] = mirror(rows[i], v.height);
    }
    const uint32_t pitch = v.width * sizeof(T);
    auto at = [&](int i) {
      return reinterpret_cast<const T*>(reinterpret_cast<const char*>(columns[i % 3]) +
                                        uint64_t(uint32_t(rows[i / 3])) * pitch);
    };
#pragma unroll
    for (int i = 0; i < 9; ++i) samples.values[i / 3][i % 3] = *at(i);
    if (second_slice != 0) {
#pragma unroll
      for (int i = 0; i < 9; ++i) {
        samples.values[i / 3][i % 3] = T(widen(samples.values[i / 3][i % 3]) + widen(at(i)[second_slice]));
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void add_pixel(Acc<T>* sums, const Samples<T>& samples, const T* input) {
  Acc<T> taps[3][3];
#pragma unroll
  for (int i = 0; i < 9; ++i) taps[i / 3][i % 3] = widen(samples.values[2 - i / 3][2 - i % 3]);
  if (const int edges = samples.edges) {
    if (edges & kOutside) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) fold_mirrored(taps[i][0], taps[i][2], edges & kRight, edges & kLeft);
#pragma unroll
    for (int i = 0; i < 3; ++i) fold_mirrored(taps[0][i], taps[2][i], edges & kBelow, edges & kAbove);
  }
  sums[kRecordBias] += taps[1][1];
#pragma unroll
  for (int c = 0; c < kRecordChannels; ++c) {
    const Acc<T> value = widen(input[c * kRows * kWidth]);
#pragma unroll
    for (int i = 0; i < 9; ++i) sums[c * 9 + i] += value * taps[i / 3][i % 3];
  }
}

template <class T, bool Aligned>
__global__ __launch_bounds__(kWarps * 32, 1) void correlate_kernel(const __grid_constant__ CorrelateParams p,
                                                                   int64_t tiles) {
  await_previous_kernel();
  const Volume& v = p.volume;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int slices_per_block = kWarps / p.warps_per_slice, first_row = warp / slices_per_block;
  Digits block{blockIdx.x};
  const int group = block.next(p.records.groups), first_channel = group * kRecordChannels;
  const int slice =
      block.next(ceil_div(p.records.slices, slices_per_block)) * slices_per_block + warp % slices_per_block;
  const int slot = min(slice, p.records.slices - 1) / v.z_taps;
  const bool active = slice < p.records.slices && first_channel < p.table[slot].gradient_channels;
  if (!__syncthreads_or(active)) return;

  const int ranges = p.records.parts / p.warps_per_slice;
  const int64_t first_tile = tiles * block.rest / ranges;
  const int tile_count = tiles * (block.rest + 1) / ranges - first_tile;
  T* stages = reinterpret_cast<T*>(dynamic_shared);
  TileCursor fetched(first_tile, v);
  auto fetch = [&](int tile) {
    if (tile < tile_count) {
      const int x = fetched.left + threadIdx.x % 8 * 4, y = fetched.top + threadIdx.x / 8 % kRows;
      const int channel = first_channel + threadIdx.x / 64;
      const T* source = settled(p.input.at<T>(fetched.sample, channel) + fetched.z * v.slice_size() +
                                int64_t(y) * v.width + x);
#pragma unroll
      for (int c = 0; c < kRecordChannels; c += 4) {
        copy_some_async<4, Aligned>(
            stages + tile % kStages * kStageSize + c * kRows * kWidth + threadIdx.x * 4,
            source + c * p.input.channel_stride, y < v.height && channel + c < p.channels ? v.width - x : 0);
      }
      fetched.advance(v);
    }
    commit_copies();
  };
  SampleReader<T> reader{
      p, fetched, tile_count, slot, slice % v.z_taps - v.z_taps / 2, p.table[slot].dilation, first_row};
  for (int tile = 0; tile < kStages - 1; ++tile) fetch(tile);
  auto await_tile = [&](int tile) {
    await_copies<kStages - 2>();
    // Active and idle warps reach this from different places, which __syncthreads does not allow.
    asm volatile("barrier.sync 0;" ::: "memory");
    fetch(tile + kStages - 1);
  };
  if (!active) {
    for (int tile = 0; tile < tile_count; ++tile) await_tile(tile);
    return;
  }

  // Samples are loaded two rows ahead of their use.
  Acc<T> sums[kRecordSize] = {};
  Samples<T> a, b, c;
  reader.start_strip();
  reader.read(a);
  reader.read(b);
  int tile = -1, row = first_row + kRows;
  const T* input;
  auto step = [&](const Samples<T>& now, Samples<T>& ahead) {
    if (row >= kRows) {
      if (++tile == tile_count) return false;
      await_tile(tile);
      row -= kRows;
      input = stages + tile % kStages * kStageSize + lane;
    }
    reader.read(ahead);
    add_pixel(sums, now, input + row * kWidth);
    row += p.warps_per_slice;
    return true;
  };
  while (step(a, c) && step(b, a) && step(c, b)) {
  }

  warp_sum_each<kRecordSize>(sums, lane);
  Acc<T>* record = p.records.at<Acc<T>>(block.rest * p.warps_per_slice + first_row, slice, group);
#pragma unroll
  for (int i = 0; i < kRecordSize / 32; ++i) record[lane * (kRecordSize / 32) + i] = sums[i];
}

template <class T>
Error launch_correlate(const CorrelateParams& p, const Target& target) {
  const Volume& v = p.volume;
  int64_t tiles = v.batch * v.depth * ceil_div(v.height, kRows) * ceil_div(v.width, kWidth);
  int64_t blocks = int64_t(p.records.parts / p.warps_per_slice) * p.records.groups *
                   ceil_div(p.records.slices, kWarps / p.warps_per_slice);
  size_t shared = kStages * kStageSize * sizeof(T);
  if constexpr (!is_double<T>) {
    if (p.input.has_aligned_rows<T>(v))
      return launch<correlate_kernel<T, true>>(target, blocks, kWarps * 32, shared, p, tiles);
  }
  return launch<correlate_kernel<T, false>>(target, blocks, kWarps * 32, shared, p, tiles);
}

}  // namespace

TCH_OPS_KERNEL(msd_correlate, CorrelateParams, launch_correlate)

}  // namespace tch_ops::msd
