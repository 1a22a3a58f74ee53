//! One launch, of a function that was compiled ahead of time or of an expression that NVRTC compiles now.

use std::rc::Rc;

use tch::Tensor;

use super::codegen::Variant;
use super::config::{ElementwiseConfig, ElementwiseProblem, check_rank};
use super::{Job, cache};
use crate::Result;
use crate::cuda::Grid;
use crate::error::require;
use crate::expression::{Form, Recipe, Reduction};
use crate::kernels::choice::choose;
use crate::kernels::inspection::record_launch;
use crate::kernels::target::Target;
use crate::sys::abi::elementwise::{Function, Operand, PrecompiledParams, Role};
use crate::tensor::broadcast::LoopAxis;
use crate::tensor::check::accumulator;

/// The function of `csrc/kernels/elementwise/precompiled.cu` that serves a job, and the inputs whose gradients it gives.
fn precompiled(job: &Job, reduces: bool) -> Option<(Function, &[usize])> {
    use Function::*;
    let Recipe { expression, inputs, form, derivatives } = &job.program.recipe;
    let is_wide = |index: usize| !job.is_constant(&job.inputs[index]) && job.inputs[index].kind() != job.kind;
    let gradient = match derivatives.len() {
        0 => false,
        1 => true,
        _ => return None,
    };
    let name = match (expression.as_str(), inputs, form, gradient, reduces.then_some(job.reduction)) {
        ("a", 1, Form::Plain, false, None) => Copy,
        ("a", 1, Form::Plain, false, Some(Reduction::Sum)) => Sum,
        ("a", 1, Form::Plain, false, Some(Reduction::Max)) => Amax,
        ("a", 1, Form::Ties, false, Some(Reduction::Sum)) => AmaxTies,
        ("a", 1, Form::Selected, true, None) if derivatives[0] == [0] => AmaxGradient,
        ("relu(a)", 1, Form::Plain, _, None) => [Relu, ReluGradient][usize::from(gradient)],
        ("log(a)", 1, Form::Plain, _, None) => [Log, LogGradient][usize::from(gradient)],
        ("exp(a)", 1, Form::Plain, _, None) => [Exp, ExpGradient][usize::from(gradient)],
        ("a + b", 2, Form::Plain, false, None) => Add,
        ("a - b", 2, Form::Plain, false, None) => Sub,
        ("a * b", 2, Form::Plain, false, None) => Mul,
        ("a * b", 2, Form::Plain, true, _) => MulGradient,
        ("pow(a, b)", 2, Form::Plain, false, None) => Pow,
        ("pow(a, b)", 2, Form::Plain, true, _) => PowGradient,
        _ => return None,
    };
    let wide_as_expected = (0..job.inputs.len()).all(|index| {
        is_wide(index) == (*form == Form::Selected && index == 2 && job.kind != accumulator(job.kind))
    });
    wide_as_expected.then(|| (name, derivatives.first().map_or(&[][..], Vec::as_slice)))
}

pub struct Launch<'a> {
    job: &'a Job,
    function: Option<Function>,
    /// A precompiled gradient has a place for that of every input. These are the ones that are wanted.
    places: &'a [usize],
    config: Rc<ElementwiseConfig>,
    pub operands: Vec<Operand>,
}

