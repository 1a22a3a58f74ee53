//! Fused expressions. The arithmetic primitives are expressions too, whose kernels were compiled ahead of time.

pub(super) mod check;
mod cpu;
pub(super) mod derivative;
pub(crate) mod dtype;

use std::borrow::Borrow;

use check::{Broadcast, Compute, averaging, run};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty};
use crate::error::require;
use crate::expression::{Form, Recipe, Reduction};
use crate::kernels::elementwise::{self, Job};

fn list<T: Borrow<Tensor>>(tensors: &[T]) -> Value {
    Value::Tensors(tensors.iter().map(|tensor| tensor.borrow().shallow_clone()).collect())
}

/// Evaluates one expression over up to 8 broadcast inputs, named `a` to `h`, in one pass over memory.
/// Its derivatives of every order come from the expression, and store no intermediate tensor.
///
/// The language has numbers, `+ - * /`, unary minus, comparisons (0 or 1), parentheses, and
/// `abs sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid erf relu pow min max where clamp floor round sign
/// softplus silu gelu atan2`.
/// An expression has at most 4,096 characters and a nesting of 64.
///
/// On a GPU each new expression is compiled at its first call. Pass a value that changes as a 0-d CPU tensor,
/// which may have any floating type and needs no new kernel.
///
/// ```
/// use tch::Tensor;
/// let (x, slope) = (Tensor::from_slice(&[-2f32, 3.]), Tensor::from(0.5));
/// let y = tch_ops::f_map("where(a < 0, a * b, a)", &[x, slope])?;
/// assert_eq!(Vec::<f32>::try_from(y)?, [-1., 3.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_map<T: Borrow<Tensor>>(expression: &str, inputs: &[T]) -> Result<Tensor> {
    Map::call_one(&[expression.into(), list(inputs)])
}
panicking!(map<T: Borrow<Tensor>> = f_map(expression: &str, inputs: &[T]) -> Tensor);

/// [`f_map`], reduced over `dims` without being stored. `reduction` is `sum`, `mean`, `max` or `min`.
///
/// No `dims` means all axes. Ties share the gradient of a maximum or minimum evenly.
///
/// ```
/// use tch::Tensor;
/// let (y, target) = (Tensor::from_slice(&[1.0, 5.0]), Tensor::from_slice(&[2.0, 2.0]));
/// let loss = tch_ops::f_map_reduce("abs(a - b)", &[y, target], "mean", &[], false)?;
/// assert_eq!(loss.double_value(&[]), 2.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_map_reduce<T: Borrow<Tensor>>(
    expression: &str,
    inputs: &[T],
    reduction: &str,
    dims: &[i64],
    keepdim: bool,
) -> Result<Tensor> {
    MapReduce::call_one(&[expression.into(), list(inputs), reduction.into(), dims.into(), keepdim.into()])
}
panicking!(map_reduce<T: Borrow<Tensor>> = f_map_reduce(expression: &str, inputs: &[T], reduction: &str, dims: &[i64], keepdim: bool) -> Tensor);

/// An operator that is one expression of all its tensor arguments. If it reduces, it has `dims` and `keepdim`.
pub trait Expression: 'static {
    const SCHEMA: &str;
    const TENSORS: &[&str];

    fn expression(args: &Args) -> Result<&str>;

    fn reduction(_: &Args) -> Result<Option<&str>> {
        Ok(None)
    }

    /// A backward pass that needs no saved tensor, if there is one.
    const LINEAR: Option<fn(&mut Backward) -> Result<()>> = None;
}

