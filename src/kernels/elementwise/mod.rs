//! Expressions and reductions: one pass over the data if the outputs allow it, and small launches that finish the
//! reductions.

mod cache;
mod codegen;
mod config;
mod formula;
mod launch;

use std::sync::Arc;

pub use config::{check_rank, padded};
use launch::Launch;
use tch::{Kind, Tensor};

use super::target::{Target, scratch};
use crate::Result;
use crate::error::require;
use crate::expression::{Form, Program, Recipe, Reduction};
use crate::sys::abi::elementwise::{Function, Role};
use crate::tensor::broadcast::{LoopAxis, broadcast_strides, merged_axes, reduced_axes};
use crate::tensor::check::accumulator;

/// Inputs and outputs all broadcast to `shape`, which is not empty. An output is reduced over the axes that it lacks.
pub struct Job {
    pub program: Arc<Program>,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub shape: Vec<i64>,
    pub kind: Kind,
    pub reduction: Reduction,
    pub scale: f64,
}

impl Job {
    /// Whether it is a 0-d CPU tensor, whose value the kernel gets as an argument.
    fn is_constant(&self, tensor: &Tensor) -> bool {
        tensor.dim() == 0 && tensor.device() != self.outputs[0].device()
    }
}

/// Writes a built-in expression of one input into `output`, summed over the axes that this lacks.
pub fn apply(expression: &str, input: &Tensor, output: &Tensor) -> Result<()> {
    let (inputs, outputs) = (vec![input.shallow_clone()], vec![output.shallow_clone()]);
    let (program, kind) = (Recipe::new(expression, 1, Form::Plain).program()?, input.f_kind()?);
    run(&Job { program, inputs, outputs, shape: input.size(), kind, reduction: Reduction::Sum, scale: 1.0 })
}

/// One pass over `shape`, in which the outputs with the role `Reduced` are reduced over the axes `reduced`.
struct Pass<'a> {
    job: &'a Job,
    shape: &'a [i64],
    inputs: &'a [Tensor],
    outputs: Vec<(&'a Tensor, Role)>,
    reduced: &'a [bool],
}

impl Pass<'_> {
    /// What it leaves unfinished in an output goes to a wide tensor, which a further pass then reduces.
    fn run(&self, function: Option<Function>, target: &Target) -> Result<()> {
        let (job, rank, inputs) = (self.job, self.shape.len(), self.inputs.len());
        let all =
            || self.inputs.iter().map(|input| (input, Role::Memory)).chain(self.outputs.iter().copied());
        let mut strides: Vec<_> = all()
            .map(
                |(tensor, role)| {
                    if role == Role::Absent { vec![0; rank] } else { broadcast_strides(tensor, rank) }
                },
            )
            .collect();
        // The largest operand decides the order of the axes; among equals, an output.
        let extent = |own: &Vec<i64>| {
            own.iter()
                .zip(self.shape)
                .map(|(&stride, &size)| if stride == 0 { 1 } else { size })
                .product::<i64>()
        };
        let lead = (0..strides.len())
            .max_by_key(|&i| (extent(&strides[i]), i >= inputs, usize::MAX - i))
            .unwrap_or(0);

        // Partial results lie in the order of the lead, so they keep no axes from merging.
        let kept: Vec<_> = self
            .shape
            .iter()
            .zip(self.reduced)
            .map(|(&size, &reduced)| if reduced { 1 } else { size })
            .collect();
        let (count, mut order) = (kept.iter().product::<i64>(), (0..rank).rev().collect::<Vec<_>>());
        order.sort_by_key(|&axis| (strides[lead][axis] == 0, strides[lead][axis]));
        let mut dense = vec![0; rank];
        order.iter().filter(|&&axis| kept[axis] > 1).fold(1, |stride, &axis| {
            dense[axis] = stride;
            stride * kept[axis]
        });
        let reduced_outputs = || (0..self.outputs.len()).filter(|&o| self.outputs[o].1 == Role::Reduced);
        let is_whole = |o: usize| self.outputs[o].0.numel() as i64 == count;
        reduced_outputs().filter(|&o| !is_whole(o)).for_each(|o| strides[inputs + o] = dense.clone());
        let axes = merged_axes(self.shape, self.reduced, &strides, lead);
        let mut launch = Launch::new(job, function, axes, all())?;
        let (splits, mut unfinished) = (launch.splits(), vec![]);
        for o in reduced_outputs().filter(|&o| splits > 1 || !is_whole(o)) {
            let output = self.outputs[o].0;
            let (sizes, steps) =
                ([&[splits], &kept[..]].concat(), [&[count], &strides[inputs + o][..]].concat());
            let extent = sizes.iter().zip(&steps).map(|(size, step)| (size - 1) * step).sum::<i64>() + 1;
            let partials =
                scratch(output, &[extent], accumulator(job.kind))?.f_as_strided(sizes, steps, 0)?;
            let own = &mut launch.operands[inputs + o];
            (own.data, own.split, own.is_wide) = (partials.data_ptr(), count, 1);
            unfinished.push((partials, output));
        }
        launch.start(target)?;
        unfinished.into_iter().try_for_each(|(partials, output)| finish(job, partials, output, target))
    }
}

