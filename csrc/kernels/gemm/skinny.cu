// The GEMM of halves with too few tiles for the card, plain or as an implicit convolution: batch 1, or a few
// rows. It splits K within one launch.
//
// Tile:   32 x 32. The two to eight warps of a block, and on Hopper up to four blocks of a cluster, take its
//         K round robin, 32 at a time.
// Loads:  Each warp its own fragments, straight from global memory. The order of K, of M and of N within a
//         tile is free, so it is chosen to make them vectors. B is prefetched while the previous kernel runs.
// Math:   mma.sync.
// Shared: Each warp's accumulators, which the block and then the cluster add.
// Bound:  Latency; and for larger problems L2's bandwidth, since nothing is shared between tiles.
#include "abi/skinny_gemm.h"
#include "common/partial_sums.cuh"
#include "epilogue/bias.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kSide = kSkinnyTile, kAhead = 2;
using Sums = float[kSide][kSkinnyPitch];

// What an index adds to an element's place and pixel. Beyond its count, no pixel that it adds to exists.
struct Spot {
  int offset, y, x;

  Spot() = default;

  __device__ Spot(const Walk& walk, uint32_t index)
      : offset(0), y(index < walk.count ? 0 : INT32_MIN / 2), x(0) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int digit = i < 2 ? walk.sizes[i].divmod(index) : index;
      offset += digit * walk.strides[i], y += digit * walk.y[i], x += digit * walk.x[i];
    }
  }
};

// A lane's row in the i-th group of eight. With it, a lane's accumulators are eight neighbouring columns, and
// a transposed vector has the K of a plain one.
__device__ int own_line(int i) { return threadIdx.x % 32 / 8 * 8 + 2 * i + threadIdx.x % 8 / 4; }

// As [group of eight rows][pair of K].
using Fragments = Vector<uint32_t, 4>[4];

// A lane has one vector in each of four lines of a 32 x 32 tile.
template <class T, bool KMajor>
struct Loader {
  const SkinnyOperand& operand;
  const T* data;
  Spot rows[KMajor ? 4 : 1];

  __device__ Loader(const SkinnyOperand& operand, int first_row, int2 batch)
      : operand(operand),
        data(settled(static_cast<const T*>(operand.data) + batch.x * operand.batch[0] +
                     batch.y * operand.batch[1])) {
#pragma unroll
    for (int i = 0; i < (KMajor ? 4 : 1); ++i) {
      rows[i] = Spot(operand.mn, first_row + (KMajor ? own_line(i) : threadIdx.x % 4 * 8));
      rows[i].y += operand.y, rows[i].x += operand.x;
    }
  }

  // Calls `visit(i, is_present, address)`.
  template <class Visit>
  __device__ __forceinline__ void for_vectors(uint32_t first_k, Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Spot &row = rows[KMajor ? i : 0],
                 k(operand.k, first_k + (KMajor ? threadIdx.x % 4 * 8 : own_line(i)));
      visit(i, unsigned(row.y + k.y) < operand.height && unsigned(row.x + k.x) < operand.width,
            reinterpret_cast<const uint32_t*>(data + (row.offset + k.offset)));
    }
  }

  __device__ __forceinline__ void fetch(uint32_t first_k, Fragments& vectors) const {
    for_vectors(first_k,
                [&](int i, bool is_present, const uint32_t* at) { vectors[i] = load_if<4>(is_present, at); });
  }

  __device__ __forceinline__ static void arrange(const Fragments& vectors, Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      fragments[i / 4][i % 4] = KMajor ? vectors[i / 4][i % 4] : movmatrix(vectors[i % 4][i / 4]);
  }
};

template <class T, bool KMajorA, bool KMajorB>
__global__ __launch_bounds__(32 * kSkinnyWarps,
                             2) void skinny_kernel(const __grid_constant__ SkinnyParams p) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, rank = blockIdx.x & (p.cluster - 1);
  uint32_t index = blockIdx.x >> (__ffs(p.cluster) - 1);
  const int n = p.tiles_n.divmod(index) * kSide, m = p.tiles_m.divmod(index) * kSide;
  const int across = p.batch_across.divmod(index);
  const int2 batch{across, int(index)};
  const Loader<T, KMajorA> a(p.a, m, batch);
  const Loader<T, KMajorB> b(p.b, n, batch);
  const uint32_t first = (rank * warps + warp) * kSide, step = p.cluster * warps * kSide;
  // L2 is coherent, so this is right even if the previous kernel still writes them.
  if (threadIdx.x < 5) {
    const FoldedNorm& norm = p.epilogue.norm;
    const PerChannel values =
        threadIdx.x < 4 ? (&norm.weight)[threadIdx.x] : PerChannel{const_cast<void*>(p.epilogue.bias)};
    if (values.data)
      prefetch(bytes_after(values.data, channel_of(p.epilogue, across, m, n) * (values.is_wide ? 4 : 2)));
  }
