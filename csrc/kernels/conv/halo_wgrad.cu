// The wgrad of a dense convolution with three columns of taps on Hopper: a GEMM whose K is the pixels, split
// over blocks. gemm/split_k.cu adds up.
//
// Tile:   64 filters (M), one chunk under a row's three taps (N), and 8 x 8 pixels (K).
// Loads:  A producer warp issues TMA loads of the gradient's tile, and of the input's with its halo.
// Math:   wgmma, with a warpgroup for each row of taps. The three boxes of its N overlap.
// Shared: Up to eight stages of both.
// Bound:  The tensor cores, of which fewer than 64 filters or channels leave a part idle.
#include "common/reduce.cuh"
#include "kernels/conv/halo.cuh"

namespace tch_ops::conv {
namespace {

constexpr int kTaps = 3;

struct Maps {
  CUtensorMap source, grad;
};

// After the stages.
struct Barriers {
  Mbarrier full[kHaloWgradStages], empty[kHaloWgradStages];
};

template <class T>
__global__ __launch_bounds__(128 * kTaps + 32,
                             1) void halo_wgrad_kernel(const __grid_constant__ HaloWgradParams p,
                                                       const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const HaloTiling& t = p.tiling;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32, ky = warp / 4,
            stage_bytes = kBoxBytes + t.box_bytes;
  const uint32_t stages = aligned_shared(), splits = t.jobs.quotient(gridDim.x);
  auto& barriers = *reinterpret_cast<Barriers*>(dynamic_shared + p.stages * stage_bytes);
  uint32_t split = blockIdx.x;
  const int job = t.jobs.divmod(split), first_channel = job % t.chunks * kHaloChunk,
            first_filter = job / t.chunks * kHaloChunk;
  if (threadIdx.x < p.stages) {
    if (threadIdx.x == 0) prefetch_tensor_map(maps.source), prefetch_tensor_map(maps.grad);
    barriers.full[threadIdx.x].init(1), barriers.empty[threadIdx.x].init(4 * t.taps[0]);
    fence_proxy_async();
  }
  __syncthreads();
  await_previous_kernel();
  let_next_kernel_start();

  Pipeline pipeline{p.stages};
  if (ky == t.taps[0]) {
#pragma unroll 1
    for (uint32_t tile = split; tile < t.tiles && lane == 0; tile += splits, pipeline.advance()) {
      const uint32_t stage = stages + pipeline.stage * stage_bytes;
      Mbarrier& full = barriers.full[pipeline.stage];
      barriers.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      full.arrive_expect_tx(kBoxBytes + loaded_bytes(t));
      tma_load(stage, &maps.grad, false, corner_of(t, tile, first_filter), {}, full);
      load_with_halo(stage + kBoxBytes, maps.source, t, corner_of(t, tile, first_channel), full);
    }
    return;
  }

  float accumulators[kTaps * kHaloChunk / 2];
  const int row_bytes = t.sides[1] * kLineBytes;
  int last = -1;
#pragma unroll 1
  for (uint32_t tile = split; tile < t.tiles; tile += splits, last = pipeline.stage, pipeline.advance()) {
    const uint32_t stage = stages + pipeline.stage * stage_bytes;
    const uint64_t grads = box_descriptor(stage),
                   pixels = box_descriptor(stage + kBoxBytes + ky * t.tap_steps[0] * row_bytes, row_bytes,
                                           t.tap_steps[1] * kLineBytes);
    barriers.full[pipeline.stage].wait(pipeline.phase);
    wgmma_fence();
    // A quarter is two rows of the tile.
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      wgmma<T, true, true>(accumulators, grads + quarter * kQuarter<true>,
                           pixels + quarter * 2 * row_bytes / 16, quarter > 0 || last >= 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (last >= 0 && lane == 0) barriers.empty[last].arrive();
  }
  wgmma_wait<0>();
  pin(accumulators);

  const int channels = p.source.sizes[0], filters = p.grad.sizes[0], pitch = t.taps[0] * kTaps * channels;
  const int filter = first_filter + warp % 4 * 16 + lane / 4, channel = first_channel + lane % 4 * 2;
  float* first = p.partials + (int64_t(split) * filters + filter) * pitch + ky * kTaps * channels + channel;
#pragma unroll
  for (int i = 0; i < kTaps * kHaloChunk / 2; i += 2) {
    const int down = i / 2 % 2 * 8, kx = i / (kHaloChunk / 2), across = i % (kHaloChunk / 2) / 4 * 8;
    store_if(filter + down < filters && channel + across < channels,
             first + down * pitch + kx * channels + across,
             Vector<float, 2>{accumulators[i], accumulators[i + 1]});
  }
#endif
}

template <class T>
Error launch_wgrad(const HaloWgradParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    Maps maps;
    if (Error error = encode_halves(maps.source, p.source, p.tiling.sides[1], p.tiling.sides[0], target))
      return error;
    if (Error error = encode_halves(maps.grad, p.grad, kHaloSide, kHaloSide, target)) return error;
    if (p.tiling.taps[1] == kTaps) return launch_grid<halo_wgrad_kernel<T>>(target, p.grid, p, maps);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(conv_halo_wgrad, HaloWgradParams, launch_wgrad)

}  // namespace tch_ops::conv
