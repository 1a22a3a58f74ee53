// The GEMM on Hopper, plain or as an implicit convolution, in halves and TF32. It is persistent and warp-
// specialised, with one block on each SM.
//
// Tile:   128 x 64 to 128 x 256, 256 x 64 or 256 x 128, and 128 bytes of K.
// Loads:  Four producer warps issue TMA loads, tiled or im2col. wgmma takes TF32 only K-major, so for an MN-
//         major operand one of them loads and three transpose each stage in place.
// Math:   Two consumer warpgroups, each with half of the tile's M. Their epilogue leaves by TMA stores.
// Shared: 192 KB of stages, four to eight of them, and 4 KB of store buffers for each consumer warp.
// Bound:  The tensor cores for a long K, L2's bandwidth for the narrow tiles, and the stores for a short K.
#include "kernels/gemm/wgmma_epilogue.cuh"

namespace tch_ops::gemm {
namespace {

[[maybe_unused]] constexpr int kTransposers = kHelpers - 1;

// One warp of a warpgroup that has half of a tile's rows.
template <class T, int TileM, int TileN>
struct Consumer {
  static constexpr int kBoxes = TileM / 2 / kBoxRows;

  const WgmmaParams& p;
  Shared<TileM, TileN>& shared;
  int warp;
  Pipeline pipeline{Shared<TileM, TileN>::kStages};
  float accumulators[kBoxes][TileN / 2];

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
  }

  // `meanwhile` runs once, beside the products of the second K tile.
  template <bool MnMajorA, bool MnMajorB, class Meanwhile>
  __device__ __forceinline__ void main_loop(int k_tiles, Mbarrier* ready, Meanwhile&& meanwhile) {
    int last = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, last = pipeline.stage, pipeline.advance()) {
      auto stage_of = [&](const Matrix& operand) {
        return shared_address(shared.stages[operand.stays ? k_tile : pipeline.stage]);
      };
      const uint64_t a = box_descriptor(stage_of(p.a) + warp / 4 * kBoxes * kBoxBytes),
                     b = box_descriptor(stage_of(p.b) + TileM * kLineBytes);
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
      if (k_tile == min(k_tiles - 1, 1)) meanwhile();
    }
    wgmma_wait<0>();
    release(last);
#pragma unroll
    for (auto& box : accumulators) pin(box);
  }

  template <class Meanwhile>
  __device__ __forceinline__ void main_loop(int k_tiles, Meanwhile&& meanwhile) {
    if constexpr (sizeof(T) == 4) {
      main_loop<false, false>(k_tiles, p.a.is_mn_major || p.b.is_mn_major ? shared.reworked : shared.full,
                              meanwhile);
    } else if (p.a.is_mn_major) {
      p.b.is_mn_major ? main_loop<true, true>(k_tiles, shared.full, meanwhile)
                      : main_loop<true, false>(k_tiles, shared.full, meanwhile);
    } else {
      p.b.is_mn_major ? main_loop<false, true>(k_tiles, shared.full, meanwhile)
                      : main_loop<false, false>(k_tiles, shared.full, meanwhile);
    }
  }
};

template <class T, int TileM, int TileN>
__global__ __launch_bounds__(kWgmmaThreads, 1) void wgmma_kernel(const __grid_constant__ WgmmaParams p,
                                                                 const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  auto& shared = start_pipeline<Shared<TileM, TileN>>(p, maps, kTransposers);
  if (warp < kConsumers) {
    raise_register_limit<kConsumerRegisters<T>>();
    Consumer<T, TileM, TileN> consumer{p, shared, warp};
    WarpEpilogue<T, Shared<TileM, TileN>> epilogue{p, maps, shared, warp};
    if (epilogue.kDeferred > 0 && epilogue.is_bare()) {
      for_own_tiles(p, [&](const Tile& tile) {
        consumer.main_loop(tile.k_tiles, [&] { epilogue.store_deferred(); });
        epilogue.template store_plain<T, epilogue.kBare>(tile, consumer.accumulators);
      });
      epilogue.store_deferred();
    } else {
      for_own_tiles(p, [&](const Tile& tile) {
        consumer.main_loop(tile.k_tiles, [] {});
        epilogue.store(tile, consumer.accumulators);
      });
    }
    epilogue.finish();
  } else {
    lower_register_limit<kHelperRegisters<T>>();
    const bool transposes = sizeof(T) == 4 && (p.a.is_mn_major || p.b.is_mn_major);
    const int producers = transposes ? 1 : kHelpers, helper = warp - kConsumers;
    if (helper < producers) {
      produce<T>(p, maps, shared, helper, producers);
    } else if (transposes) {
      const int first = p.a.is_mn_major ? 0 : TileM, end = p.b.is_mn_major ? TileM + TileN : TileM;
      rework_stages(p, shared, [&](char* stage) {
        for (int row = first + (helper - 1) * 32; row < end; row += kTransposers * 32) {
          char* box = stage + row * kLineBytes;
          rework_box<true>(box, [&](int offset, const Vector<float, 4>& vector) {
            store(reinterpret_cast<float*>(box + offset), vector);
          });
        }
      });
    }
  }
#endif
}

template <class T, int TileM, int TileN>
Error launch_tiles(const WgmmaParams& p, const Target& target, const Maps& maps) {
  return launch<wgmma_kernel<T, TileM, TileN>>(target, p.schedule.blocks, kWgmmaThreads,
                                               sizeof(Shared<TileM, TileN>), p, maps);
}

template <class T>
Error launch_wgmma(const WgmmaParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    Maps maps;
    const auto type = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    if (Error error = encode_maps<T>(maps, p, type, target)) return error;
    if (p.tile_m == 128 && p.tile_n == 256) return launch_tiles<T, 128, 256>(p, target, maps);
    if (p.tile_m == 128 && p.tile_n == 192) return launch_tiles<T, 128, 192>(p, target, maps);
    if (p.tile_m == 128 && p.tile_n == 128) return launch_tiles<T, 128, 128>(p, target, maps);
    if (p.tile_m == 128 && p.tile_n == 64) return launch_tiles<T, 128, 64>(p, target, maps);
    if (p.tile_m == 256 && p.tile_n == 128) return launch_tiles<T, 256, 128>(p, target, maps);
    if (p.tile_m == 256 && p.tile_n == 64) return launch_tiles<T, 256, 64>(p, target, maps);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_wgmma, WgmmaParams, launch_wgmma)

}  // namespace tch_ops::gemm
