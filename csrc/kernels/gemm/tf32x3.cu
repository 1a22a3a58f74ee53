// The GEMM of floats with the accuracy of f32, on Hopper's tensor cores (3xTF32; Ootomo and Yokota, 2022).
// Each value is a high and a low TF32 part, and the product of the two low parts is left out.
//
// Tile:   128 x 64, and 32 of K.
// Loads:  Two producer warps issue TMA loads, as in wgmma.cu. Two more warps split B in shared memory.
// Math:   Two consumer warpgroups split their 64 rows of A in registers. Tensor cores truncate as they add,
//         so each K tile's high product is added up in plain f32. The two corrections are too small for that
//         to matter, and have accumulators of their own, which an infinity can spoil without harm.
// Shared: Six stages of A and both parts of B, and the store buffers.
// Bound:  The bandwidth of shared memory.
#include "kernels/gemm/wgmma_epilogue.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kTileM = kTf32x3TileM, kTileN = kTf32x3TileN, kSplitters = kTileN / 32;
[[maybe_unused]] constexpr int kProducers = kHelpers - kSplitters;
using Stages = Shared<kTileM, kTileN, 2>;

struct Parts {
  Vector<uint32_t, 4> high, low;

  Parts() = default;

  // Both are rounded, by adding half of their last place: the tensor cores cut the rest off.
  __device__ explicit Parts(const Vector<float, 4>& values) {
    constexpr uint32_t kHalf = 1 << 12;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The largest floats must not round to infinity. Adding 0 moves a NaN's payload into the bits that
      // stay.
      const float value = values[i];
      high[i] = (fabsf(value) < 0x1p127f ? __float_as_uint(value) + kHalf : __float_as_uint(value + 0.f)) &
                ~(2 * kHalf - 1);
      low[i] = __float_as_uint(value - __uint_as_float(high[i])) + kHalf;
    }
  }
};

// A warp's 16 rows from `row` on, over a quarter of a stage's K, as `mma` takes them.
template <bool MnMajor>
__device__ __forceinline__ Vector<float, 4> load_fragment(const char* stage, int row, int quarter) {
  const int lane = threadIdx.x % 32;
  Vector<float, 4> values;
  if constexpr (MnMajor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = quarter * 8 + i / 2 * 4 + lane % 4, m = row % 32 + i % 2 * 8 + lane / 4;
      values[i] = *reinterpret_cast<const float*>(stage + row / 32 * 32 * kLineBytes + swizzled(k, 4 * m));
    }
  } else {
    const auto words =
        ldmatrix<false>(shared_address(stage) + swizzled(row + lane % 16, (2 * quarter + lane / 16) * 16));
    memcpy(&values, &words, sizeof(values));
  }
  return values;
}

template <bool MnMajorA>
__device__ __forceinline__ void main_loop(Stages& shared, Pipeline& pipeline, int warp, int k_tiles,
                                          float (&sums)[kTileN / 2]) {
  float products[kTileN / 2], corrections[kTileN / 2];
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, pipeline.advance()) {
    const char* stage = shared.stages[pipeline.stage];
    const uint64_t high = box_descriptor(shared_address(stage) + kTileM * kLineBytes),
                   low = high + kTileN * kLineBytes / 16;
    shared.reworked[pipeline.stage].wait(pipeline.phase);
    Vector<float, 4> fragments[4];
    Parts a[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      fragments[quarter] = load_fragment<MnMajorA>(stage, warp * kWarpRows, quarter);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int along = quarter * kQuarter<false>;
      a[quarter] = Parts(fragments[quarter]);
      wgmma_fence();
      wgmma_tf32(corrections, a[quarter].low, high + along, k_tile | quarter);
      wgmma_tf32(products, a[quarter].high, high + along, quarter);
      wgmma_tf32(corrections, a[quarter].high, low + along, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    if (threadIdx.x % 32 == 0) shared.empty[pipeline.stage].arrive();
    pin(products);
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) sums[i] += products[i];
  }
  pin(corrections);
#pragma unroll
  for (int i = 0; i < kTileN / 2; ++i) sums[i] += isfinite(sums[i]) ? corrections[i] : 0;
}

__global__ __launch_bounds__(kWgmmaThreads, 1) void tf32x3_kernel(const __grid_constant__ WgmmaParams p,
                                                                  const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), helper = warp - kConsumers;
  auto& shared = start_pipeline<Stages>(p, maps, kSplitters);
  if (warp < kConsumers) {
    raise_register_limit<kConsumerRegisters<float>>();
    WarpEpilogue<float, Stages> epilogue{p, maps, shared, warp};
    Pipeline pipeline{Stages::kStages};
    for_own_tiles(p, [&](const Tile& tile) {
      float sums[1][kTileN / 2];
      p.a.is_mn_major ? main_loop<true>(shared, pipeline, warp, tile.k_tiles, sums[0])
                      : main_loop<false>(shared, pipeline, warp, tile.k_tiles, sums[0]);
      epilogue.store(tile, sums);
    });
    epilogue.finish();
  } else {
    lower_register_limit<kHelperRegisters<float>>();
    if (helper < kProducers) return produce<float>(p, maps, shared, helper, kProducers);
    rework_stages(p, shared, [&](char* stage) {
      char* box = stage + (kTileM + (helper - kProducers) * 32) * kLineBytes;
      auto write = [&](int offset, const Vector<float, 4>& vector) {
        const Parts parts(vector);
        store(reinterpret_cast<uint32_t*>(box + offset), parts.high);
        store(reinterpret_cast<uint32_t*>(box + offset + kTileN * kLineBytes), parts.low);
      };
      p.b.is_mn_major ? rework_box<true>(box, write) : rework_box<false>(box, write);
    });
  }
#endif
}

template <class T>
Error launch_tf32x3(const Tf32x3Params& p, const Target& target) {
  if (!std::is_same_v<T, float>) return no_instantiation();
  Maps maps;
  if (Error error = encode_maps<float>(maps, p.gemm, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, target)) return error;
  return launch<tf32x3_kernel>(target, p.gemm.schedule.blocks, kWgmmaThreads, sizeof(Stages), p.gemm, maps);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_tf32x3, Tf32x3Params, launch_tf32x3)

}  // namespace tch_ops::gemm
