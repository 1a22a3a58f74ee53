// The common small kernels, unrolled over a thread's block of pixels.
#pragma once

#include "ops/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// One axis of a block of `Count` results. `Up` is the input gradient of a strided convolution.
template <int K, int S, int Count, bool Up>
struct Along {
  static constexpr int kTaps = K, kCount = Count;
  // With a padding of K / 2, how far the block's window starts before its own place in the source.
  static constexpr int kLead = Up ? K / 2 / S : K / 2;
  static constexpr int kSpan = Up ? (Count - 1 + K / 2) / S + kLead + 1 : (Count - 1) * S + K;
  static constexpr int kAdvance = Up ? Count / S : Count * S;
  static_assert(!Up || Count % S == 0);

  // Where in the window a result meets a tap; negative if nowhere.
  __host__ __device__ static constexpr int source(int result, int tap) {
    const int distance = result + K / 2 - tap + kLead * S;
    return !Up ? result * S + tap : distance % S == 0 ? distance / S : -1;
  }

  // Block b has the results from b * Count - shift, and the window from b * kAdvance + origin.
  struct Blocks {
    int shift, origin, count;
  };

  static Blocks blocks(const Params& p, const Axis& axis) {
    if (!Up) return {0, -p.padding(axis), ceil_div(p.transposed() ? axis.size : axis.outputs, Count)};
    const int excess = axis.padding - K / 2, shift = (excess % S + S) % S;
    return {shift, (excess - shift) / S - kLead, ceil_div(axis.size + shift, Count)};
  }
};

template <int KH, int KW, int SH, int SW, int Rows, int Columns, bool Up>
struct Stencil {
  using Y = Along<KH, SH, Rows, Up>;
  using X = Along<KW, SW, Columns, Up>;
  static constexpr int kTaps = KH * KW, kRows = Rows, kColumns = Columns;
  static constexpr bool kUp = Up;

  // Reads the window row by row with `read(row, values)`, and calls `meet(row, column, tap, value)` for each
  // product.
  template <class Value, class Read, class Meet>
  __device__ __forceinline__ static void run(Read&& read, Meet&& meet) {
#pragma unroll
    for (int row = 0; row < Y::kSpan; ++row) {
      Value values[X::kSpan];
      read(row, values);
#pragma unroll
      for (int i = 0; i < Rows * KH; ++i) {
        if (Y::source(i / KH, i % KH) != row) continue;
#pragma unroll
        for (int j = 0; j < KW * Columns; ++j) {
          const int column = X::source(j % Columns, j / Columns);
          if (column >= 0) meet(i / KH, j % Columns, i % KH * KW + j / Columns, values[column]);
        }
      }
    }
  }
};

// Calls `body(kh, kw, sh, sw, up)` with constants, if the call has one of these shapes.
template <class Body>
Attempt with_small_kernel(const Params& p, Body&& body) {
  Attempt attempt;
  auto shape = [&](auto kh, auto kw, auto sh, auto sw) {
    if (p.y.kernel != kh || p.x.kernel != kw || p.y.stride != sh || p.x.stride != sw) return;
    if constexpr (sh * sw > 1) {
      if (p.transposed()) return void(attempt = body(kh, kw, sh, sw, std::true_type()));
    }
    attempt = body(kh, kw, sh, sw, std::false_type());
  };
  shape(Int<3>(), Int<3>(), Int<1>(), Int<1>());
  shape(Int<3>(), Int<3>(), Int<2>(), Int<2>());
  shape(Int<5>(), Int<5>(), Int<1>(), Int<1>());
  shape(Int<5>(), Int<5>(), Int<2>(), Int<2>());
  shape(Int<7>(), Int<7>(), Int<1>(), Int<1>());
  shape(Int<7>(), Int<3>(), Int<2>(), Int<1>());
  return attempt;
}

}  // namespace tch_ops::depthwise
