//! Matrix products, with PyTorch's rules for vectors and batches.

use tch::Tensor;

use super::{Builtin, panicking};
use crate::dispatch::{Args, Backward, Operator, empty, shape, strides};
use crate::error::require;
use crate::kernels::gemm;
use crate::tensor::broadcast::{as_one_batch, broadcast, with_rank};
use crate::tensor::check::{self, widened_for_sum};
use crate::{Error, Result};

/// The product of the last two axes: `y[…,i,j] = Σ a[…,i,k] * b[…,k,j]`. The other axes broadcast.
///
/// A vector is a row as `a` and a column as `b`, and the result lacks that axis. Transposed operands are read in
/// place. On a GPU, f32 is rounded to TF32 only if [`Tf32::matmul`](crate::cuda::Tf32::matmul) allows it.
///
/// ```
/// let a = tch::Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([2, 2]);
/// let y = tch_ops::f_matmul(&a, &tch::Tensor::from_slice(&[10.0, 1.0]))?;
/// assert_eq!(Vec::<f64>::try_from(y)?, [12., 34.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Matmul::call_one(&[a.into(), b.into()])
}
panicking!(matmul = f_matmul(a: &Tensor, b: &Tensor) -> Tensor);

/// `a`, `b` and `y` with the axes that vectors lack.
fn as_matrices(a: &Tensor, b: &Tensor, y: &Tensor) -> Result<[Tensor; 3]> {
    let with_axis = |tensor: &Tensor, axis: i64, lacks: bool| {
        if lacks { tensor.f_unsqueeze(axis) } else { Ok(tensor.shallow_clone()) }
    };
    let (is_row, is_column) = (a.dim() == 1, b.dim() == 1);
    Ok([
        with_axis(a, -2, is_row)?,
        with_axis(b, -1, is_column)?,
        with_axis(&with_axis(y, -1, is_column)?, -2, is_row)?,
    ])
}

/// The gradient of `operand`, which is `left * right` summed over the axes along which it was broadcast. Those become
/// more of K, so no term of the sum is stored or rounded.
fn gradient(operand: &Tensor, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let rank = left.dim().max(right.dim());
    let (mut left, mut right, lacking) =
        (with_rank(left, rank)?, with_rank(right, rank)?, rank - operand.dim());
    let (own, left_sizes, mut restored) = (shape(operand)?, shape(&left)?, vec![]);
    for axis in (0..rank - 2).rev() {
        if axis < lacking || own[axis - lacking].equals(1)? && !left_sizes[axis].equals(1)? {
            left = left.f_movedim(axis as i64, -2)?.f_flatten(-2, -1)?;
            right = right.f_movedim(axis as i64, -3)?.f_flatten(-3, -2)?;
            restored.extend(axis.checked_sub(lacking));
        }
    }
    let transposed = |matrix: &Tensor| matrix.f_transpose(-2, -1);
    // That of a transposed weight should lie as the weight does.
    let product = if strides(operand)?[operand.dim() - 1].equals(1)? {
        f_matmul(&left, &right)?
    } else {
        transposed(&f_matmul(&transposed(&right)?, &transposed(&left)?)?)?
    };
    Ok(restored.iter().rev().try_fold(product, |product, &axis| product.f_unsqueeze(axis as i64))?)
}

/// Gives `compute` the operands and the result as matrices, unless one is empty.
fn run(args: &Args, y: &mut Tensor, compute: fn([Tensor; 3]) -> Result<()>) -> Result<()> {
    let (a, b) = (args.tensor("a")?, args.tensor("b")?);
    if a.numel() == 0 || b.numel() == 0 {
        return Ok(y.f_zero_().map(drop)?);
    }
    compute(as_matrices(a, b, y)?)
}

fn on_cpu(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let terms = a.size()[a.dim() - 1];
    Ok(widened_for_sum(a, terms)?.f_matmul(&widened_for_sum(b, terms)?)?)
}

/// What [`gemm::matmul`] does on a GPU, for batches of one size.
pub fn with_bias_on_cpu([a, b, mut y]: [Tensor; 3], bias: Option<&Tensor>) -> Result<()> {
    let product = on_cpu(&a, &b)?;
    Ok(y.f_copy_(&bias.into_iter().try_fold(product, |product, bias| product.f_add(bias))?)?)
}

pub struct Matmul;

impl Operator for Matmul {
    const SCHEMA: &str = "tch_ops::matmul(Tensor a, Tensor b) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (a, b) = (args.tensor("a")?, args.tensor("b")?);
        let (kind, left) = check::floating_shape("a", a, 1.., "[…, M, K] or [K]")?;
        check::has_kind("b", b, kind)?;
        let right = check::floating_shape("b", b, 1.., "[…, K, N] or [K]")?.1;
        let [(a_batch, a_sides), (b_batch, b_sides)] =
            [&left, &right].map(|shape| shape.split_at(shape.len().saturating_sub(2)));
        let (rows, depth) = a_sides.split_at(a_sides.len() - 1);
        require!(
            b_sides[0].equals(&depth[0])?,
            "b",
            "as many rows as `a` of the shape {left:?} has columns",
            format_args!("the shape {right:?}")
        );
        let batch = broadcast(a_batch, b_batch)?.ok_or_else(|| {
            Error::argument(
                "b",
                format_args!("batch axes that broadcast with {a_batch:?}"),
                format_args!("{b_batch:?}"),
            )
        })?;
        Ok(vec![empty(a, &[&batch, rows, &b_sides[1..]].concat(), kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let (a, b) = (args.tensor("a")?, args.tensor("b")?);
        // With a batch, libtorch's own rule would repeat the shared operand.
        if a.dim().max(b.dim()) <= 2 {
            return Ok(outputs[0].f_copy_(&on_cpu(a, b)?)?);
        }
        run(args, &mut outputs[0], |matrices| as_one_batch(&matrices, |a, b| on_cpu(&a, &b)))
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        run(args, &mut outputs[0], |matrices| gemm::matmul(matrices, None))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (given_a, given_b) = (pass.args().tensor("a")?, pass.args().tensor("b")?);
        let (is_row, is_column) = (given_a.dim() == 1, given_b.dim() == 1);
        let [a, b, grad] = as_matrices(given_a, given_b, pass.grad(0)?)?;
        if pass.needs("a")? {
            let by_a = gradient(&a, &grad, &b.f_transpose(-2, -1)?)?;
            pass.set("a", if is_row { by_a.f_squeeze_dim(0)? } else { by_a })?;
        }
        if pass.needs("b")? {
            let by_b = gradient(&b, &a.f_transpose(-2, -1)?, &grad)?;
            pass.set("b", if is_column { by_b.f_squeeze_dim(1)? } else { by_b })?;
        }
        Ok(())
    }
}
