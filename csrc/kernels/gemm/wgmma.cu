// The GEMM on Hopper, plain or as an implicit convolution, in halves and TF32. It is persistent and warp-
// specialised, with one block on each SM.
//
// Tile:   128 x 256, 256 x 128, 128 x 128 or 256 x 64, and 128 bytes of K.
// Loads:  Four producer warps issue TMA loads, tiled or im2col. wgmma takes TF32 only K-major, so for an MN-
//         major operand one of them loads and three transpose each stage in place.
// Math:   Two consumer warpgroups, each with half of the tile's M. Their epilogue leaves by TMA stores.
// Shared: 192 KB of stages, four to six of them, and 4 KB of store buffers for each consumer warp.
// Bound:  The tensor cores for a long K, L2's bandwidth for the narrow tiles, and the stores for a short K.
#include "abi/gemm.h"
#include "common/tensor_map.cuh"
#include "epilogue/tma_store.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kConsumers = 8, kTransposers = 3, kThreads = (kConsumers + 1 + kTransposers) * 32;

template <int TileM, int TileN>
struct Shared {
  static constexpr int kStageBytes = (TileM + TileN) * kLineBytes, kStages = (192 << 10) / kStageBytes;

  char stages[kStages][kStageBytes];
  StoreBuffers stores[kConsumers];
  // A stage is full once TMA has written it, and empty once every consumer warp has read it.
  Mbarrier full[kStages], transposed[kStages], empty[kStages];
};

struct Maps {
  CUtensorMap a, b, out;
};

struct Tile {
  int m, n, split, first_k_tile, k_tiles;
  int2 batch;
};

// The blocks take the tiles round robin. Producers and consumers each find the same ones.
template <class Visit>
__device__ __forceinline__ void for_own_tiles(const WgmmaParams& p, Visit&& visit) {
  const TileSchedule& schedule = p.schedule;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < schedule.count; index += gridDim.x) {
    uint32_t batch = index, band = schedule.per_gemm.divmod(batch);
    const uint32_t within = schedule.per_band.divmod(band),
                   height = min(kBand, schedule.tiles_m - band * kBand), column = within / height;
    const int row = band * kBand + within - column * height;
    const int split = schedule.splits.divmod(batch), across = p.batch_across.divmod(batch);
    uint32_t share = p.k_tiles;
    const int extra = schedule.splits.divmod(share);
    visit(Tile{row * p.tile_m,
               int(column) * p.tile_n,
               split,
               split * int(share) + min(split, extra),
               int(share) + (split < extra),
               {across, int(batch)}});
  }
}

// Each lane issues the load of one box of a stage. That takes longer than a small tile's wgmmas, so the warps
// take the stages round robin: this one after `skip` others.
template <class T, int TileM, int TileN>
__device__ void produce(const WgmmaParams& p, const Maps& maps, Shared<TileM, TileN>& shared, int skip,
                        int warps) {
  const int lane = threadIdx.x % 32, a_boxes = TileM / (p.a.is_mn_major ? kLine<T> : kBoxRows);
  const bool is_b = lane >= a_boxes;
  const Matrix own = is_b ? p.b : p.a;
  const int box_rows = own.is_mn_major ? kLine<T> : kBoxRows,
            within = (is_b ? lane - a_boxes : lane) * box_rows;
  const uint32_t target = shared_address(shared.stages) + (is_b * TileM + within) * kLineBytes;
  Pipeline pipeline{Shared<TileM, TileN>::kStages};
  for_own_tiles(p, [&](const Tile& tile) {
    const int row = (is_b ? tile.n : tile.m) + within;
    const bool exists = within < (is_b ? TileN : TileM) && row < own.rows;
    const int bytes = __reduce_add_sync(kAllLanes, exists ? box_rows * kLineBytes : 0);
#pragma unroll 1
    for (int k_tile = tile.first_k_tile; k_tile < tile.first_k_tile + tile.k_tiles;
         ++k_tile, pipeline.advance()) {
      if (skip-- > 0) continue;
      skip = warps - 1;
      int in_line = own.is_mn_major ? row : k_tile * kLine<T>,
          line = own.is_mn_major ? k_tile * kLine<T> : row;
      int2 tap{};
      if (!p.taps_in_mn || own.tensor.is_im2col) {
        uint32_t rest = p.taps_in_mn ? row / kLine<T> : k_tile;
        (own.is_mn_major && !p.taps_in_mn ? line : in_line) = p.lines_per_tap.divmod(rest) * kLine<T>;
        tap.x = p.taps_across.divmod(rest), tap.y = rest;
      }
      const int4 at = own.coordinates(in_line, line, tap, tile.batch);
      // The first round passes at once: a new barrier counts as after a phase of parity 1.
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      if (lane == 0) shared.full[pipeline.stage].arrive_expect_tx(bytes);
      __syncwarp();
      if (exists) {
        tma_load(target + pipeline.stage * shared.kStageBytes, is_b ? &maps.b : &maps.a, own.tensor.is_im2col,
                 at, own.offsets(tap), shared.full[pipeline.stage]);
      }
      __syncwarp();
    }
  });
}

