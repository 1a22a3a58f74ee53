// All weight gradients in one launch. A warp multiplies the nine shifted errors of one slice with 16 channels
// that its block shares. layers.cu adds the splits.
//
// Tile:   8 x 32 pixels of 16 channels, for eight slices. A block walks down a range of such tiles.
// Loads:  All threads stage the channels by cp.async. Each lane loads its own errors, two rows ahead, through
//         L1.
// Math:   FFMA, with 144 accumulators in each thread.
// Shared: Three stages.
// Bound:  FFMA: nine for each load from shared memory.
#include "common/reduce.cuh"
#include "kernels/msd/wgrad.cuh"

namespace tch_ops::msd {

namespace {

constexpr int kStages = 3, kStageSize = kRecordChannels * kRows * kWidth;

// The errors that one slice's nine taps meet down one strip of tiles.
template <class T>
struct Strip {
  const char* columns[3];
  int64_t second_slice;  // near the faces of a volume a tap meets two slices; else 0
  int d;
  bool is_read;

  __device__ __forceinline__ Strip(const WgradParams& p, const TileCursor& tile, int slot, int z_side,
                                   int dilation)
      : d(dilation) {
    const Volume& v = p.volume;
    const int x = min(tile.left + int(threadIdx.x % 32), v.width - 1);
    const int straight = tile.z - z_side * d, folded = tile.z + z_side * d;
    const bool has_straight = unsigned(straight) < unsigned(v.depth),
               has_folded = unsigned(folded) >= unsigned(v.depth);
    const int z = has_straight ? straight : mirror(folded, v.depth);
    // The two differ, since mirrored and straight indices have opposite phase.
    second_slice = has_straight && has_folded ? (mirror(folded, v.depth) - z) * v.slice_size() : 0;
    is_read = has_straight || has_folded;
    const T* slice = p.errors.at<T>(tile.sample, slot) + z * v.slice_size();
#pragma unroll
    for (int i = 0; i < 3; ++i)
      columns[i] = reinterpret_cast<const char*>(slice + mirror(x + (1 - i) * d, v.width));
  }

  // In the order of the taps, and still as stored, so that nothing waits for them until they are used.
  template <bool Mirrors>
  __device__ __forceinline__ void read(T (&samples)[9], int y, const Volume& v, int64_t offset = 0) const {
    const uint32_t pitch = v.pitch * sizeof(T);
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      const uint32_t row = Mirrors ? mirror(y + (1 - i / 3) * d, v.height) : y + (1 - i / 3) * d;
      samples[i] = reinterpret_cast<const T*>(columns[i % 3] + uint64_t(row) * pitch)[offset];
    }
  }
};

// Adds a warp's rows of one tile, without a branch between them. As each row's samples are used up, those
// `Ahead` rows further on are loaded.
template <bool Plain, int Rows, int Ahead, class T>
__device__ __forceinline__ void add_tile(Acc<T>* accumulators, T (&samples)[Ahead][9], const Strip<T>& strip,
                                         const T* input, int top, const Volume& v) {
  static_assert(Rows % Ahead == 0);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const int y = top + r;
    Acc<T> taps[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) taps[i] = widen(samples[r % Ahead][i]);
    if constexpr (!Plain) {
      if (strip.second_slice != 0) {
        T more[9];
        strip.template read<true>(more, y, v, strip.second_slice);
#pragma unroll
        for (int i = 0; i < 9; ++i) taps[i] += widen(more[i]);
      }
#pragma unroll
      for (int i = 0; i < 3; ++i) fold_mirrored(taps[i], taps[6 + i], y + strip.d >= v.height, y < strip.d);
    }
    // Outside the image the input is zero, so only the bias needs this test.
    if (Plain || y < v.height) accumulators[kRecordBias] += taps[4];
#pragma unroll
    for (int c = 0; c < kRecordChannels; ++c) {
      const Acc<T> value = widen(input[(c * kRows + r) * kWidth]);
#pragma unroll
      for (int i = 0; i < 9; ++i) accumulators[c * 9 + i] += value * taps[i];
    }
    strip.template read<!Plain>(samples[r % Ahead], y + Ahead * (kRows / Rows), v);
  }
}

