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
  int count, m, n, batch;
  int64_t offsets[kWidth];
  uint32_t present = 0;  // a bit for each

  // All that needs no partial sums is done here, while the first stage still runs.
  __device__ SplitK(const Params& p, uint32_t index)
      : p(p), index(index), vectors(vectors_of(p.out)), count(index < vectors ? p.splits : 0) {
    const Output& out = p.out;
    Digits digits{index};
    n = digits.next(ceil_div(out.n.count, kWidth)) * kWidth, m = digits.next(out.m.count),
    batch = digits.rest;
    const Place row = place_of(out.m, m);
    const int64_t first = out.batch_offset(out.batch, batch) + row.offset;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i > 0 && p.stores_vectors) {
        offsets[i] = offsets[0] + i * sizeof(T), present |= (present & 1) << i;
        continue;
      }
      const Place column = place_of(out.n, n + i);
      offsets[i] = first + column.offset, present |= (n + i < out.n.count && row.x + column.x < out.width)
                                                     << i;
    }
    // Or nvcc would put it off until its use.
#pragma unroll
    for (int64_t& offset : offsets) asm volatile("" : "+l"(offset), "+r"(present));
  }

  __device__ Vector<Acc<T>, kWidth> load(int split) const {
    return tch_ops::load<kWidth>(static_cast<const Acc<T>*>(p.partials) +
                                 (int64_t(split) * vectors + index) * kWidth);
  }

  __device__ void store(Vector<Acc<T>, kWidth> totals) const {
    if (p.out.epilogue.is_empty()) {
      auto place = [&](int i) { return bytes_after(static_cast<T*>(p.out.data), offsets[i]); };
      const auto results = narrow<T>(totals);
      if (p.stores_vectors && present) tch_ops::store(place(0), results);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (!p.stores_vectors && present >> i & 1) *place(i) = results[i];
      }
      return;
    }
    // A loop, since fetching the code takes longer than running it.
    Vector<int64_t, kWidth> places{offsets[0], offsets[1], offsets[2], offsets[3]};
#pragma unroll 1
    for (int i = 0; i < kWidth; ++i) {
      if (present >> i & 1) store_result<T>(p.out, places[0], totals[0], batch, m, n + i);
      totals = {totals[1], totals[2], totals[3]}, places = {places[1], places[2], places[3]};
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
