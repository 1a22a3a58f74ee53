// The GEMM for every card, geometry, alignment and shift. f64 and tiny matrices take `naive_kernel`, at the
// end.
//
// Tile:   128 x 128, and 64 bytes of K.
// Loads:  All threads, by cp.async where they can. An element's address is the sum of two places, from
//         tables.
// Math:   Eight warps with mma.sync, or for strict f32 four warps with 16 x 8 FFMA accumulators in each
//         thread.
// Shared: Four stages, which the epilogue reuses, and the tables.
// Bound:  The cores, if both operands are vectorized; otherwise the instructions of the loads.
#include "kernels/gemm/gather_loader.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kStages = 4, kNaiveThreads = 256;

struct Shared {
  union {
    char tiles[kStages][2][kTileBytes];
    float accumulators[kTile][kTile + 2];
  };
  // For each operand. Those of K come for several stages at once, and are double-buffered.
  Place rows[2][kTile], ks[2][2][kTile];
};

// Calls `visit(side, index)` for this thread's share of two tables.
template <class Core, class Visit>
__device__ __forceinline__ void for_places(Visit&& visit) {
#pragma unroll 1
  for (int side = threadIdx.x / kTile; side < 2; side += Core::kThreads / kTile)
    visit(side, threadIdx.x % kTile);
}

// The epilogue goes through shared memory, so that a warp's stores are neighbours whatever the layout.
template <class Core>
__device__ void store_tile(const Core& core, const Output& out, Shared& shared, int64_t batch, int64_t split,
                           const int64_t (&first)[2], const int (&counts)[2]) {
  using T = typename Core::Element;
  __syncthreads();
  core.for_each([&](int row, int column, const Vector<float, 2>& pair) {
    store(&shared.accumulators[Core::first_row() + row][Core::first_column() + column], pair);
  });
  for_places<Core>([&](int side, int own) {
    shared.rows[side][own] = place_of(side ? out.n : out.m, (side ? first[1] : first[0]) + own);
  });
  __syncthreads();

  const bool by_columns = out.is_n_major;
  const int along_count = by_columns ? counts[1] : counts[0], lanes = along_count <= 32 ? 32 : kTile,
            along = threadIdx.x % lanes;
  if (along >= along_count) return;
  const int64_t offset =
      out.batch_offset(out.batch, batch) + split * out.split_stride + shared.rows[by_columns][along].offset;
  auto for_results = [&](auto unrolled, auto put) {
#pragma unroll(decltype(unrolled)::value)
    for (int across = threadIdx.x / lanes; across < (by_columns ? counts[0] : counts[1]);
         across += Core::kThreads / lanes) {
      const int row = by_columns ? across : along, column = by_columns ? along : across;
      put(offset + shared.rows[!by_columns][across].offset,
          shared.accumulators[row][column ^ Core::kSwapsPairs], first[0] + row, first[1] + column);
    }
  };
  if (out.epilogue.is_plain()) {
    for_results(Int<4>(), [&](int64_t at, float sum, int64_t m, int64_t n) {
      store_plain_result<T>(out, at, sum, batch, m, n);
    });
  } else {
    for_results(Int<1>(), [&](int64_t at, float sum, int64_t m, int64_t n) {
      store_ended_result<T>(out, at, sum, batch, m, n);
    });
  }
}

