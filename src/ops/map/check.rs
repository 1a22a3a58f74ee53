//! The check of broadcast inputs, and the jobs that run on them.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use crate::dispatch::{Args, Dim, Dims, sizes};
use crate::error::require;
use crate::expression::{Program, Reduction};
use crate::kernels::elementwise::Job;
use crate::tensor::broadcast::broadcast;
use crate::tensor::check::{self, Name};
use crate::tensor::layout::Layout;
use crate::{Error, Result};

/// A 0-d CPU tensor, which may have any floating type. To a shape rule, a traced one looks like Meta, or Mps in tch.
pub fn is_scalar(tensor: &Tensor) -> bool {
    tensor.dim() == 0 && matches!(tensor.device(), Device::Cpu | Device::Mps)
}

/// Inputs that broadcast against each other.
pub struct Broadcast<'a> {
    pub inputs: Vec<&'a Tensor>,
    /// The input that gives the results their device and, unless all are 0-d, their type.
    pub lead: &'a Tensor,
    pub kind: Kind,
    pub shape: Dims,
    /// How many of the first inputs are promoted to `kind`: none, unless they are all 0-d.
    promoted: usize,
}

impl<'a> Broadcast<'a> {
    /// Of all tensor arguments. From number `exact` on they may also have the accumulator's type.
    pub fn of(args: &'a Args, exact: usize) -> Result<Self> {
        let (names, inputs): (Vec<_>, Vec<_>) = args.named_tensors().unzip();
        let name = |index: usize| match names[index] {
            "inputs" => Name { one: "input", index: Some(index) },
            one => Name { one, index: None },
        };
        let own = &inputs[..exact.min(inputs.len())];
        let lead = own.iter().find(|input| !is_scalar(input)).or(own.first());
        let lead = *lead.ok_or_else(|| Error::argument("inputs", "a tensor", "none"))?;
        let promoted = if own.iter().all(|input| input.dim() == 0) { own.len() } else { 0 };
        let (mut kind, mut common) = (lead.f_kind()?, Dims::new());
        for (index, input) in inputs.iter().enumerate() {
            let own = check::floating(name(index), input)?;
            if index < promoted {
                if own != kind && kind != Kind::Double {
                    kind = check::accumulator(own);
                }
            } else if !is_scalar(input) && (index < exact || own != check::accumulator(kind)) {
                check::has_kind(name(index), input, kind)?;
            }
            let sizes = sizes(input)?;
            if index == 0 {
                common = sizes;
                continue;
            }
            common = broadcast(&common, &sizes)?.ok_or_else(|| {
                Error::argument(
                    name(index),
                    format_args!("a shape that broadcasts with {common:?}"),
                    format_args!("{sizes:?}"),
                )
            })?;
        }
        Ok(Self { inputs, lead, kind, shape: common, promoted })
    }

    /// The type in which an input takes part, if it is not a scalar.
    pub fn kind_of(&self, index: usize) -> Result<Kind> {
        Ok(if index < self.promoted { self.kind } else { self.inputs[index].f_kind()? })
    }

    /// That of the first input that has every axis in full, so that channels-last stays so.
    pub fn layout(&self) -> Result<Layout> {
        if let [only] = self.inputs[..] {
            return Layout::of(only);
        }
        for input in self.inputs.iter().filter(|input| input.dim() == self.shape.len() && input.dim() >= 3) {
            if crate::dispatch::same_shape(&sizes(input)?, &self.shape)? {
                return Layout::of(input);
            }
        }
        Ok(Layout::Contiguous)
    }

    pub fn axes(&self, args: &Args) -> Result<Vec<bool>> {
        named_axes(args, self.shape.len())
    }

    pub fn reduced_shape(&self, axes: &[bool], keepdim: bool) -> Vec<Dim> {
        let size = |(size, &reduced): (&Dim, &bool)| {
            if reduced { keepdim.then(|| 1.into()) } else { Some(size.clone()) }
        };
        self.shape.iter().zip(axes).filter_map(size).collect()
    }

    pub fn job(&self, program: Arc<Program>, outputs: &[Tensor]) -> Result<Job> {
        require!(
            self.inputs.len() == program.inputs,
            "inputs",
            "as many as the derivative has",
            self.inputs.len()
        );
        let converted = |(index, input): (usize, &&Tensor)| {
            let converts = index < self.promoted && !is_scalar(input);
            Ok(if converts { input.f_to_kind(self.kind)? } else { input.shallow_clone() })
        };
        Ok(Job {
            program,
            inputs: self.inputs.iter().enumerate().map(converted).collect::<Result<_>>()?,
            outputs: outputs.iter().map(Tensor::shallow_clone).collect(),
            shape: self.shape.iter().map(Dim::get).collect::<Result<_>>()?,
            kind: self.kind,
            reduction: Reduction::Sum,
            scale: 1.0,
        })
    }
}

/// Which of `count` axes the argument `dims` names. None or an empty list means all.
pub fn named_axes(args: &Args, count: usize) -> Result<Vec<bool>> {
    let dims = if args.has("dims")? { args.ints("dims")? } else { vec![] };
    // As in PyTorch, a 0-d tensor has the axis 0.
    let rank = count.max(1) as i64;
    let mut axes = vec![dims.is_empty(); rank as usize];
    for &axis in &dims {
        let is_new = (-rank..rank).contains(&axis)
            && !std::mem::replace(&mut axes[axis.rem_euclid(rank) as usize], true);
        require!(is_new, "dims", "different axes from -{rank} to below {rank}", format_args!("{dims:?}"));
    }
    axes.truncate(count);
    Ok(axes)
}

/// Gives [`Form::Scaled`](crate::expression::Form::Scaled) the factor of a mean over these axes.
pub fn averaging(job: Job, axes: &[bool]) -> Job {
    let count: f64 =
        job.shape.iter().zip(axes).filter(|&(_, &reduced)| reduced).map(|(&size, _)| size as f64).product();
    Job { scale: 1.0 / count, ..job }
}

/// A device's way to run a job that is not empty.
pub type Compute = fn(&Job) -> Result<()>;

pub fn run(mut job: Job, compute: Compute) -> Result<()> {
    if job.shape.contains(&0) || job.outputs.is_empty() {
        let value = if job.reduction == Reduction::Mean { f64::NAN } else { 0.0 };
        return Ok(job.outputs.iter_mut().try_for_each(|output| output.f_fill_(value).map(drop))?);
    }
    compute(&job)
}
