//! Batch norm with any activation, alone and after a convolution, as composites of the other batch norm operators.

use tch::Tensor;

use super::check::BatchNormCall;
use super::{BatchNormOptions, f_batch_norm, f_batch_norm_eval, f_batch_norm_eval_relu6, f_batch_norm_relu6};
use crate::dispatch::{Args, Operator, Value, exactly};
use crate::error::require;
use crate::ops::conv_nd::check::ConvNdCall;
use crate::ops::conv_nd::convolve;
use crate::ops::{Builtin, panicking};
use crate::tensor::check::{self, widened};
use crate::{Activation, ConvOptions, Result};

/// The settings of [`f_batch_norm_act`].
#[derive(Debug, Clone, Copy)]
pub struct BatchNormActOptions<'a> {
    statistics: Option<[&'a Tensor; 2]>,
    eps: f64,
    channel_dim: i64,
    activation: Activation,
}

impl Default for BatchNormActOptions<'_> {
    fn default() -> Self {
        Self { statistics: None, eps: 1e-5, channel_dim: 1, activation: Activation::None }
    }
}

impl<'a> BatchNormActOptions<'a> {
    /// Normalises by these, and not by the batch's. They get gradients if they ask.
    #[must_use]
    pub fn statistics(self, mean: &'a Tensor, var: &'a Tensor) -> Self {
        Self { statistics: Some([mean, var]), ..self }
    }

    /// Added to the variance: 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The axis of the channels: 1 by default.
    #[must_use]
    pub fn channel_dim(self, channel_dim: i64) -> Self {
        Self { channel_dim, ..self }
    }

    /// What comes last: nothing by default.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// `activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`, and the mean and the variance that it used.
///
/// Shapes, types and gradients are those of [`f_batch_norm`].
///
/// ```
/// use tch_ops::{Activation, BatchNormActOptions};
/// let x = tch::Tensor::from_slice(&[1.0, 5.0]).view([2, 1]);
/// let options = BatchNormActOptions::default().eps(0.0).activation(Activation::Hardswish);
/// let (y, _mean, _var) = tch_ops::f_batch_norm_act(&x, None, None, Some(&x), options)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [0., 6.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_act(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    residual: Option<&Tensor>,
    options: BatchNormActOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    let BatchNormActOptions { statistics, eps, channel_dim, activation } = options;
    let [mean, var] = statistics.map_or([None; 2], |given| given.map(Some));
    let mut arguments = Vec::from([Some(x), weight, bias, mean, var].map(Value::from));
    arguments.extend([eps.into(), channel_dim.into(), residual.into(), activation.into()]);
    exactly(BatchNormAct::call(&arguments)?).map(Into::into)
}
panicking!(batch_norm_act = f_batch_norm_act(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, residual: Option<&Tensor>, options: BatchNormActOptions) -> (Tensor, Tensor, Tensor));

/// [`f_batch_norm_act`] of [`f_conv`](crate::f_conv), with the batch's statistics, which it also returns.
///
/// `scale` and `offset` are batch norm's weight and bias. The residual, and the activation of `options`, come last.
///
/// ```
/// use tch::Tensor;
/// let (x, weight) = (Tensor::from_slice(&[1.0, 5.0]).view([1, 1, 2]), Tensor::from(10.0).view([1, 1, 1]));
/// let (y, mean, _var) = tch_ops::f_conv_batch_norm(&x, &weight, None, None, None, &Default::default(), 0.0)?;
/// assert_eq!((Vec::<f64>::try_from(y.view(-1))?, mean.double_value(&[0])), (vec![-1., 1.], 30.));
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_conv_batch_norm(
    x: &Tensor,
    weight: &Tensor,
    scale: Option<&Tensor>,
    offset: Option<&Tensor>,
    residual: Option<&Tensor>,
    options: &ConvOptions,
    eps: f64,
) -> Result<(Tensor, Tensor, Tensor)> {
    let mut arguments = Vec::from([Some(x), Some(weight), scale, offset].map(Value::from));
    arguments.extend(options.geometry());
    arguments.extend([eps.into(), residual.into(), options.activation.into()]);
    exactly(ConvBatchNorm::call(&arguments)?).map(Into::into)
}
panicking!(conv_batch_norm = f_conv_batch_norm(x: &Tensor, weight: &Tensor, scale: Option<&Tensor>, offset: Option<&Tensor>, residual: Option<&Tensor>, options: &ConvOptions, eps: f64) -> (Tensor, Tensor, Tensor));

