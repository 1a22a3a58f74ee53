//! Operators that only move elements.

use tch::Tensor;

use crate::dispatch::{Args, Backward, Dim, Handle, Operator, Saves, empty};
use crate::error::require;
use crate::kernels::copy::{self, copy};
use crate::ops::{Builtin, panicking};
use crate::tensor::check;
use crate::{Error, Result};

/// The same elements in another shape: a view where one exists, else a copy. One size may be -1.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]);
/// let y = tch_ops::f_reshape(&x, &[-1, 2])?;
/// assert_eq!((y.size(), y.data_ptr()), (vec![2, 2], x.data_ptr()));
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_reshape(x: &Tensor, shape: &[i64]) -> Result<Tensor> {
    Reshape::call_one(&[x.into(), shape.into()])
}
panicking!(reshape = f_reshape(x: &Tensor, shape: &[i64]) -> Tensor);

/// A contiguous copy whose axis `i` is axis `order[i]` of `x`.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([2, 2]);
/// assert_eq!(Vec::<f64>::try_from(tch_ops::f_permute(&x, &[1, 0])?.view(-1))?, [1., 3., 2., 4.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_permute(x: &Tensor, order: &[i64]) -> Result<Tensor> {
    Permute::call_one(&[x.into(), order.into()])
}
panicking!(permute = f_permute(x: &Tensor, order: &[i64]) -> Tensor);

/// `y[i] = x[i + starts]` on every axis, up to `stops`, and 0 outside `x`: a negative start pads.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0]);
/// assert_eq!(Vec::<f64>::try_from(tch_ops::f_slice(&x, &[-1], &[2])?)?, [0., 1., 2.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_slice(x: &Tensor, starts: &[i64], stops: &[i64]) -> Result<Tensor> {
    Slice::call_one(&[x.into(), starts.into(), stops.into()])
}
panicking!(slice = f_slice(x: &Tensor, starts: &[i64], stops: &[i64]) -> Tensor);

/// Composite, because `torch.compile` refuses kernels whose result may alias.
pub struct Reshape;

impl Operator for Reshape {
    const SCHEMA: &str = "tch_ops::reshape(Tensor(a) x, SymInt[] shape) -> Tensor(a)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, wanted) = (args.tensor("x")?, args.dims("shape")?);
        let sizes = check::floating_shape("x", x, .., "")?.1;
        let (mut known, mut open) = (Dim::from(1), 0);
        for size in wanted {
            if size.is_below(0)? {
                open += if size.equals(-1)? { 1 } else { 2 }
            } else {
                known = known * size
            }
        }
        let count = sizes.iter().fold(Dim::from(1), |count, size| count * size);
        let fits = match open {
            0 => known.equals(&count)?,
            1 => !known.equals(0)? && (&count / &known * &known).equals(&count)?,
            _ => false,
        };
        require!(
            fits,
            "shape",
            "one of the {count} elements of {sizes:?}, with at most one -1",
            format_args!("{wanted:?}")
        );
        Ok(vec![Handle::find("aten::reshape")?.call_for_tensor(&[x.into(), wanted.into()])?])
    }
}

pub struct Permute;

impl Permute {
    fn order(args: &Args, rank: usize) -> Result<Vec<i64>> {
        let (given, rank) = (args.ints("order")?, rank as i64);
        let order: Vec<_> = given.iter().map(|&axis| if axis < 0 { axis + rank } else { axis }).collect();
        let is_complete = order.len() as i64 == rank && (0..rank).all(|axis| order.contains(&axis));
        require!(is_complete, "order", "each of the {rank} axes once", format_args!("{given:?}"));
        Ok(order)
    }

    fn view(args: &Args) -> Result<Tensor> {
        Ok(args.tensor("x")?.f_permute(args.ints("order")?)?)
    }
}

impl Operator for Permute {
    const SCHEMA: &str = "tch_ops::permute(Tensor x, int[] order) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        let (kind, sizes) = check::floating_shape("x", x, .., "")?;
        let sizes: Vec<_> =
            Self::order(args, sizes.len())?.into_iter().map(|axis| sizes[axis as usize].clone()).collect();
        Ok(vec![empty(x, &sizes, kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Ok(outputs[0].f_copy_(&Self::view(args)?)?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        copy(&Self::view(args)?, &outputs[0])
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let order = Self::order(pass.args(), pass.shape("x")?.len())?;
        let mut inverse: Vec<_> = (0..order.len() as i64).collect();
        inverse.sort_by_key(|&axis| order[axis as usize]);
        pass.set("x", f_permute(pass.grad(0)?, &inverse)?)
    }
}

pub struct Slice;

impl Slice {
    /// The part of x that the slice holds, and where it starts there. `None` if it is empty.
    fn overlap(args: &Args, output: &Tensor) -> Result<Option<(Tensor, Vec<i64>)>> {
        let (mut inside, starts) = (args.tensor("x")?.shallow_clone(), args.ints("starts")?);
        for (axis, (&start, length)) in starts.iter().zip(output.size()).enumerate() {
            let (first, end) = (start.max(0), (start + length).min(inside.size()[axis]));
            if first >= end {
                return Ok(None);
            }
            inside = inside.f_narrow(axis as i64, first, end - first)?;
        }
        Ok(Some((inside, starts.iter().map(|start| (-start).max(0)).collect())))
    }

    fn by_copies(overlap: Option<(Tensor, Vec<i64>)>, output: &mut Tensor) -> Result<()> {
        let zeros = output.f_zero_()?;
        let Some((inside, offsets)) = overlap else { return Ok(()) };
        let mut places = offsets.into_iter().zip(inside.size()).zip(0..);
        Ok(places
            .try_fold(zeros, |view, ((offset, size), axis)| view.f_narrow(axis, offset, size))?
            .f_copy_(&inside)?)
    }
}

impl Operator for Slice {
    const SCHEMA: &str = "tch_ops::slice(Tensor x, SymInt[] starts, SymInt[] stops) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, starts, stops) = (args.tensor("x")?, args.dims("starts")?, args.dims("stops")?);
        let (kind, rank) = (check::floating("x", x)?, x.dim());
        require!(
            starts.len() == rank,
            "starts",
            "one for each of the {rank} axes",
            format_args!("{starts:?}")
        );
        require!(stops.len() == rank, "stops", "one for each of the {rank} axes", format_args!("{stops:?}"));
        let length = |(start, stop): (&Dim, &Dim)| match stop.is_below(start)? {
            false => Ok(stop - start),
            true => Err(Error::argument(
                "stops",
                format_args!("none before the starts {starts:?}"),
                format_args!("{stops:?}"),
            )),
        };
        Ok(vec![empty(x, &starts.iter().zip(stops).map(length).collect::<Result<Vec<_>>>()?, kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::by_copies(Self::overlap(args, &outputs[0])?, &mut outputs[0])
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let output = &mut outputs[0];
        let Some((inside, offsets)) = Self::overlap(args, output)? else {
            return Self::by_copies(None, output);
        };

        if copy::slice(&inside, &offsets, output)? {
            Ok(())
        } else {
            Self::by_copies(Some((inside, offsets)), output)
        }
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let starts: Vec<_> = pass.args().dims("starts")?.iter().map(|start| Dim::from(0) - start).collect();
        let stops: Vec<_> = starts.iter().zip(pass.shape("x")?).map(|(start, size)| start + size).collect();
        pass.set("x", Slice::call_one(&[pass.grad(0)?.into(), starts[..].into(), stops[..].into()])?)
    }
}
