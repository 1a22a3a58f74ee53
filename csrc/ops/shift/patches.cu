// The shift convolution of channels-last halves on Hopper, at stride 1 with zero fill. The copy engine brings
// patches of 8x8 pixels with the halo that the shifts need, and each lane picks its elements from them.
#include "common/shift.cuh"
#include "gemm/results.cuh"

namespace tch_ops {

// All are dense and aligned, and the channels and filters are whole packs.
struct PatchesParams {
  void *x, *y, *weight;  // for the weight gradient, y is the output's gradient, and the weight is sums as
                         // [part][channel][filter]
  gemm::Finish finish;
  const int64_t* distances;
  int32_t batch, height, width, channels, filters;
  int32_t parts;  // the forward pass has none
};

namespace {

using namespace gemm;

constexpr int kWorkers = 8, kThreads = (kWorkers + 4) * 32, kSide = 8, kFilters = 256, kMaxChannels = 2048;
// The halos are 1, 2 and 4. Channels that move further make all be read from global memory, which is slow.
constexpr int kHalos = 3, kStagesBytes = 192 << 10, kFilterBytes = kFilters * kLineBytes;

struct Maps {
  CUtensorMap x[kHalos], filters, out;
};

// A stage is a box for each 64 filters, then a patch for each warpgroup.
struct Shared {
  char stages[kStagesBytes];
  ResultLines results[kWorkers];
  int8_t moves[kMaxChannels];  // in a patch's pixels
  Barrier loaded[3], used[3];
};

struct Halo {
  int index, width, pitch, patch_bytes, stage_bytes;

  __device__ explicit Halo(int index)
      : index(index),
        width(1 << index),
        pitch(kSide + 2 * width),
        patch_bytes(round_up(pitch * pitch, 8) * kLineBytes),
        stage_bytes(kFilterBytes + 2 * patch_bytes) {}
};

// In the forward pass the warpgroups have a patch each, and a step is 64 channels. For the weight gradient
// they have 64 channels each, and a step is a patch.
template <bool IsGradient>
struct Schedule {
  Divisor across, down, filter_tiles, channel_tiles;
  int patches, count;

  explicit Schedule(const PatchesParams& p)
      : across(ceil_div(p.width, kSide)),
        down(ceil_div(p.height, kSide)),
        filter_tiles(ceil_div(p.filters, kFilters)),
        channel_tiles(ceil_div(p.channels, 128)),
        patches(p.batch * across.divisor * down.divisor),
        count(filter_tiles.divisor * (IsGradient ? channel_tiles.divisor * p.parts : ceil_div(patches, 2))) {}

  struct Tile {
    int filter, channel, patch, part, steps;

    // As the copy engine counts: channel, x, y and sample.
    __device__ int4 corner(const Schedule& schedule, int group, int step) const {
      uint32_t index = patch + (IsGradient ? step : group);
      const int x = schedule.across.split(index), y = schedule.down.split(index);
      return {channel + (IsGradient ? group : step) * 64, x * kSide, y * kSide, int(index)};
    }
  };

  __device__ Tile tile(const PatchesParams& p, uint32_t index) const {
    const int filter = filter_tiles.split(index) * kFilters;
    if (!IsGradient) return {filter, 0, int(index) * 2, 0, ceil_div(p.channels, 64)};
    const int channel = channel_tiles.split(index) * 128, share = patches / p.parts,
              extra = patches % p.parts, part = index;
    return {filter, channel, part * share + min(part, extra), part, share + (part < extra)};
  }
};

template <bool IsGradient>
__device__ void order_boxes(const PatchesParams& p, const Schedule<IsGradient>& schedule, const Maps& maps,
                            Shared& shared, const Halo& halo) {
  const int lane = threadIdx.x % 32, group = lane - 4;
  Ring ring{kStagesBytes / halo.stage_bytes};
  for (int index = blockIdx.x; index < schedule.count; index += gridDim.x) {
    const auto tile = schedule.tile(p, index);
    const int boxes = min(4, ceil_div(p.filters - tile.filter, 64)), filter = tile.filter + lane * 64;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      int4 at = tile.corner(schedule, group, step);
      if (group >= 0) {
        at.y -= halo.width, at.z -= halo.width;
      } else {
        at = IsGradient ? int4{filter, at.y, at.z, at.w} : int4{step * 64, filter, 0, 0};
      }
      const int within = group < 0 ? lane * kBoxBytes : kFilterBytes + group * halo.patch_bytes;
      shared.used[ring.stage].await(ring.parity ^ 1);
      if (lane == 0)
        shared.loaded[ring.stage].arrive_expecting(boxes * kBoxBytes +
                                                   2 * halo.pitch * halo.pitch * kLineBytes);
      __syncwarp();
      if (lane < boxes || group == 0 || group == 1) {
        load_box(shared_address(shared.stages) + ring.stage * halo.stage_bytes + within,
                 group < 0 ? &maps.filters : &maps.x[halo.index], false, at, {}, shared.loaded[ring.stage]);
      }
      __syncwarp();
    }
  }
}

// The lane's share of one step's operand, from `element(channel, y, x)` counted from the patch's corner.
template <bool IsGradient, class Element>
__device__ __forceinline__ void pick(Pack<uint32_t, 4> (&operand)[4], int warp, Element&& element) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    uint32_t pair[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      // In eights, and within them.
      const int rows = warp % 4 * 2 + i % 2, row = lane / 4, depths = i / 2, depth = lane % 4 * 2 + second;
      pair[second] =
          IsGradient ? element(rows * 8 + row, depths, depth) : element(depths * 8 + depth, rows, row);
    }
    operand[i / 4][i % 4] = __byte_perm(pair[0], pair[1], 0x5410);
  }
}