fn evaluate<E: Expression>(args: &Args, outputs: &[Tensor], compute: Compute) -> Result<()> {
    let (inputs, reduction) =
        (Broadcast::of(args, usize::MAX)?, E::reduction(args)?.map(Reduction::named).transpose()?);
    let form = if reduction == Some(Reduction::Mean) { Form::Scaled } else { Form::Plain };
    let program = Recipe::new(E::expression(args)?, inputs.inputs.len(), form).program()?;
    let Some(reduction) = reduction else { return run(inputs.job(program, outputs)?, compute) };
    let axes = inputs.axes(args)?;
    let output = with_kept_axes(&outputs[0], &axes, args.bool("keepdim")?)?;
    run(averaging(Job { reduction, ..inputs.job(program, &[output])? }, &axes), compute)
}

impl<E: Expression> Operator for E {
    const SCHEMA: &str = <E as Expression>::SCHEMA;
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        E::TENSORS
            .iter()
            .filter(|&&name| name != "inputs")
            .try_for_each(|name| args.tensor(name).map(drop))?;
        let inputs = Broadcast::of(args, usize::MAX)?;
        // Only a caller's own expression can be malformed.
        if E::TENSORS == ["inputs"] {
            Recipe::new(E::expression(args)?, inputs.inputs.len(), Form::Plain).program()?;
        }
        let Some(reduction) = E::reduction(args)?.map(Reduction::named).transpose()? else {
            return Ok(vec![inputs.layout()?.empty(inputs.lead, &inputs.shape, inputs.kind)?]);
        };
        let axes = inputs.axes(args)?;
        for (axis, size) in
            inputs.shape.iter().enumerate().filter(|&(axis, _)| axes[axis] && reduction.selects())
        {
            require!(
                !size.equals(0)?,
                "dims",
                "axes that have a value to select",
                format_args!("the empty axis {axis}")
            );
        }
        Ok(vec![empty(inputs.lead, &inputs.reduced_shape(&axes, args.bool("keepdim")?), inputs.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        evaluate::<E>(args, outputs, cpu::run)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        evaluate::<E>(args, outputs, elementwise::run)
    }

    fn saves(args: &Args) -> Result<Saves> {
        let saves = E::TENSORS
            .iter()
            .filter(|_| E::LINEAR.is_none())
            .fold(Saves::nothing(), |saves, name| saves.argument(name));
        Ok(if matches!(E::reduction(args)?, Some("max" | "min")) { saves.output(0) } else { saves })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        if let Some(backward) = E::LINEAR {
            return backward(pass);
        }
        let needed =
            E::TENSORS.iter().map(|name| pass.needs_each(name)).collect::<Result<Vec<_>>>()?.concat();
        let mut gradients =
            derivative::first(pass, E::expression(pass.args())?, E::reduction(pass.args())?, &needed)?
                .into_iter();
        for name in E::TENSORS {
            let count = pass.needs_each(name)?.len();
            pass.set_each(name, gradients.by_ref().take(count).collect())?;
        }
        Ok(())
    }
}

/// A reduction's result, or its gradient, as `keepdim` would shape it.
pub(super) fn with_kept_axes(tensor: &Tensor, axes: &[bool], keepdim: bool) -> Result<Tensor> {
    let mut missing = (0..axes.len()).filter(|&axis| axes[axis] && !keepdim);
    Ok(missing.try_fold(tensor.shallow_clone(), |tensor, axis| tensor.f_unsqueeze(axis as i64))?)
}

pub struct Map;

impl Expression for Map {
    const SCHEMA: &str = "tch_ops::map(str expression, Tensor[] inputs) -> Tensor";
    const TENSORS: &[&str] = &["inputs"];

    fn expression(args: &Args) -> Result<&str> {
        args.str("expression")
    }
}

pub struct MapReduce;

impl Expression for MapReduce {
    const SCHEMA: &str = "tch_ops::map_reduce(str expression, Tensor[] inputs, str reduction, int[]? dims=None, \
                          bool keepdim=False) -> Tensor";
    const TENSORS: &[&str] = &["inputs"];

    fn expression(args: &Args) -> Result<&str> {
        args.str("expression")
    }

    fn reduction(args: &Args) -> Result<Option<&str>> {
        args.str("reduction").map(Some)
    }
}
