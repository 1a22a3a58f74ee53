// The shift convolution of NHWC images on Hopper in halves and TF32, and its wgrad in halves. It is
// persistent and warp-specialised.
//
// Tile:   Two patches of 8 x 8 pixels (M) and 256 filters (N). In wgrad, M is 128 channels and K the pixels.
// Loads:  One producer warp issues TMA loads of the patches, with the halo that the shifts need, and of the
//         other operand. Each consumer lane then picks its shifted elements from the patch into registers.
// Math:   Two consumer warpgroups with wgmma. Their epilogue leaves by TMA stores.
// Shared: Two or three stages in 192 KB, the store buffers, and the channels' moves.
// Bound:  The picking: 32 loads of a half, or 16 of a float, for each lane and K tile.
#include "abi/shift.h"
#include "common/shift.cuh"
#include "common/tensor_map.cuh"
#include "epilogue/tma_store.cuh"

namespace tch_ops::shift {

namespace {

constexpr int kConsumers = 8, kThreads = (kConsumers + 4) * 32, kSide = kPatchSide, kFilters = kTileFilters;
// The halos are 1, 2 and 4. Channels that move further make all be read from global memory, which is slow.
constexpr int kHalos = 3, kStagesBytes = 192 << 10, kFilterBytes = kFilters * kLineBytes;

struct Maps {
  CUtensorMap x[kHalos], filters, out;
};

// A stage is a box for each 64 filters, then a patch for each warpgroup.
struct Shared {
  char stages[kStagesBytes];
  StoreBuffers stores[kConsumers];
  int8_t moves[kMaxChannels];  // in a patch's pixels
  Mbarrier full[3], empty[3];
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

// In the forward pass the warpgroups have a patch each, and a K tile is a line of channels. In wgrad they
// have 64 channels each, and a K tile is a patch.
template <class T, bool IsWgrad>
struct Tile {
  int filter, channel = 0, patch, split = 0, k_tiles;

  __device__ Tile(const NhwcParams& p, uint32_t index) {
    filter = p.filter_tiles.divmod(index) * kFilters;
    if constexpr (IsWgrad) {
      channel = p.channel_tiles.divmod(index) * kTileChannels, split = index;
      const int share = p.patches / p.splits, extra = p.patches % p.splits;
      patch = split * share + min(split, extra), k_tiles = share + (split < extra);
    } else {
      patch = index * 2, k_tiles = ceil_div(p.channels, kLine<T>);
    }
  }

  // As TMA counts: channel, x, y and sample.
  __device__ int4 corner(const NhwcParams& p, int group, int k_tile) const {
    uint32_t index = patch + (IsWgrad ? k_tile : group);
    const int x = p.across.divmod(index), y = p.down.divmod(index);
    return {channel + (IsWgrad ? group : k_tile) * kLine<T>, x * kSide, y * kSide, int(index)};
  }
};

template <class T, bool IsWgrad>
__device__ void produce(const NhwcParams& p, const Maps& maps, Shared& shared, const Halo& halo) {
  const int lane = threadIdx.x % 32, group = lane - 4;
  Pipeline pipeline{kStagesBytes / halo.stage_bytes};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile<T, IsWgrad> tile(p, index);
    const int boxes = min(4, ceil_div(p.filters - tile.filter, 64)), filter = tile.filter + lane * 64;
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
      int4 at = tile.corner(p, group, k_tile);
      if (group >= 0) {
        at.y -= halo.width, at.z -= halo.width;
      } else {
        at = IsWgrad ? int4{filter, at.y, at.z, at.w} : int4{k_tile * kLine<T>, filter, 0, 0};
      }
      const int within = group < 0 ? lane * kBoxBytes : kFilterBytes + group * halo.patch_bytes;
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      if (lane == 0)
        shared.full[pipeline.stage].arrive_expect_tx(boxes * kBoxBytes +
                                                     2 * halo.pitch * halo.pitch * kLineBytes);
      __syncwarp();
      if (lane < boxes || group == 0 || group == 1) {
        tma_load(shared_address(shared.stages) + pipeline.stage * halo.stage_bytes + within,
                 group < 0 ? &maps.filters : &maps.x[halo.index], false, at, {}, shared.full[pipeline.stage]);
      }
      __syncwarp();
    }
  }
}

// The lane's share of one K tile's operand, from `element(channel, y, x)` counted from the patch's corner.
template <class T, bool IsWgrad, class Element>
__device__ __forceinline__ void pick(Vector<uint32_t, 4> (&operand)[4], int warp, Element&& element) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    constexpr int kEach = 4 / sizeof(T);
    uint32_t pair[2];
#pragma unroll
    for (int second = 0; second < kEach; ++second) {
      // In groups of eight rows and of 16 bytes of K, and within them.
      const int rows = warp % 4 * 2 + i % 2, row = lane / 4, depths = i / 2,
                depth = lane % 4 * kEach + second;
      pair[second] =
          IsWgrad ? element(rows * 8 + row, depths, depth) : element(depths * 4 * kEach + depth, rows, row);
    }
    operand[i / 4][i % 4] = kEach == 1 ? pair[0] : __byte_perm(pair[0], pair[1], 0x5410);
  }
}