// Transposes 32x32 swizzled floats in place. Each lane has two 4x4 blocks, on diagonals to spare the banks.
[[maybe_unused]] __device__ void transpose_box(char* box) {
  const int lane = threadIdx.x % 32, across = lane % 8;
  auto at = [&](int line, int vector) {
    return reinterpret_cast<float*>(box + line * kLineBytes + (vector ^ line % 8) * 16);
  };
  Vector<float, 4> lines[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) lines[i] = load<4>(at((across ^ (lane / 8 + i / 4 * 4)) * 4 + i % 4, across));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto* block = lines + i / 4 * 4;
    store(at(across * 4 + i % 4, across ^ (lane / 8 + i / 4 * 4)),
          Vector<float, 4>{block[0][i % 4], block[1][i % 4], block[2][i % 4], block[3][i % 4]});
  }
}

template <int TileM, int TileN>
__device__ void transpose_stages(const WgmmaParams& p, Shared<TileM, TileN>& shared, int transposer) {
  const int first = p.a.is_mn_major ? 0 : TileM, end = p.b.is_mn_major ? TileM + TileN : TileM;
  Pipeline pipeline{Shared<TileM, TileN>::kStages};
  for_own_tiles(p, [&](const Tile& tile) {
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
      shared.full[pipeline.stage].wait(pipeline.phase);
      for (int row = first + transposer * 32; row < end; row += kTransposers * 32)
        transpose_box(shared.stages[pipeline.stage] + row * kLineBytes);
      fence_proxy_async();
      shared.transposed[pipeline.stage].arrive();
    }
  });
}

// One warp of a warpgroup that has half of a tile's rows.
template <class T, int TileM, int TileN>
struct Consumer {
  static constexpr int kBoxes = TileM / 2 / kBoxRows;

  const WgmmaParams& p;
  Shared<TileM, TileN>& shared;
  int warp, buffer = 0;
  Pipeline pipeline{Shared<TileM, TileN>::kStages};
  float accumulators[kBoxes][TileN / 2];

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
  }

  template <bool MnMajorA, bool MnMajorB>
  __device__ __forceinline__ void main_loop(int k_tiles, Mbarrier* ready) {
    int last = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, last = pipeline.stage, pipeline.advance()) {
      const uint32_t stage = shared_address(shared.stages[pipeline.stage]);
      const uint64_t a = box_descriptor(stage + warp / 4 * kBoxes * kBoxBytes),
                     b = box_descriptor(stage + TileM * kLineBytes);
      ready[pipeline.stage].wait(pipeline.phase);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4 * kBoxes; ++i) {
        const int quarter = i / kBoxes, box = i % kBoxes;
        wgmma<T, MnMajorA, MnMajorB>(accumulators[box],
                                     a + box * (kBoxBytes / 16) + quarter * kQuarter<MnMajorA>,
                                     b + quarter * kQuarter<MnMajorB>, k_tile | quarter);
      }
      wgmma_commit();
      // One K tile stays in flight, so the stage that is now free is the one before it.
      wgmma_wait<1>();
      if (k_tile > 0) release(last);
    }
    wgmma_wait<0>();
    release(last);
#pragma unroll
    for (auto& box : accumulators) pin(box);
  }

  __device__ __forceinline__ void main_loop(int k_tiles) {
    if constexpr (sizeof(T) == 4) {
      main_loop<false, false>(k_tiles, p.a.is_mn_major || p.b.is_mn_major ? shared.transposed : shared.full);
    } else if (p.a.is_mn_major) {
      p.b.is_mn_major ? main_loop<true, true>(k_tiles, shared.full)
                      : main_loop<true, false>(k_tiles, shared.full);
    } else {
      p.b.is_mn_major ? main_loop<false, true>(k_tiles, shared.full)
                      : main_loop<false, false>(k_tiles, shared.full);
    }
  }

  template <class Out>
  __device__ __forceinline__ void epilogue(const Tile& tile, const CUtensorMap& map) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int row = tile.m + (warp / 4 * kBoxes + box) * kBoxRows + warp % 4 * kWarpRows;
      int4 at = p.out.coordinates(tile.n, row, {}, tile.batch);
      at.w += tile.split;