impl<'a> Launch<'a> {
    /// `tensors` are the inputs and then the outputs. With `finish`, that function takes the place of the job's own.
    pub fn new<'t>(
        job: &'a Job,
        finish: Option<Function>,
        mut axes: Vec<LoopAxis>,
        tensors: impl Iterator<Item = (&'t Tensor, Role)>,
    ) -> Result<Self> {
        let operand = |(tensor, role): (&Tensor, Role)| {
            Ok(match role {
                Role::Absent => Operand::default(),
                _ if job.is_constant(tensor) => Operand {
                    constant: tensor.f_double_value(&[])?,
                    role: Role::Constant,
                    ..Default::default()
                },
                _ => Operand {
                    data: tensor.data_ptr(),
                    role,
                    is_wide: (tensor.f_kind()? != job.kind).into(),
                    ..Default::default()
                },
            })
        };
        let mut operands = tensors.map(operand).collect::<Result<Vec<_>>>()?;
        let roles: Vec<_> = operands.iter().map(|operand| operand.role).collect();
        let reduces = roles.contains(&Role::Reduced);
        axes.iter_mut().for_each(|axis| axis.is_reduced |= !reduces);
        let reduced_rank = axes.iter().filter(|axis| axis.is_reduced).count();
        check_rank(reduced_rank.max(axes.len() - reduced_rank))?;

        let (function, places) =
            finish.map(|function| (function, &[][..])).or_else(|| precompiled(job, reduces)).unzip();
        let is_aligned = axes.first().is_some_and(|fastest| {
            let mut moving = operands
                .iter()
                .zip(&fastest.strides)
                .filter(|&(operand, &stride)| operand.role == Role::Memory && stride != 0);
            moving.all(|(operand, _)| operand.data.addr() % 16 == 0)
        });
        let inputs = if finish.is_some() { 1 } else { job.inputs.len() };
        let config =
            choose(&ElementwiseProblem { kind: job.kind, function, axes, roles, inputs, is_aligned })?;
        let blocks = config.blocks();
        require!(
            blocks <= i32::MAX.into(),
            "x",
            "a size that one launch can take",
            format_args!("{blocks} blocks")
        );
        for (operand, strides) in operands.iter_mut().zip(&config.operands) {
            let Operand { data, constant, role, is_wide, .. } = *operand;
            *operand = Operand { data, constant, role, is_wide, ..*strides };
        }
        Ok(Self { job, function, places: places.unwrap_or_default(), config, operands })
    }

    pub fn splits(&self) -> i64 {
        self.config.splits
    }

    pub fn start(self, target: &Target) -> Result<()> {
        let Self { job, function, places, config, mut operands } = self;
        let mut tiling = config.tiling;
        tiling.scale = job.scale;
        let Some(function) = function else {
            record_launch(|| format!("NVRTC's kernel for `{}`", job.program.recipe.expression));
            if target.is_simulated != 0 {
                return Ok(());
            }
            let variant = Variant::new(&operands, job.reduction, config.vector > 1, config.small_rank());
            let module = cache::module(job, variant)?;
            let grid = Grid {
                blocks: [config.blocks() as u64, 1, 1],
                threads: [tiling.keepers * tiling.sharers, 1, 1],
                shared_bytes: 0,
            };
            // SAFETY: the kernel was generated for these operands, and the config made from their sizes and strides.
            unsafe { module.launch_with_struct(grid, &[words(&[tiling]), words(&operands)].concat()) }?;
            // Unloading waits for the GPU, which must not happen during a capture.
            if !module.is_captured() {
                cache::trim();
            }
            return Ok(());
        };
        if !places.is_empty() {
            let own = operands.split_off(job.inputs.len());
            let slot = |slot| {
                places.iter().position(|&place| place == slot).map_or_else(Operand::default, |i| own[i])
            };
            operands.extend((0..job.program.recipe.inputs).map(slot));
        }
        let params = PrecompiledParams {
            tiling: &raw const tiling,
            operands: operands.as_ptr(),
            blocks: config.blocks(),
            function,
            operand_count: operands.len() as i32,
            is_vectorized: (config.vector > 1).into(),
            only_first_moves: config.only_first_moves.into(),
        };
        // SAFETY: the config was made from the tensors' own sizes and strides, and for this function's operands.
        unsafe { params.launch(target) }
    }
}

/// For the two structs of a `Call`.
fn words<T: Copy>(values: &[T]) -> &[u64] {
    // SAFETY: both are `repr(C)`, aligned to eight bytes, and have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values) / 8) }
}
