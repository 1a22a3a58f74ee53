// What the depthwise kernels share. general.cu picks a family for each call.
#pragma once

#include <optional>

#include "common/launch.cuh"
#include "common/window.cuh"

namespace tch_ops::depthwise {

// A dense tensor, contiguous or channels-last, with its strides.
struct Image {
  void* data;
  int64_t sample, channel, row, column;
  int32_t height, width;

  template <class T>
  __device__ T* at(int64_t n, int64_t c, int y = 0, int x = 0) const {
    return static_cast<T*>(data) + n * sample + c * channel + y * row + x * column;
  }

  __host__ __device__ bool has(int y, int x) const {
    return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }

  // How many elements of a row can move at once, from a column that is a multiple of `start`.
  template <class T>
  int pack(int start = 0) const {
    return column == 1 ? alignment_of<T>({data}, width | start) : 1;
  }
};

enum class Pass : int32_t { Forward, InputGradient, WeightGradient };

// The source and the target are the input and the output; for the input's gradient, their gradients the other
// way round. The weight gradient reads the input and, as the target, the output's gradient.
struct Params {
  Image source, target;
  void *weight, *bias;  // the bias may be null, and so may a weight's gradient
  void* partials;       // of accumulator type, as [part][output channel][the taps, then the bias]
  int64_t batch;
  Axis y, x;
  int32_t channels, multiplier, channels_last, most_parts;
  Pass pass;
  int32_t is_paired;  // whether the input's gradient is launched directly before the weights'

  __host__ __device__ int taps() const { return y.kernel * x.kernel; }
  __host__ __device__ bool transposed() const { return pass == Pass::InputGradient; }
  bool is_unit_stride() const { return y.stride == 1 && x.stride == 1; }

  // At stride 1 the input's gradient is a convolution with the flipped kernel and this padding.
  __host__ __device__ int padding(const Axis& axis) const {
    return transposed() ? axis.kernel - 1 - axis.padding : axis.padding;
  }

  template <class T>
  __device__ T flipped_weight(int64_t channel, int tap) const {
    return static_cast<const T*>(weight)[channel * taps() + (transposed() ? taps() - 1 - tap : tap)];
  }

  template <class T>
  __device__ Acc<T> bias_of(int64_t channel) const {
    return bias ? widen(static_cast<const T*>(bias)[channel]) : 0;
  }

  template <class A>
  __device__ A* partials_of(int64_t part, int64_t channel) const {
    return static_cast<A*>(partials) + (part * channels * multiplier + channel) * (taps() + 1);
  }

  // Among how many blocks to share the `tasks` of each of `groups`, if `resident` blocks run at once.
  // It takes the count whose last wave is fullest, up to about `waves`.
  int parts(int64_t tasks, int64_t groups, int resident, int waves) const {
    int64_t most = std::min<int64_t>(tasks, std::max<int64_t>(1, int64_t(resident) * waves / groups)),
            best = 1;
    if (pass == Pass::WeightGradient) most = std::min<int64_t>(most, most_parts);
    // A block's start and end count as half a task.
    auto cost = [&](int64_t parts) {
      return ceil_div(parts * groups, resident) * (2 * ceil_div(tasks, parts) + 1);
    };
    for (int wave = 1; wave <= waves; ++wave) {
      const int64_t parts = std::clamp<int64_t>(int64_t(resident) * wave / groups, 1, most);
      if (cost(parts) <= cost(best)) best = parts;
    }
    return best;
  }
};

// Lasts for a kernel, in place of `await_previous_kernel`. The two gradients of a pair do not depend on each
// other, so the second starts once all that came before the first is done, and only ends after the first.
struct Turn {
  bool follows;

  __device__ explicit Turn(const Params& p) : follows(p.is_paired && p.pass == Pass::WeightGradient) {
    if (!follows) await_previous_kernel();
    if (!follows && p.is_paired) let_next_kernel_start();
  }

  __device__ ~Turn() {
    if (follows) await_previous_kernel();
  }
};

// The tasks of one part.
struct Share {
  uint32_t first, end;

  __device__ Share(uint32_t tasks, uint32_t part, uint32_t parts)
      : first(uint64_t(tasks) * part / parts), end(uint64_t(tasks) * (part + 1) / parts) {}
};

// Empty if the family has no kernel for the call. A weight gradient also says how many parts it wrote.
using Attempt = std::optional<Error>;

// They need a multiplier and dilations of 1, and all but the first two a stride of 1.
template <class T>
Attempt try_small_planes(const Params&, const Target&, int& parts);
template <class T>
Attempt try_small_channels_last(const Params&, const Target&, int& parts);
template <class T>
Attempt try_toeplitz(const Params&, const Target&, int& parts);
Attempt try_large(const Params&, const Target&, int& parts);

}  // namespace tch_ops::depthwise
