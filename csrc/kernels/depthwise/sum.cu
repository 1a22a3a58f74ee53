// The second stage of every depthwise wgrad: adds the splits with common/partial_sums.cuh.
#include "common/partial_sums.cuh"
#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {
namespace {

// One tap of one filter, or its bias.
template <class T>
struct Tap {
  using Params = Conv;
  const Conv& p;
  int64_t index;
  T* target;
  int count;

  __device__ Tap(const Conv& p, int64_t index) : p(p), index(index) {
    const int64_t filter = index / (p.taps() + 1), tap = index % (p.taps() + 1);
    T* gradient = static_cast<T*>(tap == p.taps() ? p.bias : p.weight);
    count = gradient && filter < p.channels * p.multiplier ? p.splits : 0;
    target = gradient + (tap == p.taps() ? filter : filter * p.taps() + tap);
  }

  __device__ Vector<Acc<T>, 1> load(int split) const { return {p.partials_of<Acc<T>>(split, 0)[index]}; }
  __device__ void store(Vector<Acc<T>, 1> total) const { *target = T(total[0]); }
};

template <class T>
Error launch_sum(const SumParams& p, const Target& target) {
  const int64_t values = int64_t(p.conv.channels) * p.conv.multiplier * (p.conv.taps() + 1);
  return launch_partial_sums<Tap<T>>(p.conv, values, p.sharers, target);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_sum, SumParams, launch_sum)

}  // namespace tch_ops::depthwise