/// Of checked arguments.
fn normalise(
    x: &Tensor,
    [weight, bias, residual]: [Option<&Tensor>; 3],
    options: BatchNormActOptions,
) -> Result<Vec<Tensor>> {
    let BatchNormActOptions { statistics, eps, channel_dim, activation } = options;
    let has_relu6 = activation == Activation::Relu6 && residual.is_none();
    if !has_relu6 && !matches!(activation, Activation::None | Activation::Relu) {
        // In f32 beside halves, so that the result is rounded once.
        let [weight, bias] = [weight, bias].map(|parameter| parameter.map(widened).transpose());
        let wide =
            statistics.map(|given| given.map(widened)).into_iter().flatten().collect::<Result<Vec<_>>>()?;
        let statistics_wide = wide.first_chunk().map(<[Tensor; 2]>::each_ref);
        let plain =
            BatchNormActOptions { statistics: statistics_wide, activation: Activation::None, ..options };
        let mut outputs = normalise(&widened(x)?, [weight?.as_ref(), bias?.as_ref(), None], plain)?;
        outputs[0] = activation.of_sum(outputs[0].shallow_clone(), &[residual])?.f_to_kind(x.f_kind()?)?;
        return Ok(outputs);
    }
    let fused = BatchNormOptions { eps, channel_dim, residual, relu: activation == Activation::Relu };
    let three = |outputs| <[_; 3]>::from(outputs).into();
    Ok(match (statistics, has_relu6) {
        (None, false) => three(f_batch_norm(x, weight, bias, fused)?),
        (None, true) => three(f_batch_norm_relu6(x, weight, bias, eps, channel_dim)?),
        (Some([mean, var]), false) => vec![f_batch_norm_eval(x, weight, bias, mean, var, fused)?],
        (Some([mean, var]), true) => {
            vec![f_batch_norm_eval_relu6(x, weight, bias, mean, var, eps, channel_dim)?]
        }
    })
}

pub struct BatchNormAct;

impl Operator for BatchNormAct {
    const SCHEMA: &str = "tch_ops::batch_norm_act(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean=None, \
                          Tensor? var=None, float eps=1e-05, int channel_dim=1, Tensor? residual=None, \
                          str activation=\"none\") -> (Tensor, Tensor, Tensor)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let call = BatchNormCall::of(args)?;
        let [weight, bias, residual, mean, var] =
            ["weight", "bias", "residual", "mean", "var"].map(|name| args.optional_tensor(name));
        let (mean, var) = (mean?, var?);
        let missing = if mean.is_none() { "mean" } else { "var" };
        require!(mean.is_some() == var.is_some(), missing, "both `mean` and `var`, or neither", "only one");
        if mean.is_none() {
            call.check_count()?;
        }
        let options = BatchNormActOptions {
            statistics: mean.zip(var).map(Into::into),
            eps: check::eps(args)?,
            channel_dim: args.int("channel_dim")?,
            activation: Activation::of(args)?,
        };
        let mut outputs = normalise(args.tensor("x")?, [weight?, bias?, residual?], options)?;
        for given in options.statistics.into_iter().flatten() {
            outputs.push(given.f_detach()?.f_to_dtype(given.f_kind()?, false, true)?);
        }
        Ok(outputs)
    }
}

pub struct ConvBatchNorm;

impl Operator for ConvBatchNorm {
    const SCHEMA: &str = "tch_ops::conv_batch_norm(Tensor x, Tensor weight, Tensor? scale, Tensor? offset, \
                          int[] stride=[1], int[] padding=[0], int[] dilation=[1], int groups=1, float eps=1e-05, \
                          Tensor? residual=None, str activation=\"none\") -> (Tensor, Tensor, Tensor)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = ConvNdCall::of(args, false)?;
        let [scale, offset] =
            ["scale", "offset"].map(|name| check::parameter(args, name, conv.kind, conv.filters.into()));
        let (scale, offset, residual) = (scale?, offset?, conv.residual(args)?);
        super::check::check_count(&conv.output_shape, 1)?;
        let options = BatchNormActOptions::default()
            .eps(check::eps(args)?)
            .channel_dim(conv.has_batch.into())
            .activation(Activation::of(args)?);
        let y = conv.delivered(&convolve(&conv, None, None, Activation::None)?)?;
        normalise(&y, [scale, offset, residual], options)
    }
}
