//! The check of broadcast inputs, and one run of a program on them.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::program::{Form, Program, Recipe, Reduction};
use super::{cpu, cuda};
use crate::dispatch::{Args, Dim, Dims, sizes};
use crate::error::require;
use crate::ops::check::{self, Name};
use crate::ops::layout::Layout;
use crate::{Error, Result};

/// A 0-d CPU tensor, which may have any floating type. To a shape rule, a traced one looks like Meta, or Mps in tch.
pub fn is_scalar(tensor: &Tensor) -> bool {
    tensor.dim() == 0 && matches!(tensor.device(), Device::Cpu | Device::Mps)
}

/// Inputs that broadcast against each other.
pub struct Broadcast<'a> {
    pub inputs: Vec<&'a Tensor>,
    /// The input that gives the results their type and device.
    pub lead: &'a Tensor,
    pub kind: Kind,
    pub shape: Dims,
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
        let (kind, mut common) = (lead.f_kind()?, Dims::new());
        for (index, input) in inputs.iter().enumerate() {
            let own = check::floating(name(index), input)?;
            if !is_scalar(input) && (index < exact || own != check::accumulator(kind)) {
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
        Ok(Self { inputs, lead, kind, shape: common })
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
        Ok(Job {
            program,
            inputs: self.inputs.iter().map(|input| input.shallow_clone()).collect(),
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

/// Aligned at the last axis; `None` if they do not fit.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Option<Dims>> {
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut common = Dims::from(longer);
    for (size, other) in common.iter_mut().rev().zip(shorter.iter().rev()) {
        if size.equals(1)? {
            *size = other.clone();
        } else if !other.equals(1)? && !size.equals(other)? {
            return Ok(None);
        }
    }
    Ok(Some(common))
}

/// The axes of `shape` that `output` lacks.
pub fn reduced_axes(shape: &[i64], output: &Tensor) -> Vec<bool> {
    let sizes = output.size();
    let sizes = std::iter::repeat_n(&1, shape.len() - sizes.len()).chain(&sizes);
    sizes.zip(shape).map(|(own, full)| own != full).collect()
}

/// Writes a built-in expression of one input into `output`, summed over the axes that this lacks.
pub fn apply_builtin(expression: &str, input: &Tensor, output: &Tensor) -> Result<()> {
    let (inputs, outputs) = (vec![input.shallow_clone()], vec![output.shallow_clone()]);
    let (program, kind) = (Recipe::new(expression, 1, Form::Plain).program()?, input.f_kind()?);
    Job { program, inputs, outputs, shape: input.size(), kind, reduction: Reduction::Sum, scale: 1.0 }.run()
}

/// Inputs and outputs all broadcast to `shape`. An output is reduced over the axes that it lacks.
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
    /// Gives [`Form::Scaled`](super::program::Form::Scaled) the factor of a mean over these axes.
    pub fn averaging(self, axes: &[bool]) -> Self {
        let count: f64 = self
            .shape
            .iter()
            .zip(axes)
            .filter(|&(_, &reduced)| reduced)
            .map(|(&size, _)| size as f64)
            .product();
        Self { scale: 1.0 / count, ..self }
    }

    pub fn run(mut self) -> Result<()> {
        if self.shape.contains(&0) {
            let value = if self.reduction == Reduction::Mean { f64::NAN } else { 0.0 };
            return Ok(self.outputs.iter_mut().try_for_each(|output| output.f_fill_(value).map(drop))?);
        }
        match self.outputs.first() {
            Some(output) if output.device().is_cuda() => cuda::run(&self),
            _ => cpu::run(&self),
        }
    }
}
