// The formulas of loop.cuh that are compiled ahead of time: the primitives, their gradients, and what
// finishes reductions.
#include "abi/elementwise.h"
#include "common/launch.cuh"
#include "kernels/elementwise/loop.cuh"

namespace tch_ops::elementwise {

namespace {

template <int In, int Out, int Stored, int Reduced, class R = Sums, int Wide = 0>
struct Shape {
  static constexpr int kInputs = In, kOutputs = Out, kStored = Stored, kReduced = Reduced, kWide = Wide,
                       kRank = 0;
  static constexpr int kBlocks = In == 1 && !Reduced ? 4 : In <= 2 ? 3 : 2;
  using Reduction = R;

  __device__ static bool moves(const Operand& input, int) { return input.lane; }
  __device__ static bool is_constant(const Operand& input, int) { return input.role == Role::Constant; }
};

template <int In>
using Map = Shape<In, 1, 1, 0>;
template <class R, int In = 1, int Wide = 0>
using Reduce = Shape<In, 1, 0, 1, R, Wide>;
using BinaryGradient = Shape<3, 2, 3, 3>;

// A gradient's last input is the incoming one.
#define TCH_OPS_FUNCTIONS(X)                                                       \
  X(Copy, y[0] = x[0], Map<1>)                                                     \
  X(Relu, y[0] = tch_ops::relu(x[0]), Map<1>)                                      \
  X(ReluGradient, y[0] = x[0] <= 0 ? 0 : x[1], Map<2>)                             \
  X(Log, y[0] = ::log(x[0]), Map<1>)                                               \
  X(LogGradient, y[0] = x[1] / x[0], Map<2>)                                       \
  X(Exp, y[0] = ::exp(x[0]), Map<1>)                                               \
  X(ExpGradient, y[0] = x[1] * ::exp(x[0]), Map<2>)                                \
  X(Add, y[0] = x[0] + x[1], Map<2>)                                               \
  X(Sub, y[0] = x[0] - x[1], Map<2>)                                               \
  X(Mul, y[0] = x[0] * x[1], Map<2>)                                               \
  X(MulGradient, (y[0] = x[2] * x[1], y[1] = x[2] * x[0]), BinaryGradient)         \
  X(Pow, y[0] = power(x[0], x[1]), Map<2>)                                         \
  X(PowGradient, power_gradient(x, y), BinaryGradient)                             \
  X(Sum, y[0] = x[0], Reduce<Sums>)                                                \
  X(Amax, y[0] = x[0], Reduce<Extremes<1>>)                                        \
  X(AmaxTies, y[0] = x[0] == x[1], Reduce<Sums, 2>)                                \
  X(AmaxGradient, y[0] = x[3] / x[2] * (x[0] == x[1]), Shape<4, 1, 1, 0, Sums, 4>) \
  X(FinishSum, y[0] = x[0], Reduce<Sums, 1, 1>)                                    \
  X(FinishMax, y[0] = x[0], Reduce<Extremes<1>, 1, 1>)                             \
  X(FinishMin, y[0] = x[0], Reduce<Extremes<-1>, 1, 1>)

// One copy of its long code serves every element of a vector.
template <class A>
__device__ __noinline__ A power(A base, A exponent) {
  return exponent == 2 ? base * base : ::pow(base, exponent);
}

template <class A>
__device__ void power_gradient(const A* x, A* y) {
  y[0] = x[1] == 0 ? 0 : x[2] * x[1] * power(x[0], x[1] - 1);
  y[1] = x[2] * (x[0] == 0 && x[1] >= 0 ? 0 : power(x[0], x[1]) * ::log(x[0]));
}

#define TCH_OPS_DEFINE(name, body, ...)                 \
  struct name##Formula : __VA_ARGS__ {                  \
    template <class T, class A>                         \
    __device__ static void apply(const A* x, A* y, A) { \
      body;                                             \
    }                                                   \
  };
TCH_OPS_FUNCTIONS(TCH_OPS_DEFINE)

// When a maximum is taken along the fastest axis, only the first input moves. Knowing that saves registers,
// and all but one division of a vector.
template <class Formula>
struct AlongRows : Formula {
  static constexpr int kBlocks = 4;
  __device__ static bool moves(const Operand&, int input) { return input == 0; }
  __device__ static bool is_constant(const Operand&, int) { return false; }
};

template <class Formula, class T, int N>
__global__ __launch_bounds__(kThreads, Formula::kBlocks) void elementwise_kernel(
    const __grid_constant__ Call<Formula::kInputs + Formula::kOutputs> call) {
  await_previous_kernel();
  run<Formula, T, Acc<T>, N>(call);
}

template <class Formula, class T>
Error launch_formula(const PrecompiledParams& p, const Target& target) {
  Call<Formula::kInputs + Formula::kOutputs> call{*p.tiling};
  if (p.operand_count != Formula::kInputs + Formula::kOutputs) return no_instantiation();
  std::copy_n(p.operands, p.operand_count, call.operands);
  const int threads = call.tiling.keepers * call.tiling.sharers;
  if (!p.is_vectorized) return launch<elementwise_kernel<Formula, T, 1>>(target, p.blocks, threads, 0, call);
  if constexpr (!is_double<T> && Formula::kWide != 1) {
    constexpr int kVector = 16 / sizeof(T);
    if (!p.only_first_moves)
      return launch<elementwise_kernel<Formula, T, kVector>>(target, p.blocks, threads, 0, call);
    if constexpr (std::is_same_v<Formula, AmaxTiesFormula> || std::is_same_v<Formula, AmaxGradientFormula>)
      return launch<elementwise_kernel<AlongRows<Formula>, T, kVector>>(target, p.blocks, threads, 0, call);
  }
  return no_instantiation();
}

template <class T>
Error launch_elementwise(const PrecompiledParams& p, const Target& target) {
#define TCH_OPS_CASE(name, ...) \
  case Function::name:          \
    return launch_formula<name##Formula, T>(p, target);
  switch (p.function) { TCH_OPS_FUNCTIONS(TCH_OPS_CASE) }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(elementwise, PrecompiledParams, launch_elementwise)

}  // namespace tch_ops::elementwise
