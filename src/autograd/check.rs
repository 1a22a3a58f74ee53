//! Compares backward passes with finite differences.

use std::borrow::Borrow;

use tch::{Device, Kind, Tensor};

use super::{Retain, grad};
use crate::error::require;
use crate::{Error, Result};

/// The step and the bounds of [`gradcheck`]. The defaults are PyTorch's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// The step of the central difference.
    pub step: f64,
    /// A derivative may be off by `absolute + relative * |numerical|`.
    pub absolute: f64,
    /// See `absolute`.
    pub relative: f64,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { step: 1e-6, absolute: 1e-5, relative: 1e-3 }
    }
}

type Checked<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_flatten(0, -1)?.try_into()?)
}

fn position(mut flat: usize, tensor: &Tensor) -> Vec<usize> {
    let mut index = vec![0; tensor.dim()];
    for (index, size) in index.iter_mut().zip(tensor.size()).rev() {
        (*index, flat) = (flat % size as usize, flat / size as usize);
    }
    index
}

/// Contiguous copies, so that a step changes one element and never the caller's tensors.
fn leaves<T: Borrow<Tensor>>(inputs: &[T]) -> Result<Vec<Tensor>> {
    let leaf = |(index, input): (usize, &T)| {
        let input = input.borrow();
        let kind = input.f_kind()?;
        let name = format!("inputs[{index}]");
        require!(
            !input.requires_grad() || kind == Kind::Double,
            name,
            "Double, as it requires a gradient",
            format_args!("{kind:?}")
        );
        let mut copy = Tensor::f_empty(input.size(), (kind, input.device()))?;
        copy.f_copy_(&input.f_detach()?)?;
        Ok(copy.f_set_requires_grad(input.requires_grad())?)
    };
    let leaves: Vec<_> = inputs.iter().enumerate().map(leaf).collect::<Result<_>>()?;
    require!(leaves.iter().any(Tensor::requires_grad), "inputs", "a tensor that requires a gradient", "none");
    Ok(leaves)
}

/// For each element of `output`, the gradient of each input.
fn jacobian(output: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Vec<Vec<f64>>>> {
    let row = |element| {
        let mut grads: Vec<Option<Tensor>> = inputs.iter().map(|_| None).collect();
        if output.requires_grad() {
            let one_hot = Tensor::f_zeros([output.numel() as i64], (output.f_kind()?, output.device()))?;
            let _ = one_hot.f_get(element as i64)?.f_fill_(1.0)?;
            grads = grad(&[output], &[one_hot.f_view(&output.size()[..])?], inputs, Retain::Graph)?;
        }
        let dense = |(grad, input): (&Option<_>, &&Tensor)| {
            grad.as_ref().map_or(Ok(vec![0.0; input.numel()]), values)
        };
        grads.iter().zip(inputs).map(dense).collect()
    };
    (0..output.numel()).map(row).collect()
}

/// `every_output` also checks outputs that carry no gradient, which must then be constant.
fn compare(function: Checked, inputs: &[Tensor], tolerance: Tolerance, every_output: bool) -> Result<()> {
    let (numbers, varied): (Vec<_>, Vec<_>) =
        inputs.iter().enumerate().filter(|(_, t)| t.requires_grad()).unzip();
    let outputs = function(inputs)?;
    let checked: Vec<_> =
        (0..outputs.len()).filter(|&o| every_output || outputs[o].requires_grad()).collect();
    if checked.is_empty() {
        return Err(Error::new("no output requires a gradient"));
    }
    let jacobians: Vec<_> = checked.iter().map(|&o| jacobian(&outputs[o], &varied)).collect::<Result<_>>()?;

    for (which, input) in varied.iter().enumerate() {
        for (element, centre) in values(input)?.into_iter().enumerate() {
            let mut cell = input.f_detach()?.f_view([-1])?.f_get(element as i64)?;
            let mut evaluate = |step: f64| -> Result<Vec<Vec<f64>>> {
                let _ = cell.f_fill_(centre + step)?;
                let result = function(inputs)?.iter().map(values).collect();
                let _ = cell.f_fill_(centre)?;
                result
            };
            let (above, below) = (evaluate(tolerance.step)?, evaluate(-tolerance.step)?);
            for (&o, rows) in checked.iter().zip(&jacobians) {
                for (row, analytical) in rows.iter().map(|row| row[which][element]).enumerate() {
                    let numerical = (above[o][row] - below[o][row]) / (2.0 * tolerance.step);
                    let agrees = (analytical - numerical).abs()
                        <= tolerance.absolute + tolerance.relative * numerical.abs();
                    if !agrees {
                        return Err(Error::new(format_args!(
                            "the derivative of output {o} at {:?} by input {} at {:?} is {analytical} by \
                             the backward pass, but {numerical} by finite differences",
                            position(row, &outputs[o]),
                            numbers[which],
                            position(element, input),
                        )));
                    }
                }
            }
        }
    }
    Ok(())
}

/// Checks every derivative of `function` by the inputs that require a gradient, which must be `Double`.
/// The error names the input and the element that disagree.
///
/// It runs one backward pass per output element and two forward passes per input element: keep both small.
///
/// ```
/// use tch_ops::autograd::{Tolerance, gradcheck};
/// let x = tch::Tensor::from_slice(&[0.5, 2.0]).set_requires_grad(true);
/// gradcheck(|t| Ok(vec![t[0].sin()]), &[&x], Tolerance::default())?;
/// assert!(gradcheck(|t| Ok(vec![&t[0] * t[0].detach()]), &[&x], Tolerance::default()).is_err());
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn gradcheck<T: Borrow<Tensor>>(
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[T],
    tolerance: Tolerance,
) -> Result<()> {
    leaves(inputs)
        .and_then(|inputs| compare(&function, &inputs, tolerance, false))
        .map_err(|e| e.within("gradcheck"))
}

/// [`gradcheck`] of the backward pass, and so of the second derivatives.
///
/// In the error, output `i` is the gradient of input `i`, and the inputs go on with the gradients of the
/// differentiable outputs.
pub fn gradgradcheck<T: Borrow<Tensor>>(
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[T],
    tolerance: Tolerance,
) -> Result<()> {
    let count = inputs.len();
    let differentiable = |inputs: &[Tensor]| -> Result<Vec<Tensor>> {
        let outputs: Vec<_> = function(inputs)?.into_iter().filter(Tensor::requires_grad).collect();
        if outputs.is_empty() { Err(Error::new("no output requires a gradient")) } else { Ok(outputs) }
    };
    let backward = |all: &[Tensor]| {
        let (inputs, grads) = all.split_at(count);
        let varied: Vec<_> = inputs.iter().filter(|input| input.requires_grad()).collect();
        let mut results = grad(&differentiable(inputs)?, grads, &varied, Retain::HigherOrder)?.into_iter();
        let dense = |input: &Tensor| match input.requires_grad().then(|| results.next()) {
            Some(Some(Some(result))) => Ok(result),
            _ => Ok(input.f_zeros_like()?),
        };
        inputs.iter().map(dense).collect()
    };
    let check = || {
        let mut all = leaves(inputs)?;
        for output in differentiable(&all)? {
            // Irregular but fixed, so that a check repeats and leaves the random generator alone.
            let ramp = Tensor::f_arange(output.numel() as i64, (Kind::Double, output.device()))?;
            let grad = (ramp * 2.4 + all.len() as f64).f_sin()?.f_view(&output.size()[..])?;
            all.push(grad.f_set_requires_grad(true)?);
        }
        compare(&backward, &all, tolerance, true)
    };
    check().map_err(|error| error.within("gradgradcheck"))
}
