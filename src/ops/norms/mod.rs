//! Layer norm and group norm.

pub mod after_depthwise;
pub mod cpu;
mod operators;

pub use operators::{Gradients, Norm, WithStatistics};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::{Activation, Result};

/// `(x - mean) / sqrt(var + eps) * weight + bias`, with the mean and the biased variance along the one axis `dim`.
///
/// With `dim` 1 it is ConvNeXt's norm over an image's channels. The weight and the bias have one value for each place
/// along that axis, and may be f32 beside a half input. Channels-last in gives channels-last out. It has no second
/// derivative.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0, 3.0, 2.0]).view([2, 2]);
/// let y = tch_ops::f_layer_norm(&x, None, None, 0.0, -1)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [-1., 1., 1., -1.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_layer_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    dim: i64,
) -> Result<Tensor> {
    Norm::<false>::call_one(&[x.into(), weight.into(), bias.into(), eps.into(), dim.into()])
}
panicking!(layer_norm = f_layer_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, dim: i64) -> Tensor);

/// `activation((x - mean) / sqrt(var + eps) * weight + bias)`, with statistics for each sample and group of channels.
///
/// `x` is `[N, C, …]`. The weight and the bias are `[C]`, and may be f32 beside a half input. Channels-last in gives
/// channels-last out. It has no second derivative.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0, 3.0, 2.0]).view([1, 4]);
/// let y = tch_ops::f_group_norm(&x, 2, None, None, 0.0, tch_ops::Activation::Relu)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [0., 1., 1., 0.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_group_norm(
    x: &Tensor,
    groups: i64,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    activation: Activation,
) -> Result<Tensor> {
    Norm::<true>::call_one(&[
        x.into(),
        groups.into(),
        weight.into(),
        bias.into(),
        eps.into(),
        activation.into(),
    ])
}
panicking!(group_norm = f_group_norm(x: &Tensor, groups: i64, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, activation: Activation) -> Tensor);
