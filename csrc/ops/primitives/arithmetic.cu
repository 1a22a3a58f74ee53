// The expressions that are compiled ahead of time: the primitives, their gradients, and what finishes
// reductions.
#include "common/launch.cuh"
// After the integer types.
#include "common/elementwise.cuh"

namespace tch_ops::elementwise {

struct Params {
  const void* call;
  size_t call_bytes;
  const char* function;
  int64_t blocks;
  int32_t threads, has_packs;
};

namespace {

template <int In, int Out, int Stored, int Reduced, class R = Sums, int Wide = 0>
struct Shape {
  static constexpr int kInputs = In, kOutputs = Out, kStored = Stored, kReduced = Reduced, kWide = Wide,
                       kRank = 0;
  static constexpr int kBlocks = In == 1 && !Reduced ? 4 : In <= 2 ? 3 : 2;
  using Reduction = R;

  __device__ static bool moves(const Operand& input, int) { return input.lane; }
  __device__ static bool is_constant(const Operand& input, int) { return input.role == kConstant; }
};

template <int In>
using Map = Shape<In, 1, 1, 0>;
template <class R, int In = 1, int Wide = 0>
using Reduce = Shape<In, 1, 0, 1, R, Wide>;
using BinaryGradient = Shape<3, 2, 3, 3>;

// A gradient's last input is the incoming one.
#define TCH_OPS_FUNCTIONS(X)                                                        \
  X(copy, y[0] = x[0], Map<1>)                                                      \
  X(relu, y[0] = tch_ops::relu(x[0]), Map<1>)                                       \
  X(relu_gradient, y[0] = x[0] <= 0 ? 0 : x[1], Map<2>)                             \
  X(log, y[0] = ::log(x[0]), Map<1>)                                                \
  X(log_gradient, y[0] = x[1] / x[0], Map<2>)                                       \
  X(exp, y[0] = ::exp(x[0]), Map<1>)                                                \
  X(exp_gradient, y[0] = x[1] * ::exp(x[0]), Map<2>)                                \
  X(add, y[0] = x[0] + x[1], Map<2>)                                                \
  X(sub, y[0] = x[0] - x[1], Map<2>)                                                \
  X(mul, y[0] = x[0] * x[1], Map<2>)                                                \
  X(mul_gradient, (y[0] = x[2] * x[1], y[1] = x[2] * x[0]), BinaryGradient)         \
  X(pow, y[0] = power(x[0], x[1]), Map<2>)                                          \
  X(pow_gradient, power_gradient(x, y), BinaryGradient)                             \
  X(sum, y[0] = x[0], Reduce<Sums>)                                                 \
  X(amax, y[0] = x[0], Reduce<Extremes<1>>)                                         \
  X(amax_ties, y[0] = x[0] == x[1], Reduce<Sums, 2>)                                \
  X(amax_gradient, y[0] = x[3] / x[2] * (x[0] == x[1]), Shape<4, 1, 1, 0, Sums, 4>) \
  X(finish_sum, y[0] = x[0], Reduce<Sums, 1, 1>)                                    \
  X(finish_max, y[0] = x[0], Reduce<Extremes<1>, 1, 1>)                             \
  X(finish_min, y[0] = x[0], Reduce<Extremes<-1>, 1, 1>)

// One copy of its long code serves every element of a pack.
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
  struct name##_function : __VA_ARGS__ {                \
    template <class T, class A>                         \
    __device__ static void apply(const A* x, A* y, A) { \
      body;                                             \
    }                                                   \
  };
TCH_OPS_FUNCTIONS(TCH_OPS_DEFINE)

// When a maximum is taken along the fastest axis, only the first input moves. Knowing that saves registers,
// and all but one division of a pack.
template <class Function>
struct AlongRows : Function {
  static constexpr int kBlocks = 4;
  __device__ static bool moves(const Operand&, int input) { return input == 0; }
  __device__ static bool is_constant(const Operand&, int) { return false; }
};

template <class Function, class T, int N>
__global__ __launch_bounds__(kThreads, Function::kBlocks) void elementwise_kernel(
    const __grid_constant__ Call<Function::kInputs + Function::kOutputs> call) {
  await_previous_kernel();
  run<Function, T, Acc<T>, N>(call);
}

template <class Function, class T>
Error launch_function(const Params& p, const Target& target) {
  Call<Function::kInputs + Function::kOutputs> call;
  if (p.call_bytes != sizeof(call)) return strdup("Call differs between Rust and CUDA");
  memcpy(&call, p.call, sizeof(call));
  if constexpr (!is_double<T> && Function::kWide != 1) {
    if constexpr (std::is_same_v<Function, amax_ties_function> ||
                  std::is_same_v<Function, amax_gradient_function>) {
      auto is_still = [](const Operand& input) { return input.lane == 0 && input.role == kMemory; };
      if (p.has_packs && call.operands[0].lane &&
          std::all_of(call.operands + 1, call.operands + Function::kInputs, is_still)) {
        return launch<elementwise_kernel<AlongRows<Function>, T, 16 / sizeof(T)>>(target, p.blocks, p.threads,
                                                                                  0, call);
      }
    }
    if (p.has_packs)
      return launch<elementwise_kernel<Function, T, 16 / sizeof(T)>>(target, p.blocks, p.threads, 0, call);
  }
  return p.has_packs ? strdup("this function takes no packs")
                     : launch<elementwise_kernel<Function, T, 1>>(target, p.blocks, p.threads, 0, call);
}

template <class T>
Error launch_elementwise(const Params& p, const Target& target) {
#define TCH_OPS_CHOOSE(name, ...) \
  if (strcmp(p.function, #name) == 0) return launch_function<name##_function, T>(p, target);
  TCH_OPS_FUNCTIONS(TCH_OPS_CHOOSE)
  return strdup("no such function");
}

}  // namespace

TCH_OPS_KERNEL(elementwise, Params, launch_elementwise)

}  // namespace tch_ops::elementwise
