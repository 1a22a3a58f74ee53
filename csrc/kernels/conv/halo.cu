// Dense convolution and its dgrad on Hopper, where a tile of filters fits shared memory. Each pixel is loaded
// little more than once, and a tap is only another start of wgmma's operand.
//
// Tile:   8 x 8 pixels (M) and 32 or 64 filters (N), for each of two to four *teams*, which are warpgroups.
// Loads:  TMA. A team fills its own two stages, each with one chunk of a tile and its halo.
// Math:   wgmma. The teams drift apart, so that one's epilogue hides behind the others' products.
// Shared: The block's filters, the stages, and a store buffer for each warp.
// Bound:  Shared memory's bandwidth, since each wgmma reads both operands for few columns.
#include "epilogue/column_sums.cuh"
#include "kernels/conv/halo.cuh"

namespace tch_ops::conv {
namespace {

struct Maps {
  CUtensorMap source, weight, out, slope;
};

// At the end of dynamic shared memory, whose start must stay aligned.
struct Tail {
  Mbarrier weights, full[kHaloTeams][kHaloTeamStages];
  alignas(16) Affine<float> affines[kHaloChunk];
};

// A warp has two rows of a tile.
template <class T, int TileN>
struct HaloEpilogue {
  using Values = Vector<float, TileN / 2>;

  const HaloParams& p;
  const Maps& maps;
  const Affine<float>* affines;
  char* lines;
  int summed_rows = 0;
  ColumnSums<T> sums;

  __device__ __forceinline__ void put(const Values& values, const CUtensorMap& map, int4 at) const {
    float line[kHaloChunk / 2] = {};
    memcpy(line, &values, sizeof(values));
    store_lines<T, 0>(lines, line, map, false, at);
  }

  __device__ __forceinline__ Values load_residual(int4 at) const {
    const uint64_t *sizes = p.out.sizes, *strides = p.out.strides;
    const int filter = at.x + threadIdx.x % 4 * 2, x = at.y + threadIdx.x % 32 / 4;
    const T* first =
        bytes_after(static_cast<const T*>(p.out.data) + filter,
                    p.epilogue.ending.residual + x * strides[0] + at.z * strides[1] + at.w * strides[2]);
    Vector<T, TileN / 2> terms;
#pragma unroll
    for (int i = 0; i < TileN / 2; i += 2) {
      const bool exists =
          filter + i / 4 * 8 < int(sizes[0]) && x < int(sizes[1]) && at.z + i / 2 % 2 < int(sizes[2]);
      const auto pair = load_if<2>(exists, bytes_after(first, i / 2 % 2 * strides[1]) + i / 4 * 8);
      memcpy(&terms[i], &pair, sizeof(pair));
    }
    return widen(terms);
  }

  __device__ __forceinline__ void store(Values values, int4 at) {
    const int rows = int(p.out.sizes[2]) - at.z, columns = min(int(p.out.sizes[1]) - at.y, kHaloSide);
    if (rows <= 0) return;
    if (!p.epilogue.is_empty()) {
#pragma unroll
      for (int i = 0; i < TileN / 2; ++i)
        values[i] = affines[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2](values[i]);
      apply_ending<T>(
          p.epilogue.ending, values, [&] { return load_residual(at); },
          [&](const Values& slopes) { put(slopes, maps.slope, at); });
    }
    put(values, maps.out, at);
    if (!p.sums) return;
    const uint32_t present = ((1 << columns) - 1) * (rows > 1 ? 1 + (1 << kHaloSide) : 1);
    sums.add(0, lines, present, summed_rows == 0);
    summed_rows += __popc(present);
  }
};

// One chunk of a tile under all taps. `weights` is the descriptor of the first tap's box.
template <class T, bool IsDgrad, int Quarters, int N>
__device__ __forceinline__ void multiply(const HaloParams& p, float (&accumulators)[N], uint32_t stage,
                                         uint64_t weights, int adds) {
  const HaloTiling& t = p.tiling;
  const int row_bytes = t.sides[1] * kLineBytes, box = p.weight_rows * kLineBytes / 16;
  uint64_t row = box_descriptor(stage, row_bytes);
#pragma unroll 1
  for (int ky = 0; ky < t.taps[0]; ++ky, row += t.tap_steps[0] * row_bytes / 16) {
    uint64_t pixels = row;
#pragma unroll 1
    for (int kx = 0; kx < t.taps[1]; ++kx, pixels += t.tap_steps[1] * kLineBytes / 16, weights += box) {
      wgmma_fence();
#pragma unroll
      for (int quarter = 0; quarter < Quarters; ++quarter, adds = 1) {
        wgmma<T, false, IsDgrad>(accumulators, pixels + quarter * kQuarter<false>,
                                 weights + quarter * kQuarter<IsDgrad>, adds);
      }
      wgmma_commit();
    }
  }
  wgmma_wait<0>();
  pin(accumulators);
}

template <class T, int TileN>
__global__ __launch_bounds__(128 * kHaloTeams, 1) void halo_kernel(const __grid_constant__ HaloParams p,
                                                                   const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const HaloTiling& t = p.tiling;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), team = warp / 4, teams = blockDim.x / 128;
  const int taps = t.taps[0] * t.taps[1], weight_box = p.weight_rows * kLineBytes,
            weight_bytes = t.chunks * taps * weight_box,
            stages_end = weight_bytes + teams * kHaloTeamStages * t.box_bytes;
  const uint32_t weights = aligned_shared(),
                 stages = weights + weight_bytes + team * kHaloTeamStages * t.box_bytes;
  auto lines_of = [&](int warp) { return dynamic_shared + stages_end + warp * kHaloStoreBytes; };
  Tail& tail = *reinterpret_cast<Tail*>(lines_of(4 * teams));
  uint32_t split = blockIdx.x;
  const int first_filter = t.jobs.divmod(split) * TileN, filters = p.out.sizes[0];
  // A block's teams are far apart, so that the last round's tiles spread over all SMs.
  const uint32_t splits = t.jobs.quotient(gridDim.x), first_tile = team * splits + split,
                 pace = teams * splits;

