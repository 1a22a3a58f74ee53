// A slice, padded with zeros.
//
// Tile:   4,096 neighbouring elements of the target, 16 for each thread.
// Loads:  Single elements, since a slice's rows are seldom aligned. Nothing lies in shared memory.
// Bound:  Memory in f32, and the index arithmetic in halves.
#include "abi/copy.h"
#include "common/launch.cuh"

namespace tch_ops::elementwise {
namespace {

constexpr int kRound = 4;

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
      const Divisor divisor = p.axes.divisors[axis];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const Index rest = !divides ? 0 : sizeof(Index) == 4 ? divisor.quotient(rests[i]) : rests[i] / size;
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
Error launch_slice(const SliceParams& p, const Target& target) {
  const int64_t blocks = ceil_div(p.axes.count, kThreads * kSliceElements);
  switch (p.indexing) {
    case Indexing::ThreeAxes32:
      return launch<slice_kernel<Word<T>, uint32_t, 3>>(target, blocks, kThreads, 0, p);
    case Indexing::AnyAxes32:
      return launch<slice_kernel<Word<T>, uint32_t, 0>>(target, blocks, kThreads, 0, p);
    case Indexing::AnyAxes64:
      return launch<slice_kernel<Word<T>, uint64_t, 0>>(target, blocks, kThreads, 0, p);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(slice, SliceParams, launch_slice)

}  // namespace tch_ops::elementwise