template <class T>
__device__ Word<T> far_element(const NhwcParams& p, int channel, int sample, int y, int x) {
  if (channel >= p.channels || sample >= p.batch) return 0;
  const int2 shift = shift_of(p.distances, channel, p.height, p.width);
  y += shift.y, x += shift.x;
  if (unsigned(y) >= p.height || unsigned(x) >= p.width) return 0;
  return round_to_tf32<T>(static_cast<const Word<T>*>(
      p.x)[((int64_t(sample) * p.height + y) * p.width + x) * p.channels + channel]);
}

// The far way first writes the shifted patch over the loaded one, so that both ways then pick alike.
template <class T>
__device__ void fetch_far(const NhwcParams& p, char* patch, const Halo& halo, int4 corner, int group) {
#pragma unroll 1
  for (int i = threadIdx.x % 128; i < 64 * kLine<T>; i += 128) {
    const int channel = i % kLine<T>, x = i / kLine<T> % kSide, y = i / kLine<T> / kSide,
              pixel = (y + halo.width) * halo.pitch + x + halo.width;
    *reinterpret_cast<Word<T>*>(patch + pixel * kLineBytes + (channel * int(sizeof(T)) ^ pixel % 8 * 16)) =
        far_element<T>(p, corner.x + channel, corner.w, corner.z + y, corner.y + x);
  }
  fence_proxy_async();
  warps_sync<4>(group);
}

template <class T, bool IsWgrad>
__device__ void consume(const NhwcParams& p, const Maps& maps, Shared& shared, const Halo& halo, bool is_far,
                        int warp) {
  using Out = std::conditional_t<IsWgrad, float, T>;
  Pipeline pipeline{kStagesBytes / halo.stage_bytes};
  int buffer = 0;
  float accumulators[kFilters / 2];
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile<T, IsWgrad> tile(p, index);
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
      char *stage = shared.stages + pipeline.stage * halo.stage_bytes,
           *patch = stage + kFilterBytes + warp / 4 * halo.patch_bytes;
      const int8_t* moves = shared.moves + tile.channel + (IsWgrad ? warp / 4 : k_tile) * kLine<T>;
      shared.full[pipeline.stage].wait(pipeline.phase);
      if (is_far) fetch_far<T>(p, patch, halo, tile.corner(p, warp / 4, k_tile), warp / 4);
      Vector<uint32_t, 4> operand[4];
      pick<T, IsWgrad>(operand, warp, [&](int channel, int y, int x) -> uint32_t {
        const uint32_t pixel = (y + halo.width) * halo.pitch + x + halo.width + moves[channel];
        return *reinterpret_cast<const Word<T>*>(patch + pixel * kLineBytes +
                                                 (channel * int(sizeof(T)) ^ pixel % 8 * 16));
      });
      wgmma_fence();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        wgmma<T, IsWgrad>(accumulators, operand[quarter],
                          box_descriptor(shared_address(stage)) + quarter * kQuarter<IsWgrad>,
                          k_tile | quarter);
      wgmma_commit();
      wgmma_wait<0>();
      pin(accumulators);
      if (threadIdx.x % 32 == 0) shared.empty[pipeline.stage].arrive();
    }
    int4 at = tile.corner(p, warp / 4, 0);
    at = IsWgrad ? int4{tile.filter, at.x + warp % 4 * kWarpRows, tile.split, 0}
                 : int4{tile.filter, at.y, at.z + warp % 4 * 2, at.w};
