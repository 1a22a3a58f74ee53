// The GEMM whose M is one row or a few: dot products, a matrix by a vector, and a scaled vector.
//
// Tile:   A task is one split of K for one row and one column, or if `b` is N-major, for a vector of
//         columns. 1 to 256 lanes take its K round robin.
// Loads:  Each thread its own vectors, four ahead, along the axis on which `b` is contiguous.
// Math:   FFMA.
// Shared: A sum for each thread, which a tree then adds.
// Bound:  Memory. Each row reads all of `b`, the later ones from L2.
#include "common/partial_sums.cuh"
#include "kernels/gemm/plain.cuh"

namespace tch_ops::gemm {
namespace {

static_assert(kVectorThreads <= kPartialSumThreads);

template <class T, int N, bool KMajor>
__global__ __launch_bounds__(kVectorThreads) void vector_kernel(const __grid_constant__ VectorParams p) {
  constexpr int kColumns = KMajor ? 1 : N, kDepth = KMajor ? N : 1;
  const PlainGemm& gemm = p.gemm;
  const int lane = KMajor ? threadIdx.x : threadIdx.y, lanes = KMajor ? blockDim.x : blockDim.y;
  const uint32_t index =
      KMajor ? blockIdx.x * blockDim.y + threadIdx.y : blockIdx.x * blockDim.x + threadIdx.x;
  const Task task(gemm, index, 1, kColumns);
  const T *a = task.start<T>(gemm, gemm.a, task.m), *b = task.start<T>(gemm, gemm.b, task.n);
  await_previous_kernel();

  Vector<Acc<T>, kColumns> sums{};
  const int step = lanes * kDepth;
  a += lane * kDepth * gemm.a.k, b += lane * kDepth * gemm.b.k;
#pragma unroll 4
  for (int k = lane * kDepth; k < task.depth; k += step, a += step * gemm.a.k, b += step * gemm.b.k) {
    const auto of_a = widen(load<kDepth>(a));
    const auto of_b = widen(load<N>(b));
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i % kColumns] += of_a[i % kDepth] * of_b[i];
  }

  sum_over_sharers(sums, lane, lanes, KMajor ? 1 : blockDim.x);
  if (lane > 0 || task.depth == 0) return;

  const Output& out = gemm.out;
  const int64_t offset = task.output_offset(out);
  if (kColumns > 1 && p.stores_vectors && out.epilogue.is_at_most_bias()) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sums[i] += bias_of<T>(out.epilogue, task.batch, task.m, task.n + i);
    return store(bytes_after(static_cast<T*>(out.data), offset), narrow<T>(sums));
  }
#pragma unroll
  for (int i = 0; i < kColumns; ++i)
    store_result<T>(out, offset + i * out.n.digits[0].stride, sums[i], task.batch, task.m, task.n + i);
}

template <class T>
Error launch_vector(const VectorParams& p, const Target& target) {
  return with_vector<T>(p.vector, [&](auto n) {
    return p.is_k_major ? launch_grid<vector_kernel<T, n(), true>>(target, p.gemm.grid, p)
                        : launch_grid<vector_kernel<T, n(), false>>(target, p.gemm.grid, p);
  });
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_vector, VectorParams, launch_vector)

}  // namespace tch_ops::gemm