#pragma unroll 1
  for (uint32_t k = first; k < min(p.b.k.count, 8 * step) && m == 0; k += step) {
    b.for_vectors(k, [](int, bool is_present, const uint32_t* at) {
      if (is_present) prefetch(at);
    });
  }
  await_previous_kernel();
  let_next_kernel_start();

  float accumulators[2][4][4] = {};
#pragma unroll 1
  for (uint32_t k = first; k < p.a.k.count; k += kAhead * step) {
    Fragments loaded[kAhead][2];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) a.fetch(k + i * step, loaded[i][0]), b.fetch(k + i * step, loaded[i][1]);
#pragma unroll
    for (auto& vectors : loaded) {
      Fragments rows, columns;
      a.arrange(vectors[0], rows), b.arrange(vectors[1], columns);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 8 * 2, row = i / 4 % 2 * 2, column = i % 4;
        mma<T>(accumulators[row / 2][column],
               {rows[row][pair], rows[row + 1][pair], rows[row][pair + 1], rows[row + 1][pair + 1]},
               columns[column][pair], columns[column][pair + 1]);
      }
    }
  }

  Sums* sums = reinterpret_cast<Sums*>(dynamic_shared);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Vector<float, 8> line;
#pragma unroll
    for (int c = 0; c < 8; ++c) line[c] = accumulators[i / 2][c / 2][i % 2 * 2 + c % 2];
    store(&sums[warp][own_line(i)][threadIdx.x % 4 * 8], line);
  }
  // Of the tile's rows or of its columns, whichever the channels are.
  __shared__ Affine<float> affines[kSide];
  if (warp == warps - 1) {
    const uint32_t lane = threadIdx.x % 32;
    affines[lane] =
        affine_of<T>(p.epilogue, across, min(m + lane, p.m.count - 1), min(n + lane, p.n.count - 1));
  }
  __syncthreads();
  // A thread finishes eight neighbouring columns. A cluster's blocks share the rows.
  auto for_runs = [&](int first, int end, auto visit) {
#pragma unroll 1
    for (int run = first + threadIdx.x; run < end; run += blockDim.x) visit(run / 4, run % 4 * 8);
  };
  auto add_up = [&](int count, auto terms) {
    Vector<float, 8> total{};
#pragma unroll 2
    for (int i = 0; i < count; ++i) add_to(total, load<8>(terms(i)));
    return total;
  };
  for_runs(0, 4 * kSide, [&](int row, int column) {
    store(&sums[0][row][column], add_up(warps, [&](int i) { return &sums[i][row][column]; }));
  });
  if (p.cluster > 1) cluster_sync();
  const int share = 4 * kSide >> (__ffs(p.cluster) - 1);
  for_runs(rank * share, (rank + 1) * share, [&](int row, int column) {
    if (m + row >= p.m.count || n + column >= p.n.count) return;
    float* own = &sums[0][row][column];
    if (p.cluster > 1) store(own, add_up(p.cluster, [&](int i) { return in_block(own, i); }));
    T* line = static_cast<T*>(p.out) + across * p.batch[0] + batch.y * p.batch[1] + Spot(p.m, m + row).offset;
    auto affine = [&](int c) { return affines[p.epilogue.bias_m ? row : column + c]; };
    if (p.stores_vectors) {
      auto values = load<8>(own);
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] = affine(c)(values[c]);
      return store_ended(p.epilogue.ending, line + Spot(p.n, n + column).offset, values);
    }
#pragma unroll 1
    for (int c = 0; c < min(8, p.n.count - n - column); ++c) {
      call_store_ended<T, 1>(p.epilogue.ending, line + Spot(p.n, n + column + c).offset, {affine(c)(own[c])});
    }
  });
  // A block's shared memory ends with it.
  if (p.cluster > 1) cluster_sync();
}

template <class T>
Error launch_skinny(const SkinnyParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    auto run = [&](auto a, auto b) {
      return launch_clusters<skinny_kernel<T, a(), b()>>(target, p.cluster, p.grid.blocks, p.grid.threads[0],
                                                         p.grid.shared_bytes, p);
    };
    if (p.a.is_k_major) return with_flag(p.b.is_k_major, [&](auto b) { return run(std::true_type(), b); });
    if (!p.b.is_k_major) return run(std::false_type(), std::false_type());
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_skinny, SkinnyParams, launch_skinny)

}  // namespace tch_ops::gemm
