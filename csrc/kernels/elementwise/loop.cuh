// Applies a formula to broadcast inputs, and stores or reduces each of its results. nvcc compiles it for the
// primitives, and NVRTC for all other expressions, so it uses nothing but abi/strided.h.
//
// Tile:   Up to 256 threads, as `keepers` of different results times `sharers` of one.
// Loads:  Each thread one vector from each of up to eight slabs, before it uses the first.
// Shared: One total for each thread, which a tree then combines. The same kernel reduces the splits' results.
// Bound:  Memory, unless the formula is long.
#pragma once

#include "abi/strided.h"

namespace tch_ops::elementwise {

template <int Operands>
struct Call {
  Tiling tiling;
  Operand operands[Operands];
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T values[N];
};

// Through integers, since the compilers copy a struct of halves element by element.
template <class Value>
__device__ __forceinline__ void move(Value* to, const Value* from) {
  if constexpr (sizeof(Value) % 16 == 0) {
    for (int i = 0; i < sizeof(Value) / 16; ++i)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  } else {
    *to = *from;
  }
}

// Both keep NaN.
template <class A>
__device__ A larger(A a, A b) {
  return a > b || a != a ? a : b;
}

template <class A>
__device__ A smaller(A a, A b) {
  return a < b || a != a ? a : b;
}

__device__ inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct Sums {
  template <class A>
  __device__ static A start() {
    return 0;
  }
  template <class A>
  __device__ static A combine(A a, A b) {
    return a + b;
  }
};

template <int Sign>
struct Extremes {
  template <class A>
  __device__ static A start() {
    return -Sign * __int_as_float(0x7f800000);
  }
  template <class A>
  __device__ static A combine(A a, A b) {
    return Sign > 0 ? larger(a, b) : smaller(a, b);
  }
};

// A formula has kInputs and kOutputs; masks of the inputs that are wide, and of the outputs that may be
// stored or reduced; the kRank of the reduced axes, or 0; a `Reduction`; whether an input `moves` along the
// fastest axis or `is_constant`; and `apply`.
template <class Formula, class T, class A, int N>
__device__ __forceinline__ void run(const Call<Formula::kInputs + Formula::kOutputs>& call) {
  using Reduction = typename Formula::Reduction;
  constexpr int kIn = Formula::kInputs, kOut = Formula::kOutputs,
                kSlabs = kIn == 1 && Formula::kReduced ? 8
                         : kIn <= 4                    ? 4
                         : kIn <= 8                    ? 2
                                                       : 1;
  const Tiling& tiling = call.tiling;
  const Operand *operands = call.operands, *outputs = operands + kIn;
  constexpr bool kReduces = Formula::kReduced != 0;
  const uint32_t width = tiling.reduces_fastest ? tiling.sharers : tiling.keepers;
  const uint32_t row = kReduces ? threadIdx.x / width : 0, column = threadIdx.x - row * width;
  const uint32_t sharer = !kReduces || tiling.reduces_fastest ? column : row,
                 split = kReduces ? blockIdx.x / tiling.kept_blocks : blockIdx.x;
  const int64_t kept = int64_t(blockIdx.x - split * tiling.kept_blocks) * tiling.keepers +
                       (tiling.reduces_fastest ? row : column);
  const bool active = !kReduces || kept < tiling.kept.count;
  auto has_role = [&](int o, Role role) {
    const bool stores = Formula::kStored >> o & 1, reduces = Formula::kReduced >> o & 1;
    return (role == Role::Memory ? stores : reduces) &&
           (kOut + stores + reduces == 2 || outputs[o].role == role);
  };

  int64_t starts[kIn + kOut] = {};
  if (kReduces)
    tiling.kept.unravel(kept, [&](int axis, auto at) {
#pragma unroll
      for (int i = 0; i < kIn + kOut; ++i) starts[i] += at * operands[i].kept[axis];
    });
  A totals[kOut][N];
#pragma unroll
  for (int i = 0; i < kOut * N; ++i) totals[i / N][i % N] = Reduction::template start<A>();

  const int64_t limit = (split + 1) * tiling.split_length, end = !active ? 0
                                                                 : limit < tiling.reduced.count
                                                                     ? limit
                                                                     : tiling.reduced.count;
#pragma unroll 1
  for (int64_t index = split * tiling.split_length + sharer; index < end; index += tiling.sharers) {
    int64_t places[kIn + kOut];
#pragma unroll
    for (int i = 0; i < kIn + kOut; ++i) places[i] = starts[i];
    tiling.reduced.template unravel<Formula::kRank>(index, [&](int axis, auto at) {
#pragma unroll
      for (int i = 0; i < kIn + kOut; ++i) places[i] += at * operands[i].reduced[axis];
    });
    int slabs = 1;
#pragma unroll
    for (int s = 1; s < kSlabs; ++s) slabs += index < tiling.all_slabs - s * tiling.reduced.count;

    Lanes<T, N> narrow[kIn][kSlabs];
    Lanes<A, N> wide[kIn][kSlabs];
#pragma unroll
    for (int i = 0; i < kIn; ++i) {
      auto fetch = [&](auto* vectors, auto* data) {
        data += places[i];
        if (Formula::moves(operands[i], i)) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s, data += operands[i].slab) {
            if (s < slabs) move(vectors + s, reinterpret_cast<decltype(vectors)>(data));
          }
        } else if (!Formula::is_constant(operands[i], i)) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s, data += operands[i].slab) {
            if (s < slabs) vectors[s].values[0] = *data;
          }
        }
      };
      Formula::kWide >> i & 1 ? fetch(wide[i], static_cast<A*>(operands[i].data))
                              : fetch(narrow[i], static_cast<T*>(operands[i].data));
    }
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      if (s >= slabs) break;
      A x[N][kIn], y[N][kOut];
