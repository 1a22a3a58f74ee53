//! Runs a job on the GPU: one pass over the data if its outputs allow it, and small launches that finish reductions.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, PoisonError};

use tch::{Device, Kind, Tensor};

use super::codegen::Variant;
use super::job::{Job, reduced_axes};
use super::launch::{Axis, Launch, Operand, Role, broadcast_strides, merged_axes};
use super::program::{Form, Recipe, Reduction};
use crate::Result;
use crate::cuda::launch::{Target, kernel};
use crate::cuda::{Grid, Kernel};
use crate::ops::check::accumulator;

#[repr(C)]
struct Params {
    call: *const u64,
    call_bytes: usize,
    function: *const c_char,
    blocks: i64,
    threads: u32,
    has_packs: i32,
}
kernel!(elementwise, Params);

/// The function of `csrc/ops/primitives/arithmetic.cu` that serves a job, and the inputs whose gradients it gives.
fn precompiled(job: &Job, reduces: bool) -> Option<(&'static CStr, &[usize])> {
    let Recipe { expression, inputs, form, derivatives } = &job.program.recipe;
    let is_wide = |index: usize| job.inputs[index].device().is_cuda() && job.inputs[index].kind() != job.kind;
    let gradient = match derivatives.len() {
        0 => false,
        1 => true,
        _ => return None,
    };
    let name = match (expression.as_str(), inputs, form, gradient, reduces.then_some(job.reduction)) {
        ("a", 1, Form::Plain, false, None) => c"copy",
        ("a", 1, Form::Plain, false, Some(Reduction::Sum)) => c"sum",
        ("a", 1, Form::Plain, false, Some(Reduction::Max)) => c"amax",
        ("a", 1, Form::Ties, false, Some(Reduction::Sum)) => c"amax_ties",
        ("a", 1, Form::Selected, true, None) if derivatives[0] == [0] => c"amax_gradient",
        ("relu(a)", 1, Form::Plain, _, None) => [c"relu", c"relu_gradient"][usize::from(gradient)],
        ("log(a)", 1, Form::Plain, _, None) => [c"log", c"log_gradient"][usize::from(gradient)],
        ("exp(a)", 1, Form::Plain, _, None) => [c"exp", c"exp_gradient"][usize::from(gradient)],
        ("a + b", 2, Form::Plain, false, None) => c"add",
        ("a - b", 2, Form::Plain, false, None) => c"sub",
        ("a * b", 2, Form::Plain, false, None) => c"mul",
        ("a * b", 2, Form::Plain, true, _) => c"mul_gradient",
        ("pow(a, b)", 2, Form::Plain, false, None) => c"pow",
        ("pow(a, b)", 2, Form::Plain, true, _) => c"pow_gradient",
        _ => return None,
    };
    let wide_as_expected = (0..job.inputs.len()).all(|index| {
        is_wide(index) == (*form == Form::Selected && index == 2 && job.kind != accumulator(job.kind))
    });
    wide_as_expected.then(|| (name, derivatives.first().map_or(&[][..], Vec::as_slice)))
}

fn compiled(job: &Job, variant: Variant) -> Result<Kernel> {
    type Key = (Recipe, Variant, Kind, Device);
    static KERNELS: LazyLock<Mutex<HashMap<Key, Kernel>>> = LazyLock::new(Mutex::default);
    let kernels = || KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (job.program.recipe.clone(), variant, job.kind, job.outputs[0].device());
    if let Some(&kernel) = kernels().get(&key) {
        return Ok(kernel);
    }
    let kernel = key.1.source(&job.program, job.kind).compile(key.3)?;
    kernels().insert(key, kernel);
    Ok(kernel)
}

fn launch_precompiled(function: &CStr, launch: &Launch, target: &Target) -> Result<()> {
    let call = launch.call();
    let params = Params {
        call: call.as_ptr(),
        call_bytes: size_of_val(&call[..]),
        function: function.as_ptr(),
        blocks: launch.blocks(),
        threads: launch.threads(),
        has_packs: launch.has_packs.into(),
    };
    // SAFETY: the launch was planned from its tensors' own sizes and strides, and for this function's operands.
    unsafe { params.launch(target) }
}

fn operand(tensor: &Tensor, role: Role, kind: Kind) -> Result<Operand> {
    Ok(match role {
        Role::Absent => Operand::default(),
        _ if tensor.device().is_cuda() => Operand {
            data: tensor.data_ptr(),
            role,
            is_wide: (tensor.f_kind()? != kind).into(),
            ..Default::default()
        },
        _ => Operand { constant: tensor.f_double_value(&[])?, role: Role::Constant, ..Default::default() },
    })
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
    /// `start` launches it. What it leaves unfinished in an output goes to a wide tensor, which is then reduced.
    fn run(&self, pack: i64, start: &dyn Fn(Launch) -> Result<()>) -> Result<()> {
        let (job, rank, inputs) = (self.job, self.shape.len(), self.inputs.len());
        let all =
            || self.inputs.iter().map(|input| (input, Role::Memory)).chain(self.outputs.iter().copied());
        let operands =
            all().map(|(tensor, role)| operand(tensor, role, job.kind)).collect::<Result<Vec<_>>>()?;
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
        let mut launch = Launch::new(axes, operands, inputs, pack, job.scale)?;
        let (parts, mut unfinished) = (launch.parts, vec![]);
        for o in reduced_outputs().filter(|&o| parts > 1 || !is_whole(o)) {
            let output = self.outputs[o].0;
            let (sizes, steps) =
                ([&[parts], &kept[..]].concat(), [&[count], &strides[inputs + o][..]].concat());
            let partials = Tensor::f_empty_strided(sizes, steps, (accumulator(job.kind), output.device()))?;
            let own = &mut launch.operands[inputs + o];
            (own.data, own.part, own.is_wide) = (partials.data_ptr(), count, 1);
            unfinished.push((partials, output));
        }
        start(launch)?;
        unfinished.into_iter().try_for_each(|(partials, output)| finish(job, partials, output))
    }
}

