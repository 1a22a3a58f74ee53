// The product for every card, geometry and alignment: tiles that are gathered through tables of places, or
// for f64 and tiny matrices a thread for each sum.
#include "gemm/loader.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kStages = 4, kSumThreads = 256;

struct Shared {
  union {
    char tiles[kStages][2][kTileBytes];
    float sums[kTile][kTile + 2];
  };
  // For each operand. The depth's come for several stages at once, and in two sets that take turns.
  Place rows[2][kTile], depth[2][2][kTile];
};

// Calls `visit(side, index)` for this thread's share of two tables.
template <class Engine, class Visit>
__device__ __forceinline__ void for_places(Visit&& visit) {
#pragma unroll 1
  for (int side = threadIdx.x / kTile; side < 2; side += Engine::kThreads / kTile)
    visit(side, threadIdx.x % kTile);
}

// Through shared memory, so that a warp's stores are neighbours whatever the layout.
template <class Engine>
__device__ void store_tile(const Engine& engine, const Output& out, Shared& shared, int64_t batch,
                           int64_t part, const int64_t (&first)[2], const int (&counts)[2]) {
  using T = typename Engine::Element;
  __syncthreads();
  engine.for_each([&](int row, int column, const Pack<float, 2>& pair) {
    store(&shared.sums[Engine::first_row() + row][Engine::first_column() + column], pair);
  });
  for_places<Engine>([&](int side, int own) {
    shared.rows[side][own] = (side ? out.columns : out.rows).place((side ? first[1] : first[0]) + own);
  });
  __syncthreads();

  const bool by_columns = out.along_columns;
  const int along_count = by_columns ? counts[1] : counts[0], lanes = along_count <= 32 ? 32 : kTile,
            along = threadIdx.x % lanes;
  if (along >= along_count) return;
  const int64_t offset =
      out.batch_offset(out.batch, batch) + part * out.part + shared.rows[by_columns][along].offset;
#pragma unroll 4
  for (int across = threadIdx.x / lanes; across < (by_columns ? counts[0] : counts[1]);
       across += Engine::kThreads / lanes) {
    const int row = by_columns ? across : along, column = by_columns ? along : across;
    out.put<T>(offset + shared.rows[!by_columns][across].offset,
               out.finish.apply<T>(shared.sums[row][column ^ Engine::kSwapsPairs], batch, first[0] + row,
                                   first[1] + column));
  }
}

template <class Engine>
__global__ __launch_bounds__(Engine::kThreads, 2) void tiles_kernel(const __grid_constant__ Product p) {
  using Load = Loader<Engine>;
  constexpr int kStepsPerSet = kTile / Load::kDepth;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  await_previous_kernel();
  Digits block{blockIdx.x};
  int64_t first[2];
  first[1] = int64_t(block.next(ceil_div(p.b.rows.count, kTile))) * kTile;
  first[0] = int64_t(block.next(ceil_div(p.a.rows.count, kTile))) * kTile;
  const int part = block.next(p.parts), batch = block.rest;
  const int counts[2] = {int(min(p.a.rows.count - first[0], int64_t(kTile))),
                         int(min(p.b.rows.count - first[1], int64_t(kTile)))};
  const int64_t depth = min(p.part_depth, p.a.depth.count - part * p.part_depth);
  const int steps = ceil_div(depth, Load::kDepth), whole_steps = depth / Load::kDepth;
  const char *a_data = p.a.data + p.out.batch_offset(p.a.batch, batch),
             *b_data = p.b.data + p.out.batch_offset(p.b.batch, batch);

  auto place_depth = [&](int set) {
    for_places<Engine>([&](int side, int own) {
      shared.depth[set % 2][side][own] =
          (side ? p.b : p.a).place<Side::Depth>(part * p.part_depth + int64_t(set) * kTile + own);
    });
  };
  for_places<Engine>([&](int side, int own) {
    shared.rows[side][own] = (side ? p.b : p.a).place<Side::Rows>((side ? first[1] : first[0]) + own);
  });
  place_depth(0);

  auto corner_of = [&](const Operand& operand, const char* data, int side) {
    const char* corner = data + first[side] * operand.rows.digits[0].stride +
                         part * p.part_depth * operand.depth.digits[0].stride;
    return operand.is_plain && counts[side] == kTile ? corner : nullptr;
  };
  const char *a_corner = corner_of(p.a, a_data, 0), *b_corner = corner_of(p.b, b_data, 1);

  Engine engine;
  const int own_columns = Engine::first_row() < counts[0] ? counts[1] - Engine::first_column() : 0;
#pragma unroll 1
  for (unsigned loaded = 0; loaded < steps + kStages - 1; ++loaded) {
    await_copies<kStages - 2>();
    __syncthreads();
    const int set = loaded / kStepsPerSet, start = loaded % kStepsPerSet * Load::kDepth;
    const bool needs_tables = !a_corner || !b_corner || loaded + 2 * kStepsPerSet > whole_steps;
    if (start == 0 && needs_tables && loaded + kStepsPerSet < steps) place_depth(set + 1);
    if (loaded == whole_steps) a_corner = b_corner = nullptr;
    Load a{
        p.a,     a_data, shared.rows[0], shared.depth[set % 2][0] + start, shared.tiles[loaded % kStages][0],
        a_corner};
    Load b{
        p.b,     b_data, shared.rows[1], shared.depth[set % 2][1] + start, shared.tiles[loaded % kStages][1],
        b_corner};
    // Only the engine with few threads has the registers to hold both operands.
    constexpr bool kHoldsBoth = !Engine::kTakesRows;
    if (loaded < steps) {
      b.template start<false>();
      if (!kHoldsBoth) b.finish();
      a.template start<true>();
    }
    commit_copies();
    if (a_corner) a_corner += Load::kDepth * p.a.depth.digits[0].stride;
    if (b_corner) b_corner += Load::kDepth * p.b.depth.digits[0].stride;
    if (loaded >= kStages - 1 && own_columns > 0) {
      const auto& tiles = shared.tiles[(loaded + 1) % kStages];
      engine.add({tiles[0], bool(p.a.along_depth)}, {tiles[1], bool(p.b.along_depth)}, own_columns);
    }
    if (loaded < steps) a.finish();
    if (loaded < steps && kHoldsBoth) b.finish();
  }
  store_tile(engine, p.out, shared, batch, part, first, counts);
}

