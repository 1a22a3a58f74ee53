// The product on Hopper. In each block four helper warps order boxes from the copy engine, and two warpgroups
// multiply them and store their sums. Where boxes of floats lie the wrong way for the tensor cores, three of
// the helpers turn them.
#include "gemm/hopper.cuh"
#include "gemm/results.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kWorkers = 8, kTurners = 3, kThreads = (kWorkers + 1 + kTurners) * 32;

template <int Rows, int Columns>
struct Shared {
  static constexpr int kStageBytes = (Rows + Columns) * kLineBytes, kStages = (192 << 10) / kStageBytes;

  char stages[kStages][kStageBytes];
  ResultLines results[kWorkers];
  Barrier loaded[kStages], turned[kStages], used[kStages];
};

// Each lane orders one box of a stage. That takes longer than a small tile's step, so the warps take turns.
template <class T, int Rows, int Columns>
__device__ void order_boxes(const HopperProduct& p, const Schedule& schedule, const Maps& maps,
                            Shared<Rows, Columns>& shared, int turn, int warps) {
  const int lane = threadIdx.x % 32, a_boxes = Rows / (p.a.is_transposed ? kLine<T> : kBoxRows);
  const bool is_b = lane >= a_boxes;
  const Matrix own = is_b ? p.b : p.a;
  const int box_rows = own.is_transposed ? kLine<T> : kBoxRows,
            within = (is_b ? lane - a_boxes : lane) * box_rows;
  const uint32_t target = shared_address(shared.stages) + (is_b * Rows + within) * kLineBytes;
  Ring ring{Shared<Rows, Columns>::kStages};
  schedule.for_own_tiles(p, [&](const Tile& tile) {
    const int row = (is_b ? tile.column : tile.row) + within;
    const bool exists = within < (is_b ? Columns : Rows) && row < own.rows;
    const int bytes = __reduce_add_sync(kAllLanes, exists ? box_rows * kLineBytes : 0);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      if (turn-- > 0) continue;
      turn = warps - 1;
      int in_line = own.is_transposed ? row : step * kLine<T>,
          line = own.is_transposed ? step * kLine<T> : row;
      int2 tap{};
      if (!p.taps_are_rows || own.boxes.has_window) {
        uint32_t rest = p.taps_are_rows ? row / kLine<T> : step;
        (own.is_transposed && !p.taps_are_rows ? line : in_line) = p.lines_per_tap.split(rest) * kLine<T>;
        tap.x = p.taps_across.split(rest), tap.y = rest;
      }
      const int4 at = own.coordinates(in_line, line, tap, tile.batch);
      shared.used[ring.stage].await(ring.parity ^ 1);
      if (lane == 0) shared.loaded[ring.stage].arrive_expecting(bytes);
      __syncwarp();
      if (exists) {
        load_box(target + ring.stage * shared.kStageBytes, is_b ? &maps.b : &maps.a, own.boxes.has_window, at,
                 own.offsets(tap), shared.loaded[ring.stage]);
      }
      __syncwarp();
    }
  });
}

// Transposes 32x32 swizzled floats in place. Each lane has two 4x4 blocks, on diagonals to spare the banks.
[[maybe_unused]] __device__ void turn_box(char* box) {
  const int lane = threadIdx.x % 32, across = lane % 8;
  auto at = [&](int line, int pack) {
    return reinterpret_cast<float*>(box + line * kLineBytes + (pack ^ line % 8) * 16);
  };
  Pack<float, 4> lines[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) lines[i] = load<4>(at((across ^ (lane / 8 + i / 4 * 4)) * 4 + i % 4, across));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto* block = lines + i / 4 * 4;
    store(at(across * 4 + i % 4, across ^ (lane / 8 + i / 4 * 4)),
          Pack<float, 4>{block[0][i % 4], block[1][i % 4], block[2][i % 4], block[3][i % 4]});
  }
}

