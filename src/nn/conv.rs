//! Convolution layers, under the variable names of tch's `nn::conv2d`, so that one checkpoint fits both.

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{Init, Path};

use crate::dispatch::Dim;
use crate::error::require;
use crate::tensor::window::check_pair;
use crate::{Conv2dOptions, Result, Window};

/// The settings of a [`Conv2d`]. The defaults are tch's.
#[derive(Debug, Clone, Copy)]
pub struct Conv2dConfig {
    /// The stride, padding and dilation.
    pub window: Window,
    /// Into how many independent groups the channels and the filters fall: 1 by default.
    pub groups: i64,
    /// Whether a ReLU follows: not by default.
    pub relu: bool,
    /// Whether there is a bias.
    pub bias: bool,
    /// The weight's start values.
    pub ws_init: Init,
    /// The bias's start values.
    pub bs_init: Init,
}

impl Default for Conv2dConfig {
    fn default() -> Self {
        let tch::nn::ConvConfig { groups, bias, ws_init, bs_init, .. } = Default::default();
        Self { window: Window::default(), groups, relu: false, bias, ws_init, bs_init }
    }
}

/// [`crate::conv2d`] with its variables.
#[derive(Debug)]
#[non_exhaustive]
pub struct Conv2d {
    /// `weight`, `[filters, channels / groups, kh, kw]`
    pub weight: Tensor,
    /// `bias`
    pub bias: Option<Tensor>,
    /// The window, the groups and the ReLU.
    pub options: Conv2dOptions,
}

impl Conv2d {
    /// The convolution of `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_conv2d(x, &self.weight, self.bias.as_ref(), self.options)
    }
}

/// The settings of a [`DepthwiseConv2d`]. The defaults are tch's.
#[derive(Debug, Clone, Copy)]
pub struct DepthwiseConfig {
    /// The stride, padding and dilation.
    pub window: Window,
    /// The filters for each input channel: 1 by default.
    pub multiplier: i64,
    /// Whether there is a bias.
    pub bias: bool,
    /// The weight's start values.
    pub ws_init: Init,
    /// The bias's start values.
    pub bs_init: Init,
}

impl Default for DepthwiseConfig {
    fn default() -> Self {
        let tch::nn::ConvConfig { bias, ws_init, bs_init, .. } = Default::default();
        Self { window: Window::default(), multiplier: 1, bias, ws_init, bs_init }
    }
}

/// [`crate::depthwise_conv2d`] with its variables.
#[derive(Debug)]
#[non_exhaustive]
pub struct DepthwiseConv2d {
    /// `weight`, `[channels * multiplier, 1, kh, kw]`
    pub weight: Tensor,
    /// `bias`
    pub bias: Option<Tensor>,
    /// The stride, padding and dilation.
    pub window: Window,
}

impl DepthwiseConv2d {
    /// The convolution of `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_depthwise_conv2d(x, &self.weight, self.bias.as_ref(), self.window)
    }
}

pub(super) fn check_counts(channels: i64, filters: i64, groups: i64) -> Result<()> {
    require!(groups >= 1, "config.groups", "at least 1", groups);
    for (name, count) in [("channels", channels), ("filters", filters)] {
        require!(count >= 1 && count % groups == 0, name, "a positive multiple of {groups}", count);
    }
    Ok(())
}

/// Makes the bias first, as tch does, so that one seed gives both layers the same values.
pub(super) fn weight_and_bias(
    path: &Path,
    shape: &[i64],
    filters: i64,
    weight: Init,
    bias: Option<Init>,
) -> Result<(Tensor, Option<Tensor>)> {
    shape.iter().fold(Dim::from(1), |count, &size| count * size).get()?;
    let bias = bias.map(|init| path.f_var("bias", &[filters], init)).transpose()?;
    Ok((path.f_var("weight", shape, weight)?, bias))
}

fn variables(
    path: &Path,
    [filters, channels]: [i64; 2],
    kernel: [i64; 2],
    window: Window,
    weight: Init,
    bias: Option<Init>,
) -> Result<(Tensor, Option<Tensor>)> {
    check_pair("kernel", &kernel, 1)?;
    window.check()?;
    weight_and_bias(path, &[filters, channels, kernel[0], kernel[1]], filters, weight, bias)
}

/// A convolution layer.
pub fn f_conv2d<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    filters: i64,
    kernel: [i64; 2],
    config: Conv2dConfig,
) -> Result<Conv2d> {
    super::build("nn::conv2d", || {
        let Conv2dConfig { window, groups, relu, bias, ws_init, bs_init } = config;
        check_counts(channels, filters, groups)?;
        let (weight, bias) = variables(
            path.borrow(),
            [filters, channels / groups],
            kernel,
            window,
            ws_init,
            bias.then_some(bs_init),
        )?;
        Ok(Conv2d { weight, bias, options: Conv2dOptions { window, groups, relu } })
    })
}
super::panicking!(conv2d = f_conv2d(channels: i64, filters: i64, kernel: [i64; 2], config: Conv2dConfig) -> Conv2d);

/// A depthwise convolution layer.
pub fn f_depthwise_conv2d<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    kernel: [i64; 2],
    config: DepthwiseConfig,
) -> Result<DepthwiseConv2d> {
    super::build("nn::depthwise_conv2d", || {
        require!(channels >= 1, "channels", "at least 1", channels);
        require!(config.multiplier >= 1, "config.multiplier", "at least 1", config.multiplier);
        let filters = (Dim::from(channels) * config.multiplier).get()?;
        let bias = config.bias.then_some(config.bs_init);
        let (weight, bias) =
            variables(path.borrow(), [filters, 1], kernel, config.window, config.ws_init, bias)?;
        Ok(DepthwiseConv2d { weight, bias, window: config.window })
    })
}
super::panicking!(depthwise_conv2d = f_depthwise_conv2d(channels: i64, kernel: [i64; 2], config: DepthwiseConfig) -> DepthwiseConv2d);

super::modules!(Conv2d, DepthwiseConv2d);