template <class T>
__global__ __launch_bounds__(kSumThreads) void sums_kernel(const __grid_constant__ Product p) {
  await_previous_kernel();
  uint64_t index = thread_index();
  auto next = [&](int64_t count) {
    const int64_t digit = index % count;
    return index /= count, digit;
  };
  const int64_t column = next(p.b.rows.count), row = next(p.a.rows.count), part = next(p.parts),
                batch = index;
  if (batch >= p.out.batches()) return;
  const Place a_row = p.a.place<Side::Rows>(row), b_row = p.b.place<Side::Rows>(column);
  const char *a_data = p.a.data + p.out.batch_offset(p.a.batch, batch),
             *b_data = p.b.data + p.out.batch_offset(p.b.batch, batch);
  auto element = [](const Operand& operand, const char* data, Place row, int64_t k) -> Acc<T> {
    Place depth = operand.place<Side::Depth>(k);
    if (operand.keeps_border()) operand.spare_border(row, depth);
    return operand.has(row, depth) ? widen(*reinterpret_cast<const T*>(data + row.offset + depth.offset)) : 0;
  };
  Acc<T> sum = 0;
#pragma unroll 1
  for (int64_t k = part * p.part_depth; k < min((part + 1) * p.part_depth, p.a.depth.count); ++k)
    sum += element(p.a, a_data, a_row, k) * element(p.b, b_data, b_row, k);
  const int64_t offset = p.out.batch_offset(p.out.batch, batch) + part * p.out.part +
                         p.out.rows.place(row).offset + p.out.columns.place(column).offset;
  p.out.put<T>(offset, p.out.finish.apply<T>(sum, batch, row, column));
}

template <class T>
Error launch_product(const Product& p, const Target& target) {
  const int64_t rows = p.a.rows.count, columns = p.b.rows.count, copies = p.parts * p.out.batches();
  if constexpr (!is_double<T>) {
    if (p.has_tiles) {
      const int64_t blocks = ceil_div(rows, kTile) * ceil_div(columns, kTile) * copies;
      if (sizeof(T) == 4 && !p.allows_tf32)
        return launch<tiles_kernel<Registers>>(target, blocks, Registers::kThreads, sizeof(Shared), p);
      return launch<tiles_kernel<TensorCores<T>>>(target, blocks, TensorCores<T>::kThreads, sizeof(Shared),
                                                  p);
    }
  }
  return launch<sums_kernel<T>>(target, ceil_div(rows * columns * copies, kSumThreads), kSumThreads, 0, p);
}

}  // namespace

TCH_OPS_KERNEL(product_gather, Product, launch_product)

}  // namespace tch_ops::gemm
