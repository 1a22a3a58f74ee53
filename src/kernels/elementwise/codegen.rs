//! Writes a program as CUDA.

use tch::Kind;

use super::formula::statements;
use crate::Result;
use crate::cuda::KernelSource;
use crate::expression::{Program, Reduction};
use crate::sys::abi::elementwise::{Operand, Role};

/// NVRTC finds no files, so the loop and what it includes are pasted in.
fn header() -> String {
    let files = [
        include_str!("../../../csrc/abi/index.h"),
        include_str!("../../../csrc/abi/strided.h"),
        include_str!("../../../csrc/ptx/grid_dependency.cuh"),
        include_str!("../../../csrc/kernels/elementwise/loop.cuh"),
    ];
    let lines = files.iter().flat_map(|file| file.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("#include") && !line.starts_with("#pragma once")).collect()
}

/// All that a kernel depends on besides its program and type: no size, and no value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Each operand's role, whether it is wide, and whether it moves along the fastest axis.
    operands: Vec<(Role, bool, bool)>,
    reduction: Reduction,
    is_vectorized: bool,
    rank: usize,
}

impl Variant {
    pub fn new(operands: &[Operand], reduction: Reduction, is_vectorized: bool, rank: usize) -> Self {
        Self {
            operands: operands
                .iter()
                .map(|operand| (operand.role, operand.is_wide != 0, operand.lane != 0))
                .collect(),
            reduction,
            is_vectorized,
            rank,
        }
    }

    pub fn source(&self, program: &Program, kind: Kind) -> Result<KernelSource> {
        // Without fused multiply-adds, the backward pass finds bit for bit the maximum that the forward pass took.
        Ok(KernelSource::new("map", self.text(program)?)
            .element(kind)
            .parameter_count(1)
            .option("--fmad=false")
            .option("-default-device"))
    }

    fn text(&self, program: &Program) -> Result<String> {
        /// A longer function is called for each element, so that its compile time is paid once.
        const MOST_INLINED: usize = 60;
        let (inputs, outputs) = self.operands.split_at(program.inputs);
        let wanted = program
            .outputs
            .iter()
            .copied()
            .enumerate()
            .filter(|&(index, _)| outputs[index].0 != Role::Absent);
        let body = statements(&program.graph, &wanted.collect::<Vec<_>>())?;
        let is_short = body.lines().count() <= MOST_INLINED && !body.contains("kSteps");
        let mask = |operands: &[(Role, bool, bool)], test: fn(&(Role, bool, bool)) -> bool| {
            operands.iter().rev().fold(0u64, |mask, operand| mask << 1 | u64::from(test(operand)))
        };
        Ok(format!(
            r#"{header}
using namespace tch_ops::elementwise;
struct Formula {{
  static constexpr int kInputs = {}, kOutputs = {}, kRank = {};
  static constexpr uint64_t kStored = {}, kReduced = {}, kWide = {};
  using Reduction = {};
  __device__ static bool moves(const Operand&, int i) {{ return {}ull >> i & 1; }}
  __device__ static bool is_constant(const Operand&, int i) {{ return {}ull >> i & 1; }}
  template <class T, class A>
  __device__ {} static void apply(const A* x, A* y, A scale) {{
{body}  }}
}};
extern "C" __global__ __launch_bounds__(kThreads) void map(const __grid_constant__ Call<{}> call) {{
  // It is launched after all that came before has ended, and so has nothing to await.
  tch_ops::let_next_kernel_start();
  run<Formula, scalar_t, acc_t, {}>(call);
}}"#,
            inputs.len(),
            outputs.len(),
            self.rank,
            mask(outputs, |output| output.0 == Role::Memory),
            mask(outputs, |output| output.0 == Role::Reduced),
            mask(inputs, |input| input.1),
            match self.reduction {
                Reduction::Sum | Reduction::Mean => "Sums",
                Reduction::Max => "Extremes<1>",
                Reduction::Min => "Extremes<-1>",
            },
            mask(inputs, |input| input.2),
            mask(inputs, |input| input.0 == Role::Constant),
            if is_short { "__forceinline__" } else { "__noinline__" },
            self.operands.len(),
            if self.is_vectorized { "16 / sizeof(scalar_t)" } else { "1" },
            header = header(),
        ))
    }
}

#[cfg(all(test, cuda))]
mod tests {
    use super::*;
    use crate::expression::{Form, Recipe};

    /// The rest needs a GPU, but this much runs anywhere.
    #[test]
    fn every_function_and_its_derivative_compiles() {
        let expression = "where(a < b, abs(a) + sqrt(a) - rsqrt(a) * exp(a) / expm1(b), -log(a) + log1p(a) + sin(cos(a))) \
                          + tanh(a) * sigmoid(b) * erf(a) + relu(a) + pow(a, b) + min(a, .5) + max(a, b) * (a != 1)";
        let program = Recipe { derivatives: vec![vec![0, 1]], ..Recipe::new(expression, 2, Form::Selected) }
            .program()
            .unwrap();
        let roles = [
            Role::Memory,
            Role::Constant,
            Role::Memory,
            Role::Memory,
            Role::Memory,
            Role::Memory,
            Role::Reduced,
        ];
        let operands = roles.map(|role| Operand { role, lane: 1, ..Default::default() });
        for (kind, is_vectorized) in [(Kind::BFloat16, true), (Kind::Float, true), (Kind::Double, false)] {
            let cubin = Variant::new(&operands, Reduction::Max, is_vectorized, 3)
                .source(&program, kind)
                .unwrap()
                .cubin((9, 0))
                .unwrap();
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }

    /// Statements for these would take minutes.
    #[test]
    fn the_longest_expressions_and_their_derivatives_are_tables_that_compile() {
        for term in ["pow(a,#)+", "sin(a*#)*", "a/#/"] {
            let mut expression = String::new();
            for number in 3.. {
                if expression.len() > 4080 {
                    break;
                }
                expression += &term.replace('#', &number.to_string());
            }
            let recipe = Recipe::new(&(expression + "b"), 2, Form::Plain);
            let program =
                Recipe { derivatives: vec![vec![0, 1], vec![0, 1, 2]], ..recipe }.program().unwrap();
            let operands = [Operand { role: Role::Memory, lane: 1, ..Default::default() }; 8];
            let variant = Variant::new(&operands, Reduction::Sum, true, 1);
            assert!(variant.text(&program).unwrap().contains("kSteps"));
            assert!(
                variant.source(&program, Kind::Float).unwrap().cubin((9, 0)).unwrap().starts_with(b"\x7fELF")
            );
        }
    }
}
