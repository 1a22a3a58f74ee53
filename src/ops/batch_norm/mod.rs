//! Batch normalisation, with a residual and an activation.

pub mod activated;
pub mod after_conv;
mod check;
pub mod cpu;
pub mod folded;
mod gradients;
mod operators;

pub use gradients::{ActGradients, Gradients};
pub use operators::{BatchNormAct, Eval, Train, Update};
use tch::Tensor;

use super::{Builtin, panicking};
use crate::Result;
use crate::dispatch::{Value, exactly};

/// The settings of [`f_batch_norm`] and [`f_batch_norm_eval`].
#[derive(Debug, Clone, Copy)]
pub struct BatchNormOptions<'a> {
    /// Added to the variance: 1e-5 by default.
    pub eps: f64,
    /// The axis of the channels: 1 by default, and 0 for the CHWN layout.
    pub channel_dim: i64,
    /// Added after the normalisation. It has the shape and type of `x`.
    pub residual: Option<&'a Tensor>,
    /// Whether a ReLU comes last.
    pub relu: bool,
}

impl Default for BatchNormOptions<'_> {
    fn default() -> Self {
        Self { eps: 1e-5, channel_dim: 1, residual: None, relu: false }
    }
}

impl BatchNormOptions<'_> {
    fn after<const N: usize>(&self, tensors: [Option<&Tensor>; N]) -> Vec<Value> {
        let settings = [self.eps.into(), self.channel_dim.into(), self.residual.into(), self.relu.into()];
        tensors.into_iter().map(Value::from).chain(settings).collect()
    }
}

/// Normalises each channel by its own statistics: `relu((x - mean) / sqrt(var + eps) * weight + bias + residual)`.
///
/// Returns that, the mean and the biased variance. The last two carry no gradient, are f32 beside a half input,
/// and are NaN for an empty batch. The weight and the bias may be f32 beside a half input too.
/// `x` has two axes or more, and more than one value per channel. Channels-last in gives channels-last out.
/// It has no second derivative.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0]).view([2, 1]);
/// let options = tch_ops::BatchNormOptions { eps: 0.0, ..Default::default() };
/// let (y, mean, var) = tch_ops::f_batch_norm(&x, None, None, options)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [-1., 1.]);
/// assert_eq!([mean.double_value(&[0]), var.double_value(&[0])], [3., 4.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    exactly(Train::<false>::call(&options.after([Some(x), weight, bias]))?).map(Into::into)
}
panicking!(batch_norm = f_batch_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, options: BatchNormOptions) -> (Tensor, Tensor, Tensor));

/// [`f_batch_norm`] with given statistics, which get gradients if they ask.
///
/// ```
/// let one = |value: f64| tch::Tensor::from_slice(&[value]);
/// let options = tch_ops::BatchNormOptions { eps: 0.0, ..Default::default() };
/// let y = tch_ops::f_batch_norm_eval(&one(7.0).view([1, 1]), None, None, &one(1.0), &one(4.0), options)?;
/// assert_eq!(y.double_value(&[0, 0]), 3.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_eval(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    mean: &Tensor,
    var: &Tensor,
    options: BatchNormOptions,
) -> Result<Tensor> {
    Eval::<false>::call_one(&options.after([Some(x), weight, bias, Some(mean), Some(var)]))
}
panicking!(batch_norm_eval = f_batch_norm_eval(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, mean: &Tensor, var: &Tensor, options: BatchNormOptions) -> Tensor);

/// [`f_batch_norm`] followed by MobileNet's `min(relu(y), 6)`, in the same pass over memory.
///
/// ```
/// let (x, weight) = (tch::Tensor::from_slice(&[1.0, 5.0]).view([2, 1]), tch::Tensor::from_slice(&[9.0]));
/// let (y, _mean, _var) = tch_ops::f_batch_norm_relu6(&x, Some(&weight), None, 1e-5, 1)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [0., 6.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_relu6(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    channel_dim: i64,
) -> Result<(Tensor, Tensor, Tensor)> {
    exactly(Train::<true>::call(&[x.into(), weight.into(), bias.into(), eps.into(), channel_dim.into()])?)
        .map(Into::into)
}
panicking!(batch_norm_relu6 = f_batch_norm_relu6(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, channel_dim: i64) -> (Tensor, Tensor, Tensor));

/// [`f_batch_norm_relu6`] with given statistics, which get gradients if they ask.
///
/// ```
/// let one = |value: f64| tch::Tensor::from_slice(&[value]);
/// let y = tch_ops::f_batch_norm_eval_relu6(&one(21.0).view([1, 1]), None, None, &one(1.0), &one(4.0), 1e-5, 1)?;
/// assert_eq!(y.double_value(&[0, 0]), 6.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_eval_relu6(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    mean: &Tensor,
    var: &Tensor,
    eps: f64,
    channel_dim: i64,
) -> Result<Tensor> {
    Eval::<true>::call_one(&[
        x.into(),
        weight.into(),
        bias.into(),
        mean.into(),
        var.into(),
        eps.into(),
        channel_dim.into(),
    ])
}
panicking!(batch_norm_eval_relu6 = f_batch_norm_eval_relu6(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, mean: &Tensor, var: &Tensor, eps: f64, channel_dim: i64) -> Tensor);

/// Moves the running mean and unbiased variance toward the statistics that [`f_batch_norm`] gave for `x`.
pub(crate) fn update_running(
    running: [&Tensor; 2],
    batch: [&Tensor; 2],
    x: &Tensor,
    channel_dim: i64,
    momentum: f64,
) -> Result<()> {
    let tensors = running.into_iter().chain(batch).map(Value::from);
    Update::call(
        &tensors.chain([x.f_detach()?.into(), channel_dim.into(), momentum.into()]).collect::<Vec<_>>(),
    )
    .map(drop)
}