template <int Rows, int Columns>
__device__ void turn_boxes(const HopperProduct& p, const Schedule& schedule, Shared<Rows, Columns>& shared,
                           int turner) {
  const int first = p.a.is_transposed ? 0 : Rows, end = p.b.is_transposed ? Rows + Columns : Rows;
  Ring ring{Shared<Rows, Columns>::kStages};
  schedule.for_own_tiles(p, [&](const Tile& tile) {
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      shared.loaded[ring.stage].await(ring.parity);
      for (int row = first + turner * 32; row < end; row += kTurners * 32)
        turn_box(shared.stages[ring.stage] + row * kLineBytes);
      publish_shared();
      shared.turned[ring.stage].arrive();
    }
  });
}

// One warp of a group that has half of a tile's rows.
template <class T, int Rows, int Columns>
struct Worker {
  static constexpr int kBoxes = Rows / 2 / kBoxRows;

  const HopperProduct& p;
  Shared<Rows, Columns>& shared;
  int warp, turn = 0;
  Ring ring{Shared<Rows, Columns>::kStages};
  float sums[kBoxes][Columns / 2];

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) shared.used[stage].arrive();
  }

  template <bool TransposedA, bool TransposedB>
  __device__ __forceinline__ void multiply(int steps, Barrier* ready) {
    int last = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, last = ring.stage, ring.advance()) {
      const uint32_t stage = shared_address(shared.stages[ring.stage]);
      const uint64_t a = box_descriptor(stage + warp / 4 * kBoxes * kBoxBytes),
                     b = box_descriptor(stage + Rows * kLineBytes);
      ready[ring.stage].await(ring.parity);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4 * kBoxes; ++i) {
        const int quarter = i / kBoxes, box = i % kBoxes;
        start_product<T, TransposedA, TransposedB>(
            sums[box], a + box * (kBoxBytes / 16) + quarter * kQuarter<TransposedA>,
            b + quarter * kQuarter<TransposedB>, step | quarter);
      }
      commit_products();
      await_products<1>();
      if (step > 0) release(last);
    }
    await_products<0>();
    release(last);
#pragma unroll
    for (auto& box : sums) pin(box);
  }

  __device__ __forceinline__ void multiply(int steps) {
    if constexpr (sizeof(T) == 4) {
      multiply<false, false>(steps, p.a.is_transposed || p.b.is_transposed ? shared.turned : shared.loaded);
    } else if (p.a.is_transposed) {
      p.b.is_transposed ? multiply<true, true>(steps, shared.loaded)
                        : multiply<true, false>(steps, shared.loaded);
    } else {
      p.b.is_transposed ? multiply<false, true>(steps, shared.loaded)
                        : multiply<false, false>(steps, shared.loaded);
    }
  }

  template <class Out>
  __device__ __forceinline__ void store_tile(const Tile& tile, const CUtensorMap& map) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int row = tile.row + (warp / 4 * kBoxes + box) * kBoxRows + warp % 4 * kWarpRows;
      int4 at = p.out.coordinates(tile.column, row, {}, tile.batch);
      at.w += tile.part;
#pragma unroll
      for (int column = 0; column < Columns; column += kLine<Out>, at.x += kLine<Out>) {
        if (row >= p.a.rows || at.x >= p.b.rows) break;
        float values[kLine<Out> / 2];
        memcpy(values, sums[box] + column / 2, sizeof(values));
        if constexpr (std::is_same_v<Out, T>)
          finish_line<T, kLine<Out> / 2>(p.finish, values, row, at.x, p.a.rows, p.b.rows);
        store_lines<Out>(shared.results[warp][turn ^= 1], values, map, p.out.boxes.has_window, at);
      }
    }
  }
};

