//! Convolution layers of any rank, under the variable names of tch's, so that one checkpoint fits both.

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{Init, Path};

use super::conv::{check_counts, weight_and_bias};
use crate::error::or_panic;
use crate::ops::conv_nd::check::Slide;
use crate::{ConvOptions, ConvTransposeOptions, Result};

/// The settings of a [`Conv`] or a [`ConvTranspose`]: its operator's options, and its variables, which start as tch's.
///
/// ```
/// use tch_ops::{ConvOptions, nn};
/// let store = tch::nn::VarStore::new(tch::Device::Cpu);
/// let config = nn::ConvConfig::new(ConvOptions::default().padding([1]).groups(8)).bias(false);
/// assert_eq!(nn::conv(store.root(), 8, 8, &[3, 3, 3], config).weight.size(), [8, 1, 3, 3, 3]);
/// ```
#[derive(Debug, Clone)]
pub struct ConvConfig<Options = ConvOptions> {
    options: Options,
    bias: bool,
    ws_init: Init,
    bs_init: Init,
}

impl<Options: Default> Default for ConvConfig<Options> {
    fn default() -> Self {
        Self::new(Options::default())
    }
}

impl<Options> ConvConfig<Options> {
    /// With a bias.
    pub fn new(options: Options) -> Self {
        let tch::nn::ConvConfig { bias, ws_init, bs_init, .. } = Default::default();
        Self { options, bias, ws_init, bs_init }
    }

    /// Whether there is a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// The weight's start values.
    #[must_use]
    pub fn ws_init(self, ws_init: Init) -> Self {
        Self { ws_init, ..self }
    }

    /// The bias's start values.
    #[must_use]
    pub fn bs_init(self, bs_init: Init) -> Self {
        Self { bs_init, ..self }
    }

    fn variables(&self, path: &Path, shape: &[i64], filters: i64) -> Result<(Tensor, Option<Tensor>)> {
        weight_and_bias(path, shape, filters, self.ws_init, self.bias.then_some(self.bs_init))
    }
}

/// [`crate::conv`] with its variables.
#[derive(Debug)]
#[non_exhaustive]
pub struct Conv {
    /// `weight`, `[filters, channels / groups, kernel…]`
    pub weight: Tensor,
    /// `bias`
    pub bias: Option<Tensor>,
    /// The geometry and the activation.
    pub options: ConvOptions,
}

impl Conv {
    /// The convolution of `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_conv(x, &self.weight, self.bias.as_ref(), None, &self.options)
    }

    /// [`f_forward`](Self::f_forward) that adds `residual` before the activation.
    pub fn f_forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        crate::f_conv(x, &self.weight, self.bias.as_ref(), Some(residual), &self.options)
    }

    /// [`f_forward_residual`](Self::f_forward_residual), panicking on an error.
    #[track_caller]
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Tensor {
        or_panic(self.f_forward_residual(x, residual))
    }

    pub(super) fn new(
        path: &Path,
        channels: i64,
        filters: i64,
        kernel: &[i64],
        config: ConvConfig,
    ) -> Result<Self> {
        let ConvOptions { stride, padding, dilation, groups, .. } = &config.options;
        check_counts(channels, filters, *groups)?;
        Slide::along(kernel, [stride, padding, dilation, &[0]])?;
        let (weight, bias) =
            config.variables(path, &[&[filters, channels / groups], kernel].concat(), filters)?;
        Ok(Self { weight, bias, options: config.options })
    }
}

/// A convolution layer, with as many spatial axes as `kernel` has sides.
pub fn f_conv<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    filters: i64,
    kernel: &[i64],
    config: ConvConfig,
) -> Result<Conv> {
    super::build("nn::conv", || Conv::new(path.borrow(), channels, filters, kernel, config))
}
super::panicking!(conv = f_conv(channels: i64, filters: i64, kernel: &[i64], config: ConvConfig) -> Conv);

/// [`crate::conv_transpose`] with its variables.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvTranspose {
    /// `weight`, `[channels, filters / groups, kernel…]`
    pub weight: Tensor,
    /// `bias`
    pub bias: Option<Tensor>,
    /// The geometry.
    pub options: ConvTransposeOptions,
}

impl ConvTranspose {
    /// The transposed convolution of `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_conv_transpose(x, &self.weight, self.bias.as_ref(), &self.options)
    }
}

/// A transposed convolution layer, with as many spatial axes as `kernel` has sides.
pub fn f_conv_transpose<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    filters: i64,
    kernel: &[i64],
    config: ConvConfig<ConvTransposeOptions>,
) -> Result<ConvTranspose> {
    super::build("nn::conv_transpose", || {
        let ConvTransposeOptions { stride, padding, output_padding, dilation, groups } = &config.options;
        check_counts(channels, filters, *groups)?;
        Slide::along(kernel, [stride, padding, dilation, output_padding])?;
        let shape = [&[channels, filters / groups], kernel].concat();
        let (weight, bias) = config.variables(path.borrow(), &shape, filters)?;
        Ok(ConvTranspose { weight, bias, options: config.options })
    })
}
super::panicking!(conv_transpose = f_conv_transpose(channels: i64, filters: i64, kernel: &[i64], config: ConvConfig<ConvTransposeOptions>) -> ConvTranspose);

super::modules!(Conv, ConvTranspose);
