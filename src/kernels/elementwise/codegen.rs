//! Writes a program as CUDA.

use std::fmt::Write;

use tch::Kind;

use crate::cuda::KernelSource;
use crate::expression::{Op, Program, Reduction};
use crate::sys::abi::elementwise::{Operand, Role};

fn formula(op: Op, arguments: &[usize]) -> String {
    let template = match op {
        Op::Input(index) => return format!("x[{index}]"),
        Op::Number(bits) => return format!("A(__longlong_as_double({bits:#x}ull))"),
        Op::Scale => "scale",
        Op::Round => "A(T(#0))",
        Op::Neg => "-#0",
        Op::Abs => "fabs(#0)",
        Op::Sign => "(#0 > 0) - (#0 < 0)",
        Op::Sqrt => "sqrt(#0)",
        Op::Rsqrt => "rsqrt(#0)",
        Op::Exp => "exp(#0)",
        Op::Expm1 => "expm1(#0)",
        Op::Log => "log(#0)",
        Op::Log1p => "log1p(#0)",
        Op::Sin => "sin(#0)",
        Op::Cos => "cos(#0)",
        Op::Tanh => "tanh(#0)",
        Op::Sigmoid => "1 / (1 + exp(-#0))",
        Op::Erf => "erf(#0)",
        Op::Relu => "#0 <= 0 ? A(0) : #0",
        Op::Add => "#0 + #1",
        Op::Sub => "#0 - #1",
        Op::Mul => "#0 * #1",
        Op::Div => "#0 / #1",
        Op::Pow => "pow(#0, #1)",
        Op::Min => "smaller(#0, #1)",
        Op::Max => "larger(#0, #1)",
        Op::Less => "#0 < #1",
        Op::AtMost => "#0 <= #1",
        Op::Equal => "#0 == #1",
        Op::Unequal => "#0 != #1",
        Op::Where => "#0 != 0 ? #1 : #2",
    };
    arguments
        .iter()
        .enumerate()
        .fold(template.into(), |text, (i, id)| text.replace(&format!("#{i}"), &format!("v{id}")))
}

/// NVRTC finds no files, so the loop and what it includes are pasted in.
fn header() -> String {
    let files = [
        include_str!("../../../csrc/abi/index.h"),
        include_str!("../../../csrc/abi/strided.h"),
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

    pub fn source(&self, program: &Program, kind: Kind) -> KernelSource {
        // Without fused multiply-adds, the backward pass finds bit for bit the maximum that the forward pass took.
        KernelSource::new("map", self.text(program))
            .element(kind)
            .parameter_count(1)
            .option("--fmad=false")
            .option("-default-device")
    }

    fn text(&self, program: &Program) -> String {
        /// A longer function is called for each element, so that its compile time is paid once.
        const MOST_INLINED: usize = 60;
        let (inputs, outputs) = self.operands.split_at(program.inputs);
        let roots: Vec<_> = program
            .outputs
            .iter()
            .zip(outputs)
            .filter(|(_, output)| output.0 != Role::Absent)
            .map(|(&root, _)| root)
            .collect();
        let (used, mut body) = (program.graph.last_uses(&roots), String::new());
        for (id, (op, arguments)) in
            program.graph.nodes.iter().enumerate().filter(|&(id, _)| used[id].is_some())
        {
            let _ = writeln!(body, "    const A v{id} = {};", formula(*op, arguments));
        }
        for (index, root) in program.outputs.iter().enumerate().filter(|&(_, &root)| used[root].is_some()) {
            let _ = writeln!(body, "    y[{index}] = v{root};");
        }
        let mask = |operands: &[(Role, bool, bool)], test: fn(&(Role, bool, bool)) -> bool| {
            operands.iter().rev().fold(0u64, |mask, operand| mask << 1 | u64::from(test(operand)))
        };
        format!(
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
            if body.lines().count() <= MOST_INLINED { "__forceinline__" } else { "__noinline__" },
            self.operands.len(),
            if self.is_vectorized { "16 / sizeof(scalar_t)" } else { "1" },
            header = header(),
        )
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
                .cubin((9, 0))
                .unwrap();
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}