__device__ uint32_t far_element(const PatchesParams& p, int channel, int sample, int y, int x) {
  if (channel >= p.channels || sample >= p.batch) return 0;
  const int2 shift = shift_of(p.distances, channel, p.height, p.width);
  y += shift.y, x += shift.x;
  if (unsigned(y) >= p.height || unsigned(x) >= p.width) return 0;
  return static_cast<const uint16_t*>(
      p.x)[((int64_t(sample) * p.height + y) * p.width + x) * p.channels + channel];
}

// The far way first writes the shifted patch over the loaded one, so that both ways then pick alike.
[[maybe_unused]] __device__ void fetch_far(const PatchesParams& p, char* patch, const Halo& halo, int4 corner,
                                           int group) {
#pragma unroll 1
  for (int i = threadIdx.x % 128; i < 64 * 64; i += 128) {
    const int channel = i % 64, x = i / 64 % kSide, y = i / 64 / kSide,
              pixel = (y + halo.width) * halo.pitch + x + halo.width;
    *reinterpret_cast<uint16_t*>(patch + pixel * kLineBytes + (channel * 2 ^ pixel % 8 * 16)) =
        far_element(p, corner.x + channel, corner.w, corner.z + y, corner.y + x);
  }
  publish_shared();
  asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
}

template <class T, bool IsGradient>
__device__ void multiply_tiles(const PatchesParams& p, const Schedule<IsGradient>& schedule, const Maps& maps,
                               Shared& shared, const Halo& halo, bool is_far, int warp) {
  using Out = std::conditional_t<IsGradient, float, T>;
  Ring ring{kStagesBytes / halo.stage_bytes};
  int turn = 0;
  float sums[kFilters / 2];
  for (int index = blockIdx.x; index < schedule.count; index += gridDim.x) {
    const auto tile = schedule.tile(p, index);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      char *stage = shared.stages + ring.stage * halo.stage_bytes,
           *patch = stage + kFilterBytes + warp / 4 * halo.patch_bytes;
      const int8_t* moves = shared.moves + tile.channel + (IsGradient ? warp / 4 : step) * 64;
      shared.loaded[ring.stage].await(ring.parity);
      if (is_far) fetch_far(p, patch, halo, tile.corner(schedule, warp / 4, step), warp / 4);
      Pack<uint32_t, 4> operand[4];
      pick<IsGradient>(operand, warp, [&](int channel, int y, int x) -> uint32_t {
        const uint32_t pixel = (y + halo.width) * halo.pitch + x + halo.width + moves[channel];
        return *reinterpret_cast<const uint16_t*>(patch + pixel * kLineBytes +
                                                  (channel * 2 ^ pixel % 8 * 16));
      });
      begin_products();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        start_product<T, IsGradient>(sums, operand[quarter],
                                     box_descriptor(shared_address(stage)) + quarter * kQuarter<IsGradient>,
                                     step | quarter);
      commit_products();
      await_products<0>();
      pin(sums);
      if (threadIdx.x % 32 == 0) shared.used[ring.stage].arrive();
    }
    int4 at = tile.corner(schedule, warp / 4, 0);
    at = IsGradient ? int4{tile.filter, at.x + warp % 4 * kWarpRows, tile.part, 0}
                    : int4{tile.filter, at.y, at.z + warp % 4 * 2, at.w};
#pragma unroll
    for (int column = 0; column < kFilters; column += kLine<Out>, at.x += kLine<Out>) {
      if (at.x >= p.filters) break;
      float values[kLine<Out> / 2];
      memcpy(values, sums + column / 2, sizeof(values));
      if (!IsGradient) finish_line<T, kLine<Out> / 2>(p.finish, values, 0, at.x, 1, p.filters);
      store_lines<Out>(shared.results[warp][turn ^= 1], values, maps.out, false, at);
    }
  }
  await_stores<0>();
}