#pragma unroll
      for (int column = 0; column < TileN; column += kLine<Out>, at.x += kLine<Out>) {
        if (row >= p.a.rows || at.x >= p.b.rows) break;
        float values[kLine<Out> / 2];
        memcpy(values, accumulators[box] + column / 2, sizeof(values));
        if constexpr (std::is_same_v<Out, T>)
          apply_epilogue<T, kLine<Out> / 2>(p.epilogue, values, row, at.x, p.a.rows, p.b.rows);
        store_lines<Out>(shared.stores[warp][buffer ^= 1], values, map, p.out.tensor.is_im2col, at);
      }
    }
  }
};

template <class T, int TileM, int TileN>
__global__ __launch_bounds__(kThreads, 1) void wgmma_kernel(const __grid_constant__ WgmmaParams p,

                                                            const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<Shared<TileM, TileN>*>(dynamic_shared);
  // The swizzle goes by addresses.
  if (shared_address(&shared) % (8 * kLineBytes) != 0) __trap();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x < shared.kStages) {
    shared.full[threadIdx.x].init(1);
    shared.transposed[threadIdx.x].init(kTransposers * 32);
    shared.empty[threadIdx.x].init(kConsumers);
    fence_proxy_async();
  }
  if (threadIdx.x == 32)
    prefetch_tensor_map(maps.a), prefetch_tensor_map(maps.b), prefetch_tensor_map(maps.out);
  __syncthreads();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < kConsumers) {
    Consumer<T, TileM, TileN> consumer{p, shared, warp};
    for_own_tiles(p, [&](const Tile& tile) {
      consumer.main_loop(tile.k_tiles);
      sizeof(T) == 4 || p.is_wide ? consumer.template epilogue<float>(tile, maps.out)
                                  : consumer.template epilogue<T>(tile, maps.out);
    });
    tma_store_wait<0>();
  } else {
    const int loading = sizeof(T) == 4 && (p.a.is_mn_major || p.b.is_mn_major) ? 1 : 1 + kTransposers,
              producer = warp - kConsumers;
    static_assert(1 + kTransposers <= Shared<TileM, TileN>::kStages,
                  "or a producer could get two rounds ahead");
    if (producer < loading) {
      produce<T>(p, maps, shared, producer, loading);
    } else if constexpr (sizeof(T) == 4) {
      transpose_stages(p, shared, producer - 1);
    }
  }
#endif
}

template <class T, int TileM, int TileN>
Error launch_tiles(const WgmmaParams& p, const Target& target, const Maps& maps) {
  return launch<wgmma_kernel<T, TileM, TileN>>(target, std::min(p.schedule.count, target.card.sms), kThreads,
                                               sizeof(Shared<TileM, TileN>), p, maps);
}

template <class T>
Error launch_wgmma(const WgmmaParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    // TMA rounds floats that it loads as TF32, and only moves halves.
    const auto type = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const bool is_wide = sizeof(T) == 4 || p.is_wide;
    auto box_of = [](const Matrix& operand) {
      return int3{kLine<T>, operand.is_mn_major ? kLine<T> : kBoxRows, 1};
    };
    Maps maps;
    if (Error error = encode(maps.a, p.a.tensor, type, box_of(p.a), target)) return error;
    if (Error error = encode(maps.b, p.b.tensor, type, box_of(p.b), target)) return error;
    if (Error error = encode(maps.out, p.out.tensor, is_wide ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : type,
                             {is_wide ? kLine<float> : kLine<T>, kWarpRows, 1}, target))
      return error;
    if (p.tile_m == 128 && p.tile_n == 256) return launch_tiles<T, 128, 256>(p, target, maps);
    if (p.tile_m == 128 && p.tile_n == 128) return launch_tiles<T, 128, 128>(p, target, maps);
    if (p.tile_m == 256 && p.tile_n == 128) return launch_tiles<T, 256, 128>(p, target, maps);
    if (p.tile_m == 256 && p.tile_n == 64) return launch_tiles<T, 256, 64>(p, target, maps);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_wgmma, WgmmaParams, launch_wgmma)

}  // namespace tch_ops::gemm
