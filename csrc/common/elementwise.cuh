// Applies a function to broadcast inputs, and stores or reduces each of its results. The primitives compile
// it with nvcc and the expressions with NVRTC, so it includes nothing. src/ops/map/launch.rs makes its plans.
#pragma once

namespace tch_ops::elementwise {

constexpr int kThreads = 256, kMaxRank = 8;

// Axes that one index runs through, fastest first.
struct Axes {
  int64_t rank, count, sizes[kMaxRank];
  struct {
    uint32_t factor, shift;
  } dividers[kMaxRank];

  // Calls `visit(axis, coordinate)`. A `Rank` above 0 promises that rank and a count below 2^31.
  template <int Rank = 0, class Visit>
  __device__ __forceinline__ void split(uint64_t index, Visit&& visit) const {
    if (Rank == 0 && count >> 31) {
#pragma unroll 1
      for (int axis = 0; axis < int(rank); index /= sizes[axis++]) visit(axis, index % sizes[axis]);
      return;
    }
    uint32_t small = index;
#pragma unroll(Rank ? Rank : 1)
    for (int axis = 0; axis < (Rank ? Rank : int(rank)); ++axis) {
      const uint32_t rest =
          axis + 1 == Rank ? 0 : (__umulhi(small, dividers[axis].factor) + small) >> dividers[axis].shift;
      visit(axis, small - rest * uint32_t(sizes[axis]));
      small = rest;
    }
  }
};

enum Role : int32_t { kAbsent, kMemory, kReduced, kConstant };

// Strides are in elements, and the fastest axis counts packs.
struct Operand {
  void* data;
  double constant;
  int64_t part, slab,
      lane;  // the strides of a reduced output's parts, of the slabs, and of a pack's elements
  Role role;
  int32_t is_wide;  // whether it has the accumulator's type
  int64_t kept[kMaxRank], reduced[kMaxRank];
};

// A thread has one index of the kept axes, and every `sharers`-th index of one part of the reduced axes.
// With nothing to reduce, all axes count as reduced. The slowest of them is cut into slabs, and `reduced`
// describes the first: one index then serves a load from each slab.
struct Plan {
  Axes kept, reduced;
  int64_t part_length, all_slabs;
  double scale;
  uint32_t kept_blocks, keepers, sharers, reduces_fastest;
};

template <int Operands>
struct Call {
  Plan plan;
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

// A function has kInputs and kOutputs; masks of the inputs that are wide, and of the outputs that may be
// stored or reduced; the kRank of the reduced axes, or 0; a `Reduction`; whether an input `moves` along the
// fastest axis or `is_constant`; and `apply`.
template <class Function, class T, class A, int N>
__device__ __forceinline__ void run(const Call<Function::kInputs + Function::kOutputs>& call) {
  using Reduction = typename Function::Reduction;
  constexpr int kIn = Function::kInputs, kOut = Function::kOutputs,
                kSlabs = kIn == 1 && Function::kReduced ? 8
                         : kIn <= 4                     ? 4
                         : kIn <= 8                     ? 2
                                                        : 1;
  const Plan& plan = call.plan;
  const Operand *operands = call.operands, *outputs = operands + kIn;
  constexpr bool kReduces = Function::kReduced != 0;
  const uint32_t width = plan.reduces_fastest ? plan.sharers : plan.keepers;
  const uint32_t row = kReduces ? threadIdx.x / width : 0, column = threadIdx.x - row * width;
  const uint32_t sharer = !kReduces || plan.reduces_fastest ? column : row,
                 part = kReduces ? blockIdx.x / plan.kept_blocks : blockIdx.x;
  const int64_t kept =
      int64_t(blockIdx.x - part * plan.kept_blocks) * plan.keepers + (plan.reduces_fastest ? row : column);
  const bool active = !kReduces || kept < plan.kept.count;
  auto has_role = [&](int o, Role role) {
    const bool stores = Function::kStored >> o & 1, reduces = Function::kReduced >> o & 1;
    return (role == kMemory ? stores : reduces) && (kOut + stores + reduces == 2 || outputs[o].role == role);
  };

  int64_t starts[kIn + kOut] = {};
  if (kReduces)
    plan.kept.split(kept, [&](int axis, auto at) {
#pragma unroll
      for (int i = 0; i < kIn + kOut; ++i) starts[i] += at * operands[i].kept[axis];
    });
  A totals[kOut][N];
#pragma unroll
  for (int i = 0; i < kOut * N; ++i) totals[i / N][i % N] = Reduction::template start<A>();

  const int64_t limit = (part + 1) * plan.part_length, end = !active ? 0
                                                             : limit < plan.reduced.count
                                                                 ? limit
                                                                 : plan.reduced.count;
#pragma unroll 1
  for (int64_t index = part * plan.part_length + sharer; index < end; index += plan.sharers) {
    int64_t places[kIn + kOut];
#pragma unroll
    for (int i = 0; i < kIn + kOut; ++i) places[i] = starts[i];
    plan.reduced.template split<Function::kRank>(index, [&](int axis, auto at) {
#pragma unroll
      for (int i = 0; i < kIn + kOut; ++i) places[i] += at * operands[i].reduced[axis];
    });
    int slabs = 1;
#pragma unroll
    for (int s = 1; s < kSlabs; ++s) slabs += index < plan.all_slabs - s * plan.reduced.count;

    Lanes<T, N> narrow[kIn][kSlabs];
    Lanes<A, N> wide[kIn][kSlabs];
#pragma unroll
    for (int i = 0; i < kIn; ++i) {
      auto fetch = [&](auto* packs, auto* data) {
        data += places[i];
        if (Function::moves(operands[i], i)) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s, data += operands[i].slab) {
            if (s < slabs) move(packs + s, reinterpret_cast<decltype(packs)>(data));
          }
        } else if (!Function::is_constant(operands[i], i)) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s, data += operands[i].slab) {
            if (s < slabs) packs[s].values[0] = *data;
          }
        }
      };
      Function::kWide >> i & 1 ? fetch(wide[i], static_cast<A*>(operands[i].data))
                               : fetch(narrow[i], static_cast<T*>(operands[i].data));
    }
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      if (s >= slabs) break;
      A x[N][kIn], y[N][kOut];