fn finish(job: &Job, partials: Tensor, output: &Tensor) -> Result<()> {
    let shape = partials.size();
    let reduced = reduced_axes(&shape, output);
    let function = match job.reduction {
        Reduction::Sum | Reduction::Mean => c"finish_sum",
        Reduction::Max => c"finish_max",
        Reduction::Min => c"finish_min",
    };
    let target = Target::with_kind(output, job.kind)?;
    let pass = Pass {
        job,
        shape: &shape,
        inputs: &[partials],
        outputs: vec![(output, Role::Reduced)],
        reduced: &reduced,
    };
    pass.run(1, &|launch| launch_precompiled(function, &launch, &target))
}

/// Groups the reduced outputs into passes. Outputs share one if the axes that they all lack shrink the data enough.
fn groups(job: &Job, axes: &[Option<Vec<bool>>]) -> Vec<(Vec<bool>, Vec<usize>)> {
    let mut groups: Vec<(Vec<bool>, Vec<usize>)> = vec![];
    for (index, own) in axes.iter().enumerate().filter_map(|(index, own)| Some((index, own.as_ref()?))) {
        let shared = |other: &[bool]| other.iter().zip(own).map(|(a, b)| a & b).collect::<Vec<_>>();
        let shrinks = |axes: Vec<bool>| {
            job.shape.iter().zip(axes).map(|(&size, reduced)| if reduced { size } else { 1 }).product::<i64>()
                >= 32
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
    crate::error::require!(
        count <= MOST_OPERANDS,
        "inputs",
        "a derivative of at most {MOST_OPERANDS} tensors",
        count
    );
    let pack = if job.kind == Kind::Double { 1 } else { 16 / job.kind.elt_size_in_bytes() as i64 };
    let (target, counts) =
        (Target::with_kind(&job.outputs[0], job.kind)?, job.program.recipe.form == Form::Ties);
    let is_plain =
        |tensor: &Tensor| tensor.is_contiguous() && tensor.kind() == job.kind && tensor.device().is_cuda();
    let (all, size) = (|| job.inputs.iter().chain(&job.outputs), job.shape.iter().product::<i64>());
    // The commonest call is one run of memory, and on small tensors planning would be most of its cost.
    if !counts && all().all(|tensor| tensor.numel() as i64 == size && is_plain(tensor)) {
        let operands =
            all().map(|tensor| Operand { data: tensor.data_ptr(), role: Role::Memory, ..Default::default() });
        let axes = vec![Axis { size, is_reduced: false, strides: vec![1; count] }];
        return start(
            job,
            Launch::new(axes, operands.collect(), job.inputs.len(), pack, job.scale)?,
            &target,
        );
    }

    let is_reduced =
        |output: &Tensor, axes: &[bool]| axes.contains(&true) || output.kind() != job.kind || counts;
    let axes: Vec<_> = job
        .outputs
        .iter()
        .map(|output| Some(reduced_axes(&job.shape, output)).filter(|axes| is_reduced(output, axes)))
        .collect();
    for (turn, (reduced, members)) in groups(job, &axes).iter().enumerate() {
        let role = |index: usize| match &axes[index] {
            None if turn == 0 => Role::Memory,
            _ if members.contains(&index) => Role::Reduced,
            _ => Role::Absent,
        };
        let outputs = job.outputs.iter().enumerate().map(|(index, output)| (output, role(index))).collect();
        Pass { job, shape: &job.shape, inputs: &job.inputs, outputs, reduced }
            .run(pack, &|launch| start(job, launch, &target))?;
    }
    Ok(())
}

/// Launches the job's own function, which is compiled now if it was not ahead of time.
fn start(job: &Job, mut launch: Launch, target: &Target) -> Result<()> {
    if let Some((function, places)) =
        precompiled(job, launch.operands.iter().any(|operand| operand.role == Role::Reduced))
    {
        // A precompiled gradient has a place for that of every input.
        if !job.program.recipe.derivatives.is_empty() {
            let own = launch.operands.split_off(job.inputs.len());
            let slot = |slot| {
                places.iter().position(|&place| place == slot).map_or_else(Operand::default, |i| own[i])
            };
            launch.operands.extend((0..job.program.recipe.inputs).map(slot));
        }
        return launch_precompiled(function, &launch, target);
    }
    let kernel =
        compiled(job, Variant::new(&launch.operands, job.reduction, launch.has_packs, launch.small_rank()))?;
    let grid =
        Grid { blocks: [launch.blocks() as u64, 1, 1], threads: [launch.threads(), 1, 1], shared_bytes: 0 };
    // SAFETY: the kernel was generated for these operands, and planned from their sizes and strides.
    unsafe { kernel.launch_with_struct(grid, &launch.call()) }
}