#pragma unroll
    for (int column = 0; column < kFilters; column += kLine<Out>, at.x += kLine<Out>) {
      if (at.x >= p.filters) break;
      float values[kLine<Out> / 2];
      memcpy(values, accumulators + column / 2, sizeof(values));
      if (!IsWgrad) add_bias<T, kLine<Out> / 2>(p.epilogue, values, 0, at.x, 1, p.filters);
      store_lines<Out>(shared.stores[warp][buffer ^= 1], values, maps.out, false, at);
    }
  }
  tma_store_wait<0>();
}

template <class T, bool IsWgrad>
__global__ __launch_bounds__(kThreads, 1) void shift_conv_nhwc_kernel(const __grid_constant__ NhwcParams p,

                                                                      const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x < 3) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumers);
    fence_proxy_async();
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
  // The last warpgroup, of which one warp is the producer, gives its registers to the others.
  if (warp < kConsumers) {
    raise_register_limit<224>();
    consume<T, IsWgrad>(p, maps, shared, halo, is_far, warp);
  } else {
    lower_register_limit<56>();
    if (warp == kConsumers) produce<T, IsWgrad>(p, maps, shared, halo);
  }
#endif
}

TmaTensor dense_tensor(void* data, size_t element_bytes, const int64_t (&sizes)[4]) {
  TmaTensor tensor{data};
  std::copy_n(sizes, 4, tensor.sizes);
  for (int i = 0; i < 3; ++i) tensor.strides[i] = element_bytes *= sizes[i];
  return tensor;
}

template <class T, bool IsWgrad>
Error launch_pass(const NhwcParams& p, const Target& target) {
  Maps maps;
  Error error = nullptr;
  auto map = [&](CUtensorMap& map, const TmaTensor& tensor, int3 box,
                 CUtensorMapDataType type =
                     sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16) {
    if (!error) error = encode(map, tensor, type, box, target);
  };
  const TmaTensor x = dense_tensor(p.x, sizeof(T), {p.channels, p.width, p.height, p.batch}),
                  y = dense_tensor(p.y, sizeof(T), {p.filters, p.width, p.height, p.batch});
  for (int i = 0; i < kHalos; ++i) map(maps.x[i], x, {kLine<T>, kSide + (2 << i), kSide + (2 << i)});
  if (IsWgrad) {
    map(maps.filters, y, {64, kSide, kSide});
    map(maps.out, dense_tensor(p.weight, 4, {p.filters, p.channels, p.splits, 1}), {32, kWarpRows, 1},
        CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
  } else {
    map(maps.filters, dense_tensor(p.weight, sizeof(T), {p.channels, p.filters, 1, 1}), {kLine<T>, 64, 1});
    map(maps.out, y, {kLine<T>, kSide, kWarpRows / kSide},
        sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16);
  }
  if (error) return error;
  return launch<shift_conv_nhwc_kernel<T, IsWgrad>>(target, std::min(p.tiles, target.card.sms), kThreads,
                                                    sizeof(Shared), p, maps);
}

template <class T>
Error launch_nhwc(const NhwcParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    return p.splits > 0 ? launch_pass<T, true>(p, target) : launch_pass<T, false>(p, target);
  } else if constexpr (sizeof(T) == 4) {
    return p.splits > 0 ? no_instantiation() : launch_pass<T, false>(p, target);
  } else {
    return no_instantiation();
  }
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(shift_conv_nhwc, NhwcParams, launch_nhwc)

}  // namespace tch_ops::shift
