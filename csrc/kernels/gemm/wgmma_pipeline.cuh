// What the GEMMs on wgmma share before their math: the stages, the order of the tiles, and the producers.
#pragma once

#include "abi/gemm.h"
#include "common/tensor_map.cuh"
#include "epilogue/tma_store.cuh"

namespace tch_ops::gemm {

// Warps. A helper is a producer, or reworks the stages that have come.
constexpr int kConsumers = 8, kHelpers = 4, kWgmmaThreads = (kConsumers + kHelpers) * 32;

// Of a consumer's thread and a helper's. Together they have what the block was launched with. The helpers
// need more to rework floats.
template <class T>
constexpr int kConsumerRegisters = sizeof(T) == 4 ? 208 : 224;
template <class T>
constexpr int kHelperRegisters = 3 * 168 - 2 * kConsumerRegisters<T>;

// A stage has A's lines and then B's, the latter `Planes` times.
template <int TileM, int TileN, int Planes = 1>
struct Shared {
  static constexpr int kTileM = TileM, kTileN = TileN, kStageBytes = (TileM + Planes * TileN) * kLineBytes,
                       kStages = kPipelineBytes / kStageBytes;

  char stages[kStages][kStageBytes];
  StoreBuffers stores[kConsumers];
  // A stage is full once TMA has written it, and empty once every consumer warp has read it.
  Mbarrier full[kStages], reworked[kStages], empty[kStages];
};

struct Maps {
  CUtensorMap a, b, out, slope;
};

struct Tile {
  int m, n, split, first_k_tile, k_tiles;
  int2 batch;
};

// Ends once the operands may be loaded. `reworkers` warps rework each stage.
template <class Shared>
__device__ __forceinline__ Shared& start_pipeline(const WgmmaParams& p, const Maps& maps, int reworkers) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  // The swizzle goes by addresses.
  if (shared_address(&shared) % (8 * kLineBytes) != 0) __trap();
  if (threadIdx.x == 32 * kConsumers)
    prefetch_tensor_map(maps.a), prefetch_tensor_map(maps.b), prefetch_tensor_map(maps.out);
  // A warp for each stage, since the lanes of one would take turns.
  if (const int stage = threadIdx.x / 32; threadIdx.x % 32 == 0 && stage < shared.kStages) {
    shared.full[stage].init(1);
    shared.reworked[stage].init(reworkers * 32);
    shared.empty[stage].init(kConsumers);
    fence_proxy_async();
  }
  __syncthreads();
  if (!p.loads_early) await_previous_kernel();
  let_next_kernel_start();
  return shared;
}