template <class T, int Rows, int Columns>
__global__ __launch_bounds__(kThreads, 1) void hopper_kernel(const __grid_constant__ HopperProduct p,
                                                             const __grid_constant__ Schedule schedule,
                                                             const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<Shared<Rows, Columns>*>(dynamic_shared);
  // The swizzle goes by addresses.
  if (shared_address(&shared) % (8 * kLineBytes) != 0) __trap();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x < shared.kStages) {
    shared.loaded[threadIdx.x].expect_arrivals(1);
    shared.turned[threadIdx.x].expect_arrivals(kTurners * 32);
    shared.used[threadIdx.x].expect_arrivals(kWorkers);
    publish_shared();
  }
  if (threadIdx.x == 32) prefetch_map(maps.a), prefetch_map(maps.b), prefetch_map(maps.out);
  __syncthreads();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < kWorkers) {
    Worker<T, Rows, Columns> worker{p, shared, warp};
    schedule.for_own_tiles(p, [&](const Tile& tile) {
      worker.multiply(tile.steps);
      sizeof(T) == 4 || p.is_wide ? worker.template store_tile<float>(tile, maps.out)
                                  : worker.template store_tile<T>(tile, maps.out);
    });
    await_stores<0>();
  } else {
    const int ordering = sizeof(T) == 4 && (p.a.is_transposed || p.b.is_transposed) ? 1 : 1 + kTurners,
              helper = warp - kWorkers;
    static_assert(1 + kTurners <= Shared<Rows, Columns>::kStages, "or a helper could get two rounds ahead");
    if (helper < ordering) {
      order_boxes<T>(p, schedule, maps, shared, helper, ordering);
    } else if constexpr (sizeof(T) == 4) {
      turn_boxes(p, schedule, shared, helper - 1);
    }
  }
#endif
}

template <class T, int Rows, int Columns>
Error launch_tiles(const HopperProduct& p, const Target& target, const Maps& maps) {
  const Schedule schedule(p);
  return launch<hopper_kernel<T, Rows, Columns>>(target, blocks_for(schedule.count, target), kThreads,
                                                 sizeof(Shared<Rows, Columns>), p, schedule, maps);
}

template <class T>
Error launch_hopper(const HopperProduct& p, const Target& target) {
  if constexpr (!is_double<T>) {
    // The engine rounds floats that it loads as TF32, and only moves halves.
    const auto type = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const bool is_wide = sizeof(T) == 4 || p.is_wide;
    Maps maps;
    Error error = make_context_current(target);
    if (!error)
      error = p.a.boxes.encode(maps.a, type, {kLine<T>, p.a.is_transposed ? kLine<T> : kBoxRows, 1});
    if (!error)
      error = p.b.boxes.encode(maps.b, type, {kLine<T>, p.b.is_transposed ? kLine<T> : kBoxRows, 1});
    if (!error)
      error = p.out.boxes.encode(maps.out, is_wide ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : type,
                                 {is_wide ? kLine<float> : kLine<T>, kWarpRows, 1});
    if (error) return error;
    if (p.tile_rows == 128 && p.tile_columns == 256) return launch_tiles<T, 128, 256>(p, target, maps);
    if (p.tile_rows == 128 && p.tile_columns == 128) return launch_tiles<T, 128, 128>(p, target, maps);
    if (p.tile_rows == 256 && p.tile_columns == 128) return launch_tiles<T, 256, 128>(p, target, maps);
    if (p.tile_rows == 256 && p.tile_columns == 64) return launch_tiles<T, 256, 64>(p, target, maps);
  }
  return strdup("no Hopper kernel for this type and tile");
}

// Its bound tells whether the code that the card runs was built for sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(32) void probe_kernel() {}
#else
__global__ void probe_kernel() {}
#endif

struct Probe {
  int32_t* has_kernel;  // on the host
};

template <class T>
Error probe(const Probe& p, const Target&) {
  cudaFuncAttributes attributes{};
  const Error error = describe(cudaFuncGetAttributes(&attributes, probe_kernel));
  *p.has_kernel = attributes.maxThreadsPerBlock == 32;
  return error;
}

}  // namespace

TCH_OPS_KERNEL(product_hopper, HopperProduct, launch_hopper)
TCH_OPS_KERNEL(product_probe, Probe, probe)

}  // namespace tch_ops::gemm