// A warp takes `Rows` rows of each tile: all of them, or one if the block has a single slice.
template <class T, int Rows>
__global__ __launch_bounds__(kWarps * 32, 1) void wgrad_kernel(const __grid_constant__ WgradParams p,
                                                               int64_t tiles) {
  static_assert(kRows == kWarps);
  constexpr int kAhead = Rows == 1 ? 1 : 2, kWarpsPerSlice = kRows / Rows;
  await_previous_kernel();
  const Volume& v = p.volume;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0),
            first_row = warp / Rows;
  Digits block{blockIdx.x};
  const int group = block.next(p.records.groups), first_channel = group * kRecordChannels;
  const int slice = block.next(ceil_div(p.records.slices, Rows)) * Rows + warp % Rows;
  const int slot = min(slice, p.records.slices - 1) / v.z_taps, d = p.table[slot].dilation;
  const bool active = slice < p.records.slices && first_channel < p.table[slot].gradient_channels;
  if (!__syncthreads_or(active)) return;

  const int across = ceil_div(v.width, kWidth), ranges = p.records.splits / kWarpsPerSlice / across,
            range = block.rest / across;
  const int64_t first_tile = tiles * range / ranges;
  const int tile_count = tiles * (range + 1) / ranges - first_tile;
  T* stages = reinterpret_cast<T*>(dynamic_shared);
  TileCursor tile(block.rest % across * kWidth, first_tile, v), fetched = tile;
  const int own_channel = first_channel + threadIdx.x / 64, own_x = threadIdx.x % 8 * 4,
            own_y = threadIdx.x / 8 % kRows;
  auto strip_source = [&] {
    return p.input.at<T>(fetched.sample, own_channel) + fetched.z * v.slice_size() + fetched.left + own_x;
  };
  const T* source = strip_source();
  auto fetch = [&](unsigned index) {
    if (index < tile_count) {
      const int y = fetched.top + own_y, count = y < v.height ? v.width - fetched.left - own_x : 0;
      const T* row = source + int64_t(y) * v.pitch;
      T* target = stages + index % kStages * kStageSize + threadIdx.x * 4;
      auto copy = [&](auto is_aligned) {
#pragma unroll
        for (int c = 0; c < kRecordChannels; c += 4) {
          cp_async_some<4, is_aligned()>(target + c * kRows * kWidth, row + c * p.input.channel_stride,
                                         own_channel + c < p.channels ? count : 0);
        }
      };
      p.is_aligned ? copy(std::true_type()) : copy(std::false_type());
      if (fetched.advance(v)) source = strip_source();
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int index = 0; index < kStages - 1; ++index) fetch(index);

  Acc<T> accumulators[kRecordSize] = {};
#pragma unroll 1
  for (unsigned index = 0; index < tile_count;) {
    const Strip<T> strip(p, tile, slot, slice % v.z_taps - v.z_taps / 2, d);
    const bool adds = active && strip.is_read;
    T samples[kAhead][9];
    if (adds) {
#pragma unroll
      for (int r = 0; r < kAhead; ++r) strip.template read<true>(samples[r], tile.top + first_row + r, v);
    }
#pragma unroll 1
    do {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(index + kStages - 1);
      const T* input = stages + index % kStages * kStageSize + first_row * kWidth + lane;
      const bool plain = strip.second_slice == 0 && tile.top >= d &&
                         tile.top + kRows + kAhead * kWarpsPerSlice + d <= v.height;
      if (adds && plain && !is_double<T>) {
        add_tile<true, Rows>(accumulators, samples, strip, input, tile.top + first_row, v);
      } else if (adds) {
        add_tile<false, Rows>(accumulators, samples, strip, input, tile.top + first_row, v);
      }
    } while (++index < tile_count && !tile.advance(v));
  }
  if (!active) return;

  const int x = tile.left + lane;
  if (x >= v.width) accumulators[kRecordBias] = 0;
#pragma unroll
  for (int i = 0; i < kRecordBias; i += 3)
    fold_mirrored(accumulators[i], accumulators[i + 2], x + d >= v.width, x < d);
  warp_sum_each<kRecordSize>(accumulators, lane);
  Acc<T>* record = p.records.at<Acc<T>>(block.rest * kWarpsPerSlice + first_row, slice, group);
#pragma unroll
  for (int i = 0; i < kRecordSize / 32; ++i) record[lane * (kRecordSize / 32) + i] = accumulators[i];
}

template <class T>
Error launch_wgrad(const WgradParams& p, const Target& target) {
  const Volume& v = p.volume;
  int64_t tiles = v.batch * v.depth * ceil_div(v.height, kRows);  // in one column
  int64_t blocks = int64_t(p.records.splits / p.warps_per_slice) * p.records.groups *
                   ceil_div(p.records.slices, kWarps / p.warps_per_slice);
  size_t shared = kStages * kStageSize * sizeof(T);
  if (p.warps_per_slice == kWarps)
    return launch<wgrad_kernel<T, 1>>(target, blocks, kWarps * 32, shared, p, tiles);
  if constexpr (sizeof(T) == 2) {
    if (p.uses_mma) return launch_wgrad_mma<T>(p, target, tiles);
  } else if constexpr (!is_double<T>) {
    return launch<wgrad_kernel<T, kRows>>(target, blocks, kWarps * 32, shared, p, tiles);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(msd_wgrad, WgradParams, launch_wgrad)

}  // namespace tch_ops::msd
