// The common small kernels, unrolled over a thread's register tile of pixels.
#pragma once

#include <optional>

#include "kernels/depthwise/depthwise.cuh"

namespace tch_ops::depthwise {

// One axis of a register tile of `Count` results. `Up` is the dgrad of a strided convolution.
template <int K, int S, int Count, bool Up>
struct Along {
  static constexpr int kTaps = K, kCount = Count;
  // With a padding of K / 2, how far the tile's window starts before its own place in the source.
  static constexpr int kLead = Up ? K / 2 / S : K / 2;
  static constexpr int kSpan = Up ? (Count - 1 + K / 2) / S + kLead + 1 : (Count - 1) * S + K;
  static constexpr int kAdvance = Up ? Count / S : Count * S;
  static_assert(!Up || Count % S == 0);

  // Where in the window a result meets a tap; negative if nowhere.
  __host__ __device__ static constexpr int source(int result, int tap) {
    const int distance = result + K / 2 - tap + kLead * S;
    return !Up ? result * S + tap : distance % S == 0 ? distance / S : -1;
  }

  // Whether the host's tiling was made for this instantiation.
  static bool matches(const StencilAxis& axis) {
    return axis.taps == K && axis.stride == S && axis.results == Count && axis.lead == kLead &&
           axis.span == kSpan;
  }
};

template <int KH, int KW, int SH, int SW, int Rows, int Columns, bool Up>
struct Stencil {
  using Y = Along<KH, SH, Rows, Up>;
  using X = Along<KW, SW, Columns, Up>;
  static constexpr int kTaps = KH * KW, kRows = Rows, kColumns = Columns;
  static constexpr bool kUp = Up;

  template <class Tiling>
  static bool matches(const Tiling& tiling) {
    return Y::matches(tiling.y) && X::matches(tiling.x);
  }

  // Reads the window row by row with `read(row, values)`, and calls `meet(row, column, tap, value)` for each
  // product of the first `taps` in a row.
  template <class Value, class Read, class Meet>
  __device__ __forceinline__ static void run(Read&& read, Meet&& meet, int taps = KW) {
#pragma unroll
    for (int row = 0; row < Y::kSpan; ++row) {
      Value values[X::kSpan];
      read(row, values);
#pragma unroll
      for (int i = 0; i < Rows * KH; ++i) {
        if (Y::source(i / KH, i % KH) != row) continue;
#pragma unroll
        for (int j = 0; j < KW * Columns; ++j) {
          if (j % Columns == 0 && j > 0 && j / Columns >= taps) break;
          const int column = X::source(j % Columns, j / Columns);
          if (column >= 0) meet(i / KH, j % Columns, i % KH * KW + j / Columns, values[column]);
        }
      }
    }
  }
};

// Calls `body(kh, kw, sh, sw, up)` with the problem's shape as constants. src/kernels/depthwise lists the
// same.
template <class Body>
Error with_stencil_shape(const Conv& p, Body&& body) {
  std::optional<Error> result;
  auto shape = [&](auto kh, auto kw, auto sh, auto sw) {
    if (p.y.kernel != kh || p.x.kernel != kw || p.y.stride != sh || p.x.stride != sw) return;
    if constexpr (sh * sw > 1) {
      if (p.is_dgrad()) return void(result = body(kh, kw, sh, sw, std::true_type()));
    }
    result = body(kh, kw, sh, sw, std::false_type());
  };
  shape(Int<3>(), Int<3>(), Int<1>(), Int<1>());
  shape(Int<3>(), Int<3>(), Int<2>(), Int<2>());
  shape(Int<5>(), Int<5>(), Int<1>(), Int<1>());
  shape(Int<5>(), Int<5>(), Int<2>(), Int<2>());
  shape(Int<7>(), Int<7>(), Int<1>(), Int<1>());
  shape(Int<7>(), Int<3>(), Int<2>(), Int<1>());
  return result ? *result : no_instantiation();
}

}  // namespace tch_ops::depthwise
