// The second stage of split-K: adds the splits with common/partial_sums.cuh, and applies the epilogue.
#include "common/partial_sums.cuh"
#include "kernels/gemm/places.cuh"

namespace tch_ops::gemm {
namespace {

constexpr int kWidth = kPartialsAlignment;

__host__ __device__ int64_t vectors_of(const Output& out) {
  return out.batches() * out.m.count * ceil_div(out.n.count, kWidth);
}

// Four neighbours along N.
template <class T>
struct SplitK {
  using Params = SplitKParams;
  const Params& p;
  uint32_t index, vectors;
  int count;

  __device__ SplitK(const Params& p, uint32_t index)
      : p(p), index(index), vectors(vectors_of(p.out)), count(index < vectors ? p.splits : 0) {}

  __device__ Vector<Acc<T>, kWidth> load(int split) const {
    return tch_ops::load<kWidth>(static_cast<const Acc<T>*>(p.partials) +
                                 (int64_t(split) * vectors + index) * kWidth);
  }

  __device__ void store(Vector<Acc<T>, kWidth> totals) const {
    const Output& out = p.out;
    Digits digits{index};
    const int n = digits.next(ceil_div(out.n.count, kWidth)) * kWidth, m = digits.next(out.m.count);
    const Place row = place_of(out.m, m);
    const int64_t offset = out.batch_offset(out.batch, digits.rest) + row.offset;
    if (p.stores_vectors && out.epilogue.is_empty()) {
      const Place column = place_of(out.n, n);
      if (row.x + column.x >= out.width) return;
      return tch_ops::store(bytes_after(static_cast<T*>(out.data), offset + column.offset),
                            narrow<T>(totals));
    }
    // A loop, since fetching the code takes longer than running it.
#pragma unroll 1
    for (int i = 0; i < kWidth && n + i < out.n.count; ++i) {
      const Place column = place_of(out.n, n + i);
      if (row.x + column.x < out.width)
        store_result<T>(out, offset + column.offset, totals[0], digits.rest, m, n + i);
      totals = {totals[1], totals[2], totals[3]};
    }
  }
};

template <class T>
Error launch_split_k(const SplitKParams& p, const Target& target) {
  if (vectors_of(p.out) > INT32_MAX / kWidth) return strdup("the result is too large for split-K");
  return launch_partial_sums<SplitK<T>>(p, vectors_of(p.out), p.sharers, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(gemm_split_k, SplitKParams, launch_split_k)

}  // namespace tch_ops::gemm
