// The expressions that are compiled ahead of time.
#pragma once

#include "abi/launch.h"
#include "abi/strided.h"

namespace tch_ops::elementwise {

// The last three reduce partial results, which have the accumulator's type.
enum class Function : int32_t {
  Copy,
  Relu,
  ReluGradient,
  Log,
  LogGradient,
  Exp,
  ExpGradient,
  Add,
  Sub,
  Mul,
  MulGradient,
  Pow,
  PowGradient,
  Sum,
  Amax,
  AmaxTies,
  AmaxGradient,
  FinishSum,
  FinishMax,
  FinishMin,
};

struct PrecompiledParams {
  const Tiling* tiling;
  const Operand* operands;
  int64_t blocks;
  Function function;
  int32_t operand_count, is_vectorized;
  int32_t only_first_moves;  // whether the other inputs are memory that the fastest axis does not move in
};
TCH_OPS_LAUNCHER(elementwise, PrecompiledParams);

}  // namespace tch_ops::elementwise
