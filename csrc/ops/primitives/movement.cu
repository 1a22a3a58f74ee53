// Copies that change where elements lie: a transposition through shared memory, and a slice padded with
// zeros.
#include "common/launch.cuh"
// After the integer types.
#include "common/elementwise.cuh"

namespace tch_ops::movement {

using elementwise::Axes;
using elementwise::kMaxRank;

// Each matrix of a batch is read as [rows][columns] and written as [columns][rows].
struct TransposeParams {
  const void* source;
  void* target;
  int64_t rows, columns, source_pitch, target_pitch;
  Axes batch;
  int64_t source_strides[kMaxRank], target_strides[kMaxRank];
};

// The axes, at least one, are the contiguous target's. Along each, the coordinates from `first` to `end` lie
// in the source.
struct SliceParams {
  const void* source;  // the element at `first`
  void* target;
  Axes axes;
  int64_t first[kMaxRank], end[kMaxRank], strides[kMaxRank];
};

namespace {

constexpr int kThreads = 256, kTile = 64, kSliceElements = 16, kRound = 4;

template <class T, int N>
__global__ __launch_bounds__(kThreads) void transpose_kernel(const __grid_constant__ TransposeParams p) {
  constexpr int kLanes = kTile / N, kStep = kThreads / kLanes, kPasses = kTile / kStep;
  __shared__ T tile[kTile][kTile + (sizeof(T) == 2 ? 2 : 1)];
  await_previous_kernel();
  Digits block{blockIdx.x};
  const int64_t left = int64_t(block.next(ceil_div(p.columns, kTile))) * kTile,
                top = int64_t(block.next(ceil_div(p.rows, kTile))) * kTile;
  const int rows = min(p.rows - top, int64_t(kTile)), columns = min(p.columns - left, int64_t(kTile));
  const int along = threadIdx.x % kLanes * N, across = threadIdx.x / kLanes;
  const T* source = static_cast<const T*>(p.source) + (top + across) * p.source_pitch + left + along;
  T* target = static_cast<T*>(p.target) + (left + across) * p.target_pitch + top + along;
  p.batch.split(block.rest, [&](int axis, int64_t at) {
    source += at * p.source_strides[axis], target += at * p.target_strides[axis];
  });

  Pack<T, N> packs[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (along < columns && across + pass * kStep < rows)
      packs[pass] = load<N>(source + pass * kStep * p.source_pitch);
  }
#pragma unroll
  for (int i = 0; i < kPasses * N; ++i) tile[across + i / N * kStep][along + i % N] = packs[i / N][i % N];
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int i = 0; i < N; ++i) packs[pass][i] = tile[along + i][across + pass * kStep];
    if (along < rows && across + pass * kStep < columns)
      store(target + pass * kStep * p.target_pitch, packs[pass]);
  }
}

// With fewer than 2^31 elements on both sides, `Index` has 32 bits. A `Rank` of 0 stands for any.
template <class T, class Index, int Rank>
__global__ __launch_bounds__(kThreads) void slice_kernel(const __grid_constant__ SliceParams p) {
  await_previous_kernel();
  const Index start = Index(blockIdx.x) * kThreads * kSliceElements + threadIdx.x;
  const T* source = settled(static_cast<const T*>(p.source));
  T values[kSliceElements];
  // In rounds, so that the loads of each are under way during the arithmetic of the next.
#pragma unroll
  for (int round = 0; round < kSliceElements; round += kRound) {
    Index rests[kRound], places[kRound] = {};
    bool inside[kRound];
#pragma unroll
    for (int i = 0; i < kRound; ++i) rests[i] = start + (round + i) * kThreads, inside[i] = true;
    auto along = [&](int axis, auto divides) {
      const Index size = p.axes.sizes[axis], first = p.first[axis], length = p.end[axis] - first,
                  stride = p.strides[axis];
      const auto divider = p.axes.dividers[axis];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const Index rest = !divides ? 0
                           : sizeof(Index) == 4
                               ? (__umulhi(rests[i], divider.factor) + rests[i]) >> divider.shift
                               : rests[i] / size;
        const Index at = rests[i] - rest * size - first;
        rests[i] = rest, places[i] += at * stride, inside[i] &= at < length;
      }
    };
    const int last = Rank ? Rank - 1 : p.axes.rank - 1;
#pragma unroll(Rank ? Rank : 1)
    for (int axis = 0; axis < last; ++axis) along(axis, std::true_type());
    along(last, std::false_type());
#pragma unroll
    for (int i = 0; i < kRound; ++i) values[round + i] = inside[i] ? source[places[i]] : 0;
  }
  T* target = settled(static_cast<T*>(p.target) + start);
#pragma unroll
  for (int i = 0; i < kSliceElements; ++i) {
    if (start + i * kThreads < Index(p.axes.count)) target[i * kThreads] = values[i];
  }
}

template <class T>
Error launch_transpose(const TransposeParams& p, const Target& target) {
  int64_t bits = p.rows | p.columns | p.source_pitch | p.target_pitch;
  for (int axis = 0; axis < p.batch.rank; ++axis) bits |= p.source_strides[axis] | p.target_strides[axis];
  return with_widest_pack<Word<T>>(alignment_of<T>({p.source, p.target}, bits), [&](auto n) {
    return launch<transpose_kernel<Word<T>, n()>>(
        target, p.batch.count * ceil_div(p.rows, kTile) * ceil_div(p.columns, kTile), kThreads, 0, p);
  });
}

template <class T>
Error launch_slice(const SliceParams& p, const Target& target) {
  const int64_t blocks = ceil_div(p.axes.count, kThreads * kSliceElements);
  int64_t reach = 0;
  for (int axis = 0; axis < p.axes.rank; ++axis) reach += (p.end[axis] - p.first[axis]) * p.strides[axis];
  if (std::max(reach, blocks * kThreads * kSliceElements) > INT32_MAX)
    return launch<slice_kernel<Word<T>, uint64_t, 0>>(target, blocks, kThreads, 0, p);
  return p.axes.rank == 3 ? launch<slice_kernel<Word<T>, uint32_t, 3>>(target, blocks, kThreads, 0, p)
                          : launch<slice_kernel<Word<T>, uint32_t, 0>>(target, blocks, kThreads, 0, p);
}

}  // namespace

TCH_OPS_KERNEL(transpose, TransposeParams, launch_transpose)
TCH_OPS_KERNEL(slice, SliceParams, launch_slice)

}  // namespace tch_ops::movement