#pragma unroll
      for (int i = 0; i < kIn; ++i) {
        auto read = [&](int n) {
          return Function::kWide >> i & 1 ? wide[i][s].values[n] : A(narrow[i][s].values[n]);
        };
        const A single = Function::is_constant(operands[i], i) ? A(operands[i].constant) : read(0);
#pragma unroll
        for (int n = 0; n < N; ++n) x[n][i] = n > 0 && Function::moves(operands[i], i) ? read(n) : single;
      }
#pragma unroll
      for (int n = 0; n < N; ++n) Function::template apply<T>(x[n], y[n], A(plan.scale));
#pragma unroll
      for (int o = 0; o < kOut; ++o) {
        if (Function::kReduced >> o & 1) {
#pragma unroll
          for (int n = 0; n < N; ++n) totals[o][n] = Reduction::combine(totals[o][n], y[n][o]);
        }
        if (!has_role(o, kMemory)) continue;
        Lanes<T, N> pack;
#pragma unroll
        for (int n = 0; n < N; ++n) pack.values[n] = T(y[n][o]);
        move(reinterpret_cast<Lanes<T, N>*>(static_cast<T*>(outputs[o].data) + places[kIn + o] +
                                            s * outputs[o].slab),
             &pack);
      }
    }
  }

  __shared__ A shared[N][Function::kReduced ? kThreads : 1];
  const int lanes = plan.reduces_fastest ? 1 : N, distance = plan.reduces_fastest ? 1 : width;
#pragma unroll
  for (int o = 0; o < kOut; ++o) {
    if (!has_role(o, kReduced)) continue;
#pragma unroll
    for (int n = 1; n < N; ++n) {
      if (lanes == 1) totals[o][0] = Reduction::combine(totals[o][0], totals[o][n]);
    }
    // The upper half of the sharers hands its totals to the lower half, until one is left.
#pragma unroll 1
    for (uint32_t count = plan.sharers; count > 1;) {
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
      const int64_t place = starts[kIn + o] + part * outputs[o].part + n * outputs[o].lane;
      if (outputs[o].is_wide) static_cast<A*>(outputs[o].data)[place] = totals[o][n];
      if (!outputs[o].is_wide) static_cast<T*>(outputs[o].data)[place] = T(totals[o][n]);
    }
  }
}

}  // namespace tch_ops::elementwise
