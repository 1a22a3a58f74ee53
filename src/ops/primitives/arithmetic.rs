//! Elementwise functions and reductions. A 0-d CPU tensor of any floating type may stand beside other tensors.

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Args, Backward, Dim, Handle, shape};
use crate::ops::map::check::named_axes;
use crate::ops::map::{Expression, with_kept_axes};
use crate::ops::{Builtin, panicking};

macro_rules! elementwise {
    ($($(#[$doc:meta])* $type:ident: $name:ident, $fallible:ident($first:ident $(, $second:ident)?) = $expression:literal,
       $example:literal gives $result:literal $(, linear by $backward:expr)?;)*) => {$(
        $(#[$doc])*
        ///
        /// ```
        /// let (a, b) = (tch::Tensor::from_slice(&[1.0, 0.0]), tch::Tensor::from(2.0));
        #[doc = concat!("assert_eq!(Vec::<f64>::try_from(tch_ops::", stringify!($fallible), "(", $example, ")?)?, ", $result, ");")]
        /// # Ok::<(), tch_ops::Error>(())
        /// ```
        pub fn $fallible($first: &Tensor $(, $second: &Tensor)?) -> Result<Tensor> {
            $type::call_one(&[$first.into() $(, $second.into())?])
        }
        panicking!($name = $fallible($first: &Tensor $(, $second: &Tensor)?) -> Tensor);

        pub struct $type;

        impl Expression for $type {
            const SCHEMA: &str = concat!(
                "tch_ops::", stringify!($name), "(Tensor ", stringify!($first) $(, ", Tensor ", stringify!($second))?, ") -> Tensor"
            );
            const TENSORS: &[&str] = &[stringify!($first) $(, stringify!($second))?];
            $(const LINEAR: Option<fn(&mut Backward) -> Result<()>> = Some($backward);)?

            fn expression(_: &Args) -> Result<&str> {
                Ok($expression)
            }
        }
    )*};
}

elementwise! {
    /// `max(x, 0)`. It keeps NaN, and its slope at 0 is 0.
    Relu: relu, f_relu(x) = "relu(a)", "&(a - 0.5)" gives "[0.5, 0.]";
    /// The natural logarithm.
    Log: log, f_log(x) = "log(a)", "&a" gives "[0., f64::NEG_INFINITY]";
    /// `e` to the power of `x`.
    Exp: exp, f_exp(x) = "exp(a)", "&a.log()" gives "[1., 0.]";
    /// `a + b`, broadcast.
    Add: add, f_add(a, b) = "a + b", "&a, &b" gives "[3., 2.]", linear by |pass| signed_sums(pass, false);
    /// `a - b`, broadcast.
    Sub: sub, f_sub(a, b) = "a - b", "&a, &b" gives "[-1., -2.]", linear by |pass| signed_sums(pass, true);
    /// `a * b`, broadcast.
    Mul: mul, f_mul(a, b) = "a * b", "&a, &b" gives "[2., 0.]";
    /// `a` to the power of `b`, broadcast, with PyTorch's gradients at a base of 0.
    Pow: pow, f_pow(a, b) = "pow(a, b)", "&b, &a" gives "[2., 1.]";
}

/// The gradient of a tensor of the shape `sizes` that was broadcast to that of `grad`.
fn sum_to(grad: &Tensor, sizes: &[Dim]) -> Result<Tensor> {
    let (full, extra) = (shape(grad)?, grad.dim() - sizes.len());
    let mut axes: Vec<_> = (0..extra as i64).collect();
    for (axis, size) in (extra..).zip(sizes) {
        if size.equals(1)? && !full[axis].equals(1)? {
            axes.push(axis as i64);
        }
    }
    let total = if axes.is_empty() { grad.shallow_clone() } else { f_sum(grad, &axes, true)? };
    Ok((0..extra).try_fold(total, |total, _| total.f_squeeze_dim(0))?)
}

fn signed_sums(pass: &mut Backward, subtracts: bool) -> Result<()> {
    for (name, negates) in [("a", false), ("b", subtracts)] {
        if pass.needs(name)? {
            let total = sum_to(pass.grad(0)?, pass.shape(name)?)?;
            pass.set(
                name,
                if negates {
                    f_mul(&total, &Tensor::f_scalar_tensor(-1, tch::kind::FLOAT_CPU)?)?
                } else {
                    total
                },
            )?;
        }
    }
    Ok(())
}

/// The sum over `dims`. No `dims` means all axes, and a repeated axis is an error.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([2, 2]);
/// assert_eq!(Vec::<f64>::try_from(tch_ops::f_sum(&x, &[-1], false)?)?, [3., 7.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_sum(x: &Tensor, dims: &[i64], keepdim: bool) -> Result<Tensor> {
    Sum::call_one(&[x.into(), dims.into(), keepdim.into()])
}
panicking!(sum = f_sum(x: &Tensor, dims: &[i64], keepdim: bool) -> Tensor);

/// The maximum over `dims`, which are as for [`f_sum`] and may not be empty axes. Ties share the gradient evenly.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).view([2, 2]);
/// assert_eq!(Vec::<f64>::try_from(tch_ops::f_amax(&x, &[0], false)?)?, [3., 4.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_amax(x: &Tensor, dims: &[i64], keepdim: bool) -> Result<Tensor> {
    Amax::call_one(&[x.into(), dims.into(), keepdim.into()])
}
panicking!(amax = f_amax(x: &Tensor, dims: &[i64], keepdim: bool) -> Tensor);

pub struct Sum;

impl Expression for Sum {
    const SCHEMA: &str = "tch_ops::sum(Tensor x, int[]? dims=None, bool keepdim=False) -> Tensor";
    const TENSORS: &[&str] = &["x"];
    const LINEAR: Option<fn(&mut Backward) -> Result<()>> = Some(|pass| {
        let (args, sizes) = (pass.args(), pass.shape("x")?);
        let grad = with_kept_axes(pass.grad(0)?, &named_axes(args, sizes.len())?, args.bool("keepdim")?)?;
        pass.set("x", expand(&grad, sizes)?)
    });

    fn expression(_: &Args) -> Result<&str> {
        Ok("a")
    }

    fn reduction(_: &Args) -> Result<Option<&str>> {
        Ok(Some("sum"))
    }
}

/// tch's `expand` would fix symbolic sizes.
fn expand(tensor: &Tensor, sizes: &[Dim]) -> Result<Tensor> {
    Handle::find("aten::expand")?.call_for_tensor(&[tensor.into(), sizes.into()])
}

pub struct Amax;

impl Expression for Amax {
    const SCHEMA: &str = "tch_ops::amax(Tensor x, int[]? dims=None, bool keepdim=False) -> Tensor";
    const TENSORS: &[&str] = &["x"];

    fn expression(_: &Args) -> Result<&str> {
        Ok("a")
    }

    fn reduction(_: &Args) -> Result<Option<&str>> {
        Ok(Some("max"))
    }
}