#pragma unroll
      for (int i = 0; i < kIn; ++i) {
        auto read = [&](int n) {
          return Formula::kWide >> i & 1 ? wide[i][s].values[n] : A(narrow[i][s].values[n]);
        };
        const A single = Formula::is_constant(operands[i], i) ? A(operands[i].constant) : read(0);
#pragma unroll
        for (int n = 0; n < N; ++n) x[n][i] = n > 0 && Formula::moves(operands[i], i) ? read(n) : single;
      }
#pragma unroll
      for (int n = 0; n < N; ++n) Formula::template apply<T>(x[n], y[n], A(tiling.scale));
#pragma unroll
      for (int o = 0; o < kOut; ++o) {
        if (Formula::kReduced >> o & 1) {
#pragma unroll
          for (int n = 0; n < N; ++n) totals[o][n] = Reduction::combine(totals[o][n], y[n][o]);
        }
        if (!has_role(o, Role::Memory)) continue;
        Lanes<T, N> vector;
#pragma unroll
        for (int n = 0; n < N; ++n) vector.values[n] = T(y[n][o]);
        move(reinterpret_cast<Lanes<T, N>*>(static_cast<T*>(outputs[o].data) + places[kIn + o] +
                                            s * outputs[o].slab),
             &vector);
      }
    }
  }

  __shared__ A shared[N][Formula::kReduced ? kThreads : 1];
  const int lanes = tiling.reduces_fastest ? 1 : N, distance = tiling.reduces_fastest ? 1 : width;
#pragma unroll
  for (int o = 0; o < kOut; ++o) {
    if (!has_role(o, Role::Reduced)) continue;
#pragma unroll
    for (int n = 1; n < N; ++n) {
      if (lanes == 1) totals[o][0] = Reduction::combine(totals[o][0], totals[o][n]);
    }
    // The upper half of the sharers hands its totals to the lower half, until one is left.
#pragma unroll 1
    for (uint32_t count = tiling.sharers; count > 1;) {
      const uint32_t lower = (count + 1) / 2;
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (n < lanes && sharer >= lower && sharer < count) shared[n][threadIdx.x] = totals[o][n];
      }
      __syncthreads();
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (n < lanes && sharer + lower < count)
          totals[o][n] = Reduction::combine(totals[o][n], shared[n][threadIdx.x + lower * distance]);
      }
      count = lower;
    }
    if (o + 1 < kOut) __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (!active || sharer > 0 || n >= lanes) continue;
      const int64_t place = starts[kIn + o] + split * outputs[o].split + n * outputs[o].lane;
      if (outputs[o].is_wide) static_cast<A*>(outputs[o].data)[place] = totals[o][n];
      if (!outputs[o].is_wide) static_cast<T*>(outputs[o].data)[place] = T(totals[o][n]);
    }
  }
}

}  // namespace tch_ops::elementwise
