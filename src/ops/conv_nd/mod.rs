//! Convolutions and transposed convolutions in 1D, 2D and 3D, as composites of the operator in `fused.rs`.

pub mod check;
pub mod cpu;
pub mod depthwise;
pub mod epilogue;
pub mod fused;
mod lowering;
mod options;
pub mod stack;

use check::ConvNdCall;
use fused::Form;
pub use options::{ConvOptions, ConvTransposeOptions};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::dispatch::{Args, Operator, Value};
use crate::kernels::Fusion;
use crate::{Activation, Result};

/// `activation(x ⋆ weight + bias + residual)`, where `⋆` is tch's `conv1d`, `conv2d` or `conv3d`.
///
/// `weight` is `[filters, C / groups]` followed by the kernel's 1, 2 or 3 sides. The batch axis may be missing.
/// `residual` has the result's shape. Channels-last in gives channels-last out.
///
/// ```
/// use tch::Tensor;
/// use tch_ops::{Activation, ConvOptions};
/// let x = Tensor::from_slice(&[1.0, 2.0, 4.0, 8.0]).view([1, 1, 4]);
/// let weight = Tensor::from_slice(&[1.0, 1.0]).view([1, 1, 2]);
/// let y = tch_ops::f_conv(&x, &weight, None, None, &ConvOptions::default().stride([2]).activation(Activation::Relu6))?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [3., 6.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_conv(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    residual: Option<&Tensor>,
    options: &ConvOptions,
) -> Result<Tensor> {
    let mut arguments = vec![x.into(), weight.into(), bias.into()];
    arguments.extend(options.geometry().into_iter().chain([residual.into(), options.activation.into()]));
    Conv::call_one(&arguments)
}
panicking!(conv = f_conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, residual: Option<&Tensor>, options: &ConvOptions) -> Tensor);

/// The adjoint of [`f_conv`], as tch's `conv_transpose1d`, `2d` or `3d`. Along each axis,
///
/// `y[n, o, i*stride + p*dilation - padding] += weight[c, o within its group, p] * x[n, c, i]`, from `bias[o]`.
///
/// `weight` is `[C, filters / groups]` followed by the kernel's 1, 2 or 3 sides. The batch axis may be missing.
/// Channels-last in gives channels-last out.
///
/// ```
/// use tch::Tensor;
/// let x = Tensor::from_slice(&[1.0, 2.0]).view([1, 1, 2]);
/// let weight = Tensor::from_slice(&[1.0, 10.0]).view([1, 1, 2]);
/// let y = tch_ops::f_conv_transpose(&x, &weight, None, &tch_ops::ConvTransposeOptions::default().stride([2]))?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [1., 10., 2., 20.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_conv_transpose(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: &ConvTransposeOptions,
) -> Result<Tensor> {
    let ConvTransposeOptions { stride, padding, output_padding, dilation, groups } = options;
    let mut arguments = vec![x.into(), weight.into(), bias.into()];
    arguments.extend([stride, padding, output_padding, dilation].map(|list| Value::from(&list[..])));
    arguments.push((*groups).into());
    ConvTranspose::call_one(&arguments)
}
panicking!(conv_transpose = f_conv_transpose(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: &ConvTransposeOptions) -> Tensor);

/// With a batch axis, and perhaps in a wider type or another layout than the caller's.
pub(super) fn convolve(conv: &ConvNdCall, fusion: Fusion) -> Result<Tensor> {
    match conv.slides.len() {
        _ if conv.is_depthwise() => Form::of(conv).convolve([&conv.x, conv.weight], fusion),
        _ if conv.is_transposed => lowering::transposed(conv, fusion.bias),
        3 => lowering::volumetric(conv, fusion),
        _ => lowering::planar(conv, [&conv.x, conv.weight], fusion),
    }
}

pub struct Conv;

impl Operator for Conv {
    const SCHEMA: &str = "tch_ops::conv(Tensor x, Tensor weight, Tensor? bias=None, int[] stride=[1], int[] padding=[0], \
                          int[] dilation=[1], int groups=1, Tensor? residual=None, str activation=\"none\") -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = ConvNdCall::of(args, false)?;
        let (bias, residual, activation) = (conv.bias(args)?, conv.residual(args)?, Activation::of(args)?);
        let batched =
            residual.filter(|_| !conv.has_batch).map(|residual| residual.f_unsqueeze(0)).transpose()?;
        let fusion =
            Fusion { bias, residual: batched.as_ref().or(residual), activation, ..Fusion::default() };
        Ok(vec![conv.delivered(&convolve(&conv, fusion)?)?])
    }
}

pub struct ConvTranspose;

impl Operator for ConvTranspose {
    const SCHEMA: &str = "tch_ops::conv_transpose(Tensor x, Tensor weight, Tensor? bias=None, int[] stride=[1], \
                          int[] padding=[0], int[] output_padding=[0], int[] dilation=[1], int groups=1) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = ConvNdCall::of(args, true)?;
        Ok(vec![conv.delivered(&convolve(&conv, Fusion::of_bias(conv.bias(args)?))?)?])
    }
}
