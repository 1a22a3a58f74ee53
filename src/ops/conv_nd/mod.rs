//! Convolutions and transposed convolutions in 1D, 2D and 3D, as composites of the depthwise and the 2D operators.

pub mod check;
pub mod depthwise;
mod epilogue;
mod lowering;
mod options;

use check::ConvNdCall;
use depthwise::Form;
pub use options::{ConvOptions, ConvTransposeOptions};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::dispatch::{Args, Operator, Value};
use crate::tensor::check::widened;
use crate::tensor::views::followed_by_axes;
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

/// For an operator of several kernels. They run in f32 beside halves, so that results and gradients are rounded once.
fn in_steps(
    conv: &ConvNdCall,
    convolve: impl FnOnce([&Tensor; 2]) -> Result<Tensor>,
    [bias, residual]: [Option<&Tensor>; 2],
    activation: Activation,
) -> Result<Tensor> {
    let y = convolve([&widened(&conv.x)?, &widened(conv.weight)?])?;
    let bias = bias.map(|bias| followed_by_axes(bias, conv.slides.len())).transpose()?;
    epilogue::activated_sum(activation, y, [bias.as_ref(), residual])
}

/// With a batch axis, and perhaps in a wider type or another layout than the caller's.
pub(super) fn convolve(
    conv: &ConvNdCall,
    bias: Option<&Tensor>,
    residual: Option<&Tensor>,
    activation: Activation,
) -> Result<Tensor> {
    let own = [&conv.x, conv.weight];
    let bare = |tensors: [&Tensor; 2]| match conv.slides.len() {
        3 if conv.is_depthwise() => Form::of(conv).convolve(tensors, None),
        3 => lowering::volumetric(conv, tensors),
        _ => lowering::planar(conv, tensors, None, false),
    };
    match (conv.slides.len(), residual, activation) {
        (3, None, Activation::None) if conv.is_depthwise() => Form::of(conv).convolve(own, bias),
        (1 | 2, None, Activation::None | Activation::Relu) => {
            lowering::planar(conv, own, bias, activation == Activation::Relu)
        }
        _ => in_steps(conv, bare, [bias, residual], activation),
    }
}

pub struct Conv;

impl Operator for Conv {
    const SCHEMA: &str = "tch_ops::conv(Tensor x, Tensor weight, Tensor? bias=None, int[] stride=[1], int[] padding=[0], \
                          int[] dilation=[1], int groups=1, Tensor? residual=None, str activation=\"none\") -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = ConvNdCall::of(args, false)?;
        let y = convolve(&conv, conv.bias(args)?, conv.residual(args)?, Activation::of(args)?)?;
        Ok(vec![conv.delivered(&y)?])
    }
}

pub struct ConvTranspose;

impl Operator for ConvTranspose {
    const SCHEMA: &str = "tch_ops::conv_transpose(Tensor x, Tensor weight, Tensor? bias=None, int[] stride=[1], \
                          int[] padding=[0], int[] output_padding=[0], int[] dilation=[1], int groups=1) -> Tensor";
    const AUTOCAST: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = ConvNdCall::of(args, true)?;
        let bias = conv.bias(args)?;
        let y = if conv.is_depthwise() {
            Form::of(&conv).convolve([&conv.x, conv.weight], bias)?
        } else if bias.is_some() || conv.slides.len() == 3 {
            in_steps(&conv, |wide| lowering::transposed(&conv, wide), [bias, None], Activation::None)?
        } else {
            lowering::transposed(&conv, [&conv.x, conv.weight])?
        };
        Ok(vec![conv.delivered(&y)?])
    }
}