// The blocks take the tiles round robin. Producers and consumers each find the same ones.
template <class Visit>
__device__ __forceinline__ void for_own_tiles(const WgmmaParams& p, Visit&& visit) {
  const TileSchedule& schedule = p.schedule;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < schedule.count; index += gridDim.x) {
    uint32_t batch = index, band = schedule.per_gemm.divmod(batch);
    const uint32_t within = schedule.per_band.divmod(band),
                   height = min(schedule.band, schedule.tiles_m - band * schedule.band),
                   column = height == 1 ? within : within / height;
    const int row = band * schedule.band + within - column * height;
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

// The consumers load a residual by themselves, and would wait for memory once for each line.
template <class T, class Shared>
__device__ __forceinline__ void prefetch_residual(const WgmmaParams& p, const Tile& tile, int producer,
                                                  int producers) {
  constexpr int kLines = Shared::kTileN / kLine<T>;
#pragma unroll 1
  for (int i = producer * 32 + threadIdx.x % 32; i < Shared::kTileM * kLines; i += producers * 32) {
    const int row = tile.m + i / kLines, column = tile.n + i % kLines * kLine<T>;
    if (row < p.a.rows && column < p.b.rows)
      prefetch(bytes_after(p.out.at<T>(row, column, tile.batch), p.epilogue.ending.residual));
  }
}

// Each lane issues the load of one box of a stage. That takes longer than a small tile's wgmmas, so the
// producers take the stages round robin.
template <class T, class Shared>
__device__ __forceinline__ void produce(const WgmmaParams& p, const Maps& maps, Shared& shared, int producer,
                                        int producers) {
  constexpr int TileM = Shared::kTileM, TileN = Shared::kTileN;
  static_assert(kHelpers <= Shared::kStages, "or a producer could get two rounds ahead");
  const int lane = threadIdx.x % 32, a_boxes = TileM / (p.a.is_mn_major ? kLine<T> : kBoxRows);
  const bool is_b = lane >= a_boxes;
  const Matrix own = is_b ? p.b : p.a;
  const int box_rows = own.is_mn_major ? kLine<T> : kBoxRows,
            within = (is_b ? lane - a_boxes : lane) * box_rows;
  const uint32_t target = shared_address(shared.stages) + (is_b * TileM + within) * kLineBytes;
  Pipeline pipeline{Shared::kStages};
  int skip = producer;
  bool is_resident = false;
  for_own_tiles(p, [&](const Tile& tile) {
    if (p.epilogue.ending.residual) prefetch_residual<T, Shared>(p, tile, producer, producers);

    const int row = (is_b ? tile.n : tile.m) + within;
    const bool exists = within < (is_b ? TileN : TileM) && row < own.rows && !is_resident;
    is_resident = own.stays;
    const int bytes = __reduce_add_sync(kAllLanes, exists ? box_rows * kLineBytes : 0);
#pragma unroll 1
    for (int k_tile = tile.first_k_tile; k_tile < tile.first_k_tile + tile.k_tiles;
         ++k_tile, pipeline.advance()) {
      if (skip-- > 0) continue;
      skip = producers - 1;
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

// Reads 32 x 32 swizzled floats, and calls `write(offset, vector)` with each vector of their K-major form,
// which may take their place. Each lane has two 4 x 4 blocks, on diagonals to spare the banks.
template <bool MnMajor, class Write>
__device__ __forceinline__ void rework_box(const char* box, Write&& write) {
  const int lane = threadIdx.x % 32, across = lane % 8;
  auto at = [&](int line, int vector) { return swizzled(line, vector * 16); };
  auto source = [&](int i) { return at((across ^ (lane / 8 + i / 4 * 4)) * 4 + i % 4, across); };
  Vector<float, 4> lines[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    lines[i] = load<4>(reinterpret_cast<const float*>(box + (MnMajor ? source(i) : (i * 32 + lane) * 16)));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto* block = lines + i / 4 * 4;
    MnMajor ? write(at(across * 4 + i % 4, across ^ (lane / 8 + i / 4 * 4)),
                    Vector<float, 4>{block[0][i % 4], block[1][i % 4], block[2][i % 4], block[3][i % 4]})
            : write((i * 32 + lane) * 16, lines[i]);
  }
}

// Calls `rework(stage)` between each stage's load and its use.
template <class Shared, class Rework>
__device__ __forceinline__ void rework_stages(const WgmmaParams& p, Shared& shared, Rework&& rework) {
  Pipeline pipeline{Shared::kStages};
  for_own_tiles(p, [&](const Tile& tile) {
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
      shared.full[pipeline.stage].wait(pipeline.phase);
      rework(shared.stages[pipeline.stage]);
      fence_proxy_async();
      shared.reworked[pipeline.stage].arrive();
    }
  });
}

// `loaded` is the operands' type. TMA rounds floats that it loads as TF32, and only moves halves.
template <class T>
Error encode_maps(Maps& maps, const WgmmaParams& p, CUtensorMapDataType loaded, const Target& target) {
  auto box_of = [](const Matrix& operand) {
    return int3{kLine<T>, operand.is_mn_major ? kLine<T> : kBoxRows, 1};
  };
  if (Error error = encode(maps.a, p.a.tensor, loaded, box_of(p.a), target)) return error;
  if (Error error = encode(maps.b, p.b.tensor, loaded, box_of(p.b), target)) return error;
  // It is prefetched even where it is not used.
  if (p.is_ragged) return maps.out = maps.a, nullptr;
  const bool is_wide = sizeof(T) == 4 || p.is_wide;
  auto encode_output = [&](CUtensorMap& map, int64_t distance) {
    TmaTensor tensor = p.out.tensor;
    tensor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) + distance);
    return encode(map, tensor, is_wide ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : loaded,
                  {is_wide ? kLine<float> : kLine<T>, kWarpRows, 1}, target);
  };
  if (Error error = encode_output(maps.out, 0)) return error;
  return p.epilogue.ending.slope ? encode_output(maps.slope, p.epilogue.ending.slope) : nullptr;
}

}  // namespace tch_ops::gemm
