//! Batch norm with any activation: alone, and as a composite after a convolution.

use tch::Tensor;

use super::BatchNormAct;
use super::after_conv::AfterConv;
use crate::dispatch::{Args, Operator, Value, exactly};
use crate::kernels::Fusion;
use crate::ops::conv_nd::check::ConvNdCall;
use crate::ops::conv_nd::convolve;
use crate::ops::{Builtin, panicking};
use crate::tensor::check;
use crate::{Activation, ConvOptions, Result, Window};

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
/// Shapes, types and gradients are those of [`f_batch_norm`](crate::f_batch_norm).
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
        let (eps, activation) = (check::eps(args)?, Activation::of(args)?);
        if let (true, &[down, across]) = (conv.has_batch, &conv.slides[..]) {
            let tensors = [Some(&conv.x), Some(conv.weight), scale, offset].map(Value::from);
            let rest = [
                conv.groups.into(),
                eps.into(),
                residual.into(),
                activation.into(),
                Value::None,
                Value::None,
                0.0.into(),
            ];
            let mut outputs = AfterConv::call(&Window::from([down, across]).among(tensors, rest))?;
            outputs.truncate(3);
            return Ok(outputs);
        }
        let options =
            BatchNormActOptions::default().eps(eps).channel_dim(conv.has_batch.into()).activation(activation);
        let y = conv.delivered(&convolve(&conv, Fusion::default())?)?;
        Ok(<[_; 3]>::from(f_batch_norm_act(&y, scale, offset, residual, options)?).into())
    }
}