  const bool leads = threadIdx.x % 128 == 0;
  if (leads) {
    if (team == 0) tail.weights.init(1), prefetch_tensor_map(maps.weight), prefetch_tensor_map(maps.out);
    prefetch_tensor_map(maps.source);
    for (Mbarrier& full : tail.full[team]) full.init(1);
    fence_proxy_async();
  }
  __syncthreads();
  await_previous_kernel();
  let_next_kernel_start();

  uint32_t next_tile = first_tile;
  int next_chunk = 0;
  auto refill = [&](int stage) {
    if (leads && next_tile < t.tiles) {
      Mbarrier& full = tail.full[team][stage];
      full.arrive_expect_tx(loaded_bytes(t));
      load_with_halo(stages + stage * t.box_bytes, maps.source, t,
                     corner_of(t, next_tile, next_chunk * kHaloChunk), full);
    }
    if (++next_chunk == t.chunks) next_chunk = 0, next_tile += pace;
  };
  if (warp == 1) {
    if (threadIdx.x % 32 == 0) tail.weights.arrive_expect_tx(weight_bytes);
    __syncwarp();
    for (int box = threadIdx.x % 32; box < t.chunks * taps; box += 32) {
      const int channel = box / taps * kHaloChunk, tap = box % taps;
      tma_load(
          weights + box * weight_box, &maps.weight, false,
          p.is_dgrad ? int4{first_filter, channel, taps - 1 - tap, 0} : int4{channel, first_filter, tap, 0},
          {}, tail.weights);
    }
  }
#pragma unroll 1
  for (int stage = 0; stage < kHaloTeamStages; ++stage) refill(stage);
  if (!p.epilogue.is_empty()) {
    if (threadIdx.x < TileN)
      tail.affines[threadIdx.x] =
          affine_of<T>(p.epilogue, 0, 0, min(first_filter + int(threadIdx.x), filters - 1));
    __syncthreads();
  }
  tail.weights.wait(0);

  HaloEpilogue<T, TileN> epilogue{p, maps, tail.affines, lines_of(warp)};
  Pipeline pipeline{kHaloTeamStages};
  Vector<float, TileN / 2> accumulators;
#pragma unroll 1
  for (uint32_t tile = first_tile; tile < t.tiles; tile += pace) {
#pragma unroll 1
    for (int chunk = 0; chunk < t.chunks; ++chunk, pipeline.advance()) {
      const uint32_t stage = stages + pipeline.stage * t.box_bytes;
      const uint64_t boxes = box_descriptor(weights + chunk * taps * weight_box);
      tail.full[team][pipeline.stage].wait(pipeline.phase);
      auto run = [&](auto quarters) {
        p.is_dgrad ? multiply<T, true, quarters()>(p, accumulators.values, stage, boxes, chunk)
                   : multiply<T, false, quarters()>(p, accumulators.values, stage, boxes, chunk);
      };
      int(p.source.sizes[0]) - chunk* kHaloChunk <= kHaloChunk / 2 ? run(Int<2>()) : run(Int<4>());
      warps_sync<4>(team);
      refill(pipeline.stage);
    }
    int4 at = corner_of(t, tile, first_filter);
    at.z += warp % 4 * 2;
    epilogue.store(accumulators, at);
  }
  tma_store_wait<0>();
  if (!p.sums) return;

  auto totals_of = [&](int warp) { return reinterpret_cast<double2*>(lines_of(warp)); };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2; ++i)
    totals_of(warp)[ColumnSums<T>::column(i)] = epilogue.sums.totals(i, epilogue.summed_rows);
  __syncthreads();
  if (const int filter = first_filter + threadIdx.x; threadIdx.x < TileN && filter < filters)
    static_cast<double2*>(p.sums)[int64_t(split) * filters + filter] =
        total_over(4 * teams, threadIdx.x, totals_of);
#endif
}

template <class T>
Error launch_halo(const HaloParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    Maps maps;
    TmaTensor slope = p.out;
    slope.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slope.data) + p.epilogue.ending.slope);
    if (Error error = encode_halves(maps.source, p.source, p.tiling.sides[1], p.tiling.sides[0], target))
      return error;
    if (Error error = encode_halves(maps.weight, p.weight, p.weight_rows, 1, target)) return error;
    if (Error error = encode_halves(maps.out, p.out, kHaloSide, 2, target)) return error;
    if (Error error =
            p.epilogue.ending.slope ? encode_halves(maps.slope, slope, kHaloSide, 2, target) : nullptr)
      return error;
    static_assert(sizeof(Tail) <= 1024 && kHaloStoreBytes == kWarpRows * kLineBytes);
    if (p.tile_filters == 32) return launch_grid<halo_kernel<T, 32>>(target, p.grid, p, maps);
    if (p.tile_filters == 64) return launch_grid<halo_kernel<T, 64>>(target, p.grid, p, maps);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(conv_halo, HaloParams, launch_halo)

}  // namespace tch_ops::conv