template <class Core>
__global__ __launch_bounds__(Core::kThreads, 2) void gather_kernel(const __grid_constant__ GatherParams p) {
  using Load = Loader<Core>;
  constexpr int kTilesPerSet = kTile / Load::kTileK;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  await_previous_kernel();
  Digits block{blockIdx.x};
  int64_t first[2];
  first[1] = int64_t(block.next(ceil_div(p.b.mn.count, kTile))) * kTile;
  first[0] = int64_t(block.next(ceil_div(p.a.mn.count, kTile))) * kTile;
  const int split = block.next(p.splits), batch = block.rest;
  const int counts[2] = {int(min(p.a.mn.count - first[0], int64_t(kTile))),
                         int(min(p.b.mn.count - first[1], int64_t(kTile)))};
  const int64_t k_count = min(p.k_per_split, p.a.k.count - split * p.k_per_split);
  const int k_tiles = ceil_div(k_count, Load::kTileK), whole_k_tiles = k_count / Load::kTileK;
  const char *a_data = static_cast<const char*>(p.a.data) + p.out.batch_offset(p.a.batch, batch),
             *b_data = static_cast<const char*>(p.b.data) + p.out.batch_offset(p.b.batch, batch);

  auto place_ks = [&](int set) {
    for_places<Core>([&](int side, int own) {
      shared.ks[set % 2][side][own] =
          place_of<Side::K>(side ? p.b : p.a, split * p.k_per_split + int64_t(set) * kTile + own);
    });
  };
  for_places<Core>([&](int side, int own) {
    shared.rows[side][own] = place_of<Side::Mn>(side ? p.b : p.a, (side ? first[1] : first[0]) + own);
  });
  place_ks(0);

  auto corner_of = [&](const Operand& operand, const char* data, int side) {
    const char* corner =
        data + first[side] * operand.mn.digits[0].stride + split * p.k_per_split * operand.k.digits[0].stride;
    return operand.is_plain && counts[side] == kTile ? corner : nullptr;
  };
  const char *a_corner = corner_of(p.a, a_data, 0), *b_corner = corner_of(p.b, b_data, 1);

  Core core;
  const int own_columns = Core::first_row() < counts[0] ? counts[1] - Core::first_column() : 0;
// Each round loads one K tile, and multiplies the one that was loaded three rounds before.
#pragma unroll 1
  for (unsigned loaded = 0; loaded < k_tiles + kStages - 1; ++loaded) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    const int set = loaded / kTilesPerSet, start = loaded % kTilesPerSet * Load::kTileK;
    const bool needs_tables = !a_corner || !b_corner || loaded + 2 * kTilesPerSet > whole_k_tiles;
    if (start == 0 && needs_tables && loaded + kTilesPerSet < k_tiles) place_ks(set + 1);
    if (loaded == whole_k_tiles) a_corner = b_corner = nullptr;
    Load a{p.a,     a_data, shared.rows[0], shared.ks[set % 2][0] + start, shared.tiles[loaded % kStages][0],
           a_corner};
    Load b{p.b,     b_data, shared.rows[1], shared.ks[set % 2][1] + start, shared.tiles[loaded % kStages][1],
           b_corner};
    // Only the core with few threads has the registers to hold both operands.
    constexpr bool kHoldsBoth = !Core::kTakesKMajor;
    if (loaded < k_tiles) {
      b.template start<false>();
      if (!kHoldsBoth) b.finish();
      a.template start<true>();
    }
    cp_async_commit();
    if (a_corner) a_corner += Load::kTileK * p.a.k.digits[0].stride;
    if (b_corner) b_corner += Load::kTileK * p.b.k.digits[0].stride;
    if (loaded >= kStages - 1 && own_columns > 0) {
      const auto& tiles = shared.tiles[(loaded + 1) % kStages];
      core.add({tiles[0], bool(p.a.is_k_major)}, {tiles[1], bool(p.b.is_k_major)}, own_columns);
    }
    if (loaded < k_tiles) a.finish();
    if (loaded < k_tiles && kHoldsBoth) b.finish();
  }
  store_tile(core, p.out, shared, batch, split, first, counts);
}

// A thread has one result of one split, and loads each element by itself.
template <class T>
__global__ __launch_bounds__(kNaiveThreads) void naive_kernel(const __grid_constant__ GatherParams p) {
  await_previous_kernel();
  uint64_t index = thread_index();
  auto next = [&](int64_t count) {
    const int64_t digit = index % count;
    return index /= count, digit;
  };
  const int64_t column = next(p.b.mn.count), row = next(p.a.mn.count), split = next(p.splits), batch = index;
  if (batch >= p.out.batches()) return;
  const Place a_row = place_of<Side::Mn>(p.a, row), b_row = place_of<Side::Mn>(p.b, column);
  const char *a_data = static_cast<const char*>(p.a.data) + p.out.batch_offset(p.a.batch, batch),
             *b_data = static_cast<const char*>(p.b.data) + p.out.batch_offset(p.b.batch, batch);
  auto element = [](const Operand& operand, const char* data, Place row, int64_t k) -> Acc<T> {
    Place along_k = place_of<Side::K>(operand, k);
    if (operand.keeps_border()) spare_border(operand, row, along_k);
    return is_present(operand, row, along_k)
               ? widen(*reinterpret_cast<const T*>(data + row.offset + along_k.offset))
               : 0;
  };
  Acc<T> sum = 0;
#pragma unroll 1
  for (int64_t k = split * p.k_per_split; k < min((split + 1) * p.k_per_split, p.a.k.count); ++k)
    sum += element(p.a, a_data, a_row, k) * element(p.b, b_data, b_row, k);
  const int64_t offset = p.out.batch_offset(p.out.batch, batch) + split * p.out.split_stride +
                         place_of(p.out.m, row).offset + place_of(p.out.n, column).offset;
  store_result<T>(p.out, offset, sum, batch, row, column);
}

template <class T>
Error launch_gather(const GatherParams& p, const Target& target) {
  const int64_t m = p.a.mn.count, n = p.b.mn.count, copies = p.splits * p.out.batches();
  if (p.math == Math::Naive)
    return launch<naive_kernel<T>>(target, ceil_div(m * n * copies, kNaiveThreads), kNaiveThreads, 0, p);
  [[maybe_unused]] const int64_t blocks = ceil_div(m, kTile) * ceil_div(n, kTile) * copies;
  if constexpr (!is_double<T>) {
    if (p.math == Math::Mma)
      return launch<gather_kernel<MmaCore<T>>>(target, blocks, MmaCore<T>::kThreads, sizeof(Shared), p);
    if (sizeof(T) == 4)
      return launch<gather_kernel<FfmaCore>>(target, blocks, FfmaCore::kThreads, sizeof(Shared), p);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_gather, GatherParams, launch_gather)

}  // namespace tch_ops::gemm
