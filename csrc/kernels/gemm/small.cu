// The GEMM of small matrices that do not suit the tensor cores, or would leave most SMs without a large tile.
//
// Tile:   32 x 32 for each 1 to 8 warps, which take its K round robin, 32 at a time.
// Loads:  A warp its own operands, element by element, so no stride or address need be aligned. Its lanes
//         lie along the axis on which an operand is contiguous.
// Math:   4 x 8 FFMA accumulators in each thread.
// Shared: For each warp, both operands in f32 as [k][row]. The first then holds its sums, which the tile's
//         warps add.
// Bound:  Instructions, of which about half are multiply-adds.
#include "kernels/gemm/plain.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kSide = kSmallTile;
// Its pitch keeps stores of four floats from each lane free of bank conflicts.
using Tile = float[kSide][kSmallPitch];

// A lane's part of one operand's tile, on its way to shared memory: a row, or if K-major a column.
template <class T>
struct Staged {
  Vector<T, 4> values[kSide / 4];
  int count;
  bool is_k_major;

  // Absent elements repeat present ones. They reach only sums that are not stored.
  __device__ __forceinline__ Staged(const Plain& operand, const T* source, int rows, int depth)
      : count(operand.is_k_major ? rows : depth), is_k_major(operand.is_k_major) {
    const int64_t step = is_k_major ? operand.mn : operand.k;
    source += min(int(threadIdx.x), (is_k_major ? depth : rows) - 1) * (is_k_major ? operand.k : operand.mn);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (i % 4 == 0 && i >= count) break;
      values[i / 4][i % 4] = *source;
      if (i + 1 < count) source += step;
    }
  }

  __device__ __forceinline__ void store_in(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kSide; i += 4) {
      if (i >= count) break;
      const auto four = widen(values[i / 4]);
      if (is_k_major) {
        store(&tile[threadIdx.x][i], four);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) tile[i + j][threadIdx.x] = four[j];
      }
    }
  }
};

template <class T>
__global__ __launch_bounds__(32 * kSmallWarps, 2) void small_kernel(const __grid_constant__ SmallParams p) {
  const PlainGemm& gemm = p.gemm;
  const Output& out = gemm.out;
  const int warp = threadIdx.y, slice = warp & (p.slices - 1);
  const Task task(gemm, (blockIdx.x * kSmallWarps + warp) / p.slices, kSide, kSide);
  const int rows = min(out.m.count - task.m, int64_t(kSide)),
            columns = min(out.n.count - task.n, int64_t(kSide));
  const T *a = task.start<T>(gemm, gemm.a, task.m), *b = task.start<T>(gemm, gemm.b, task.n);
  auto* tiles = reinterpret_cast<Tile(*)[2]>(dynamic_shared);
  Tile &a_tile = tiles[warp][0], &b_tile = tiles[warp][1];
  const int own_row = threadIdx.x / 4 * 4, own_column = threadIdx.x % 4 * 4;
  await_previous_kernel();

  // The second four columns lie half a tile from the first.
  Vector<float, 4> sums[4][2] = {};
#pragma unroll 1
  for (int first = slice * kSide; first < task.depth; first += p.slices * kSide) {
    const int depth = min(task.depth - first, kSide);
    const Staged<T> of_a(gemm.a, a + first * gemm.a.k, rows, depth),
        of_b(gemm.b, b + first * gemm.b.k, columns, depth);
    of_a.store_in(a_tile), of_b.store_in(b_tile);
    __syncwarp();
#pragma unroll 4
    for (int k = 0; k < depth; ++k) {
      const Vector<float, 4> down = load<4>(&a_tile[k][own_row]),
                             across[2] = {load<4>(&b_tile[k][own_column]),
                                          load<4>(&b_tile[k][own_column + kSide / 2])};
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i / 8][i / 4 % 2][i % 4] += down[i / 8] * across[i / 4 % 2][i % 4];
    }
    __syncwarp();
  }

#pragma unroll
  for (int i = 0; i < 8; ++i)
    store(&a_tile[own_row + i / 2][own_column + i % 2 * kSide / 2], sums[i / 2][i % 2]);
  p.slices > 1 ? __syncthreads() : __syncwarp();
  if (threadIdx.x >= columns || task.depth == 0) return;
  const int64_t offset = task.output_offset(out) + threadIdx.x * out.n.digits[0].stride;
#pragma unroll 1
  for (int row = slice; row < rows; row += p.slices) {
    float sum = tiles[warp - slice][0][row][threadIdx.x];
#pragma unroll 1
    for (int other = 1; other < p.slices; ++other) sum += tiles[warp - slice + other][0][row][threadIdx.x];
    store_result<T>(out, offset + row * out.m.digits[0].stride, sum, task.batch, task.m + row,
                    task.n + threadIdx.x);
  }
}

template <class T>
Error launch_small(const SmallParams& p, const Target& target) {
  if constexpr (!is_double<T>) return launch_grid<small_kernel<T>>(target, p.gemm.grid, p);
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_small, SmallParams, launch_small)

}  // namespace tch_ops::gemm
