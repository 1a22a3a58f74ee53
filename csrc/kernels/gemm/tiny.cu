// The GEMM of batches of tiny matrices in halves.
//
// Tile:   32 x 32 for each warp, of which it skips the groups of eight rows and columns that are absent.
// Loads:  Each lane its own fragments, element by element, so no stride or address need be aligned. L1 joins
//         them. Nothing lies in shared memory.
// Math:   mma.sync.
// Bound:  The instructions that load and store.
#include "kernels/gemm/plain.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kSide = kSmallTile;

// As [group of eight rows][element]. The order of K is free, so neighbouring lanes take neighbours. Absent
// rows repeat the last, and reach only sums that are not stored.
template <class T>
__device__ __forceinline__ void load_fragments(Vector<uint32_t, 4> (&fragments)[4], const Plain& operand,
                                               const T* source, int rows, int depth) {
#pragma unroll
  for (int group = 0; group < 4; ++group) {
    const T* row = settled(source + min(8 * group + int(threadIdx.x) / 4, rows - 1) * int(operand.mn));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 4 * i + threadIdx.x % 4;
      fragments[group][i] =
          8 * group < rows && k < depth ? reinterpret_cast<const uint16_t*>(row)[k * int(operand.k)] : 0;
    }
  }
}

template <class T>
__global__ __launch_bounds__(32 * kSmallWarps, 3) void tiny_kernel(const __grid_constant__ TinyParams p) {
  const PlainGemm& gemm = p.gemm;
  const Output& out = gemm.out;
  const Task task(gemm, blockIdx.x * kSmallWarps + __shfl_sync(kAllLanes, threadIdx.y, 0), kSide, kSide);
  const int rows = min(out.m.count - task.m, int64_t(kSide)),
            columns = min(out.n.count - task.n, int64_t(kSide));
  const T *a = task.start<T>(gemm, gemm.a, task.m), *b = task.start<T>(gemm, gemm.b, task.n);
  await_previous_kernel();
  if (task.depth == 0) return;

  float accumulators[2][4][4] = {};
#pragma unroll 1
  for (int left = task.depth; left > 0; left -= 16, a += 16 * gemm.a.k, b += 16 * gemm.b.k) {
    Vector<uint32_t, 4> down[4], across[4];
    load_fragments(down, gemm.a, a, rows, left), load_fragments(across, gemm.b, b, columns, left);
    auto pair = [](const Vector<uint32_t, 4>& group, int i) {
      return __byte_perm(group[2 * i], group[2 * i + 1], 0x5410);
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto *upper = down + i / 4 * 2, *lower = upper + 1, *column = across + i % 4;
      mma<T>(accumulators[i / 4][i % 4], {pair(*upper, 0), pair(*lower, 0), pair(*upper, 1), pair(*lower, 1)},
             pair(*column, 0), pair(*column, 1));
    }
  }

  const int own_row = threadIdx.x / 4, own_column = threadIdx.x % 4 * 2;
  const int down = out.m.digits[0].stride, across = out.n.digits[0].stride;
  const int64_t corner = task.output_offset(out);
  auto for_results = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = i / 8 * 8 + own_row, column = i % 8 / 2 * 8 + own_column + i % 2;
      if (i % 8 == 0 && i >= rows) break;
      visit(row < rows && column < columns, row, column,
            accumulators[i / 16][i % 8 / 2][i / 8 % 2 * 2 + i % 2]);
    }
  };
  if (!out.epilogue.is_empty()) {
    return for_results([&](bool is_present, int row, int column, float sum) {
      if (is_present)
        call_store_ended_result<T>(out, corner + row * down + column * across, sum, task.batch, task.m + row,
                                   task.n + column);
    });
  }
  T* first = settled(bytes_after(static_cast<T*>(out.data), corner));
  for_results([&](bool is_present, int row, int column, float sum) {
    store_if(is_present, bytes_after(first, row * down + column * across), Vector<T, 1>{T(sum)});
  });
}

template <class T>
Error launch_tiny(const TinyParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) return launch_grid<tiny_kernel<T>>(target, p.gemm.grid, p);
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_tiny, TinyParams, launch_tiny)

}  // namespace tch_ops::gemm