template <class T, bool IsGradient>
__global__ __launch_bounds__(kThreads,
                             1) void patches_kernel(const __grid_constant__ PatchesParams p,
                                                    const __grid_constant__ Schedule<IsGradient> schedule,
                                                    const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x < 3) {
    shared.loaded[threadIdx.x].expect_arrivals(1);
    shared.used[threadIdx.x].expect_arrivals(kWorkers);
    publish_shared();
  }
  await_previous_kernel();
  let_next_kernel_start();
  int reach = 0, halo_index = 0;
  for (int i = threadIdx.x; i < 2 * p.channels; i += kThreads)
    reach = max(reach, abs(int(std::clamp<int64_t>(p.distances[i], -99, 99))));
  while (halo_index < kHalos && __syncthreads_or(reach > 1 << halo_index)) ++halo_index;
  const bool is_far = halo_index == kHalos;
  const Halo halo(halo_index % kHalos);
  for (int c = threadIdx.x; c < round_up(p.channels, 128); c += kThreads)
    shared.moves[c] =
        c < p.channels && !is_far ? p.distances[2 * c] * halo.pitch + p.distances[2 * c + 1] : 0;
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  // The last warpgroup, of which one warp orders the boxes, gives its registers to the others.
  if (warp < kWorkers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    multiply_tiles<T>(p, schedule, maps, shared, halo, is_far, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == kWorkers) order_boxes(p, schedule, maps, shared, halo);
  }
#endif
}

Boxes dense_boxes(void* data, size_t element_bytes, const int64_t (&sizes)[4]) {
  Boxes boxes{data};
  std::copy_n(sizes, 4, boxes.sizes);
  for (int i = 0; i < 3; ++i) boxes.strides[i] = element_bytes *= sizes[i];
  return boxes;
}

template <class T, bool IsGradient>
Error launch_pass(const PatchesParams& p, const Target& target) {
  constexpr auto kHalves = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const Boxes x = dense_boxes(p.x, 2, {p.channels, p.width, p.height, p.batch}),
              y = dense_boxes(p.y, 2, {p.filters, p.width, p.height, p.batch});
  Maps maps;
  Error error = make_context_current(target);
  for (int i = 0; i < kHalos && !error; ++i)
    error = x.encode(maps.x[i], kHalves, {64, kSide + (2 << i), kSide + (2 << i)});
  if (IsGradient) {
    if (!error) error = y.encode(maps.filters, kHalves, {64, kSide, kSide});
    if (!error)
      error = dense_boxes(p.weight, 4, {p.filters, p.channels, p.parts, 1})
                  .encode(maps.out, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, {32, kWarpRows, 1});
  } else {
    if (!error)
      error =
          dense_boxes(p.weight, 2, {p.channels, p.filters, 1, 1}).encode(maps.filters, kHalves, {64, 64, 1});
    if (!error) error = y.encode(maps.out, kHalves, {64, kSide, kWarpRows / kSide});
  }
  const Schedule<IsGradient> schedule(p);
  return error ? error
               : launch<patches_kernel<T, IsGradient>>(target, blocks_for(schedule.count, target), kThreads,
                                                       sizeof(Shared), p, schedule, maps);
}

template <class T>
Error launch_patches(const PatchesParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    if (p.channels <= kMaxChannels)
      return p.parts > 0 ? launch_pass<T, true>(p, target) : launch_pass<T, false>(p, target);
  }
  return strdup("no shift convolution for this type and channel count");
}

}  // namespace

TCH_OPS_KERNEL(shift_patches, PatchesParams, launch_patches)

}  // namespace tch_ops