fn finish(job: &Job, partials: Tensor, output: &Tensor, target: &Target) -> Result<()> {
    let shape = partials.size();
    let reduced = reduced_axes(&shape, output);
    let function = match job.reduction {
        Reduction::Sum | Reduction::Mean => Function::FinishSum,
        Reduction::Max => Function::FinishMax,
        Reduction::Min => Function::FinishMin,
    };
    Pass {
        job,
        shape: &shape,
        inputs: &[partials],
        outputs: vec![(output, Role::Reduced)],
        reduced: &reduced,
    }
    .run(Some(function), target)
}

/// Groups the reduced outputs into passes. Outputs share one if the axes that they all lack shrink the data enough,
/// and leave partial results no larger than the tensors.
fn groups(job: &Job, axes: &[Option<Vec<bool>>]) -> Vec<(Vec<bool>, Vec<usize>)> {
    let mut groups: Vec<(Vec<bool>, Vec<usize>)> = vec![];
    let most_kept = job.inputs.iter().map(Tensor::numel).fold(1 << 20, usize::max) as i64;
    for (index, own) in axes.iter().enumerate().filter_map(|(index, own)| Some((index, own.as_ref()?))) {
        let shared = |other: &[bool]| other.iter().zip(own).map(|(a, b)| a & b).collect::<Vec<_>>();
        let shrinks = |axes: Vec<bool>| {
            let count = |reduced: bool| -> i64 {
                job.shape.iter().zip(&axes).filter(|axis| *axis.1 == reduced).map(|axis| axis.0).product()
            };
            count(true) >= 32 && count(false) <= most_kept
        };
        match groups.iter_mut().find(|(other, _)| other == own || shrinks(shared(other))) {
            Some(group) => *group = (shared(&group.0), [&group.1[..], &[index]].concat()),
            None => groups.push((own.clone(), vec![index])),
        }
    }
    if groups.is_empty() { vec![(vec![false; job.shape.len()], vec![])] } else { groups }
}

pub fn run(job: &Job) -> Result<()> {
    const MOST_OPERANDS: usize = 64;
    let count = job.inputs.len() + job.outputs.len();
    require!(count <= MOST_OPERANDS, "inputs", "a derivative of at most {MOST_OPERANDS} tensors", count);
    let (target, counts) =
        (Target::with_kind(&job.outputs[0], job.kind)?, job.program.recipe.form == Form::Ties);
    let is_plain =
        |tensor: &Tensor| tensor.is_contiguous() && tensor.kind() == job.kind && !job.is_constant(tensor);
    let (all, size) = (|| job.inputs.iter().chain(&job.outputs), job.shape.iter().product::<i64>());
    // The commonest call is one run of memory, and on small tensors sorting its axes would be most of its cost.
    if !counts && all().all(|tensor| tensor.numel() as i64 == size && is_plain(tensor)) {
        let axes = vec![LoopAxis { size, is_reduced: false, strides: vec![1; count] }];
        return Launch::new(job, None, axes, all().map(|tensor| (tensor, Role::Memory)))?.start(&target);
    }

    let is_reduced =
        |output: &Tensor, axes: &[bool]| axes.contains(&true) || output.kind() != job.kind || counts;
    let axes: Vec<_> = job
        .outputs
        .iter()
        .map(|output| Some(reduced_axes(&job.shape, output)).filter(|axes| is_reduced(output, axes)))
        .collect();
    for (pass, (reduced, members)) in groups(job, &axes).iter().enumerate() {
        let role = |index: usize| match &axes[index] {
            None if pass == 0 => Role::Memory,
            _ if members.contains(&index) => Role::Reduced,
            _ => Role::Absent,
        };
        let outputs = job.outputs.iter().enumerate().map(|(index, output)| (output, role(index))).collect();
        Pass { job, shape: &job.shape, inputs: &job.inputs, outputs, reduced }.run(None, &target)?;
    }
    Ok(())
}
