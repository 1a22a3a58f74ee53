//! Layer norm and group norm, under the variable names of tch's layers.

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{Init, Path};

use crate::error::require;
use crate::tensor::check::divides_channels;
use crate::{Activation, Result};

/// The settings of a [`LayerNorm`] or a [`GroupNorm`]. The defaults are tch's.
#[derive(Debug, Clone, Copy)]
pub struct NormConfig {
    eps: f64,
    affine: bool,
    ws_init: Init,
    bs_init: Init,
}

impl Default for NormConfig {
    fn default() -> Self {
        let tch::nn::GroupNormConfig { eps, affine, ws_init, bs_init, .. } = Default::default();
        Self { eps, affine, ws_init, bs_init }
    }
}

impl NormConfig {
    /// Added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Whether there are a weight and a bias.
    #[must_use]
    pub fn affine(self, affine: bool) -> Self {
        Self { affine, ..self }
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

    /// The weight and the bias.
    fn variables(&self, path: &Path, channels: i64) -> Result<[Option<Tensor>; 2]> {
        require!(channels >= 1, "channels", "at least 1", channels);
        require!(self.eps >= 0.0 && self.eps.is_finite(), "config.eps", "a finite number from 0", self.eps);
        let affine = |name, init| self.affine.then(|| path.f_var(name, &[channels], init)).transpose();
        Ok([affine("weight", self.ws_init)?, affine("bias", self.bs_init)?])
    }
}

/// [`crate::layer_norm`] with its variables.
#[derive(Debug)]
pub struct LayerNorm {
    /// `weight`
    pub weight: Option<Tensor>,
    /// `bias`
    pub bias: Option<Tensor>,
    eps: f64,
    dim: i64,
}

impl LayerNorm {
    /// Normalises `x`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_layer_norm(x, self.weight.as_ref(), self.bias.as_ref(), self.eps, self.dim)
    }
}

/// A layer norm along the axis `dim` of its inputs, which has `channels` places.
pub fn f_layer_norm<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    dim: i64,
    config: NormConfig,
) -> Result<LayerNorm> {
    super::build("nn::layer_norm", || {
        let [weight, bias] = config.variables(path.borrow(), channels)?;
        Ok(LayerNorm { weight, bias, eps: config.eps, dim })
    })
}
super::panicking!(layer_norm = f_layer_norm(channels: i64, dim: i64, config: NormConfig) -> LayerNorm);

/// [`crate::group_norm`] with its variables.
#[derive(Debug)]
pub struct GroupNorm {
    /// `weight`
    pub weight: Option<Tensor>,
    /// `bias`
    pub bias: Option<Tensor>,
    groups: i64,
    eps: f64,
    activation: Activation,
}

impl GroupNorm {
    /// Normalises `x`, and takes the activation.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::f_group_norm(
            x,
            self.groups,
            self.weight.as_ref(),
            self.bias.as_ref(),
            self.eps,
            self.activation,
        )
    }
}

/// A group norm layer.
pub fn f_group_norm<'a>(
    path: impl Borrow<Path<'a>>,
    groups: i64,
    channels: i64,
    activation: Activation,
    config: NormConfig,
) -> Result<GroupNorm> {
    super::build("nn::group_norm", || {
        divides_channels(groups, channels)?;
        let [weight, bias] = config.variables(path.borrow(), channels)?;
        Ok(GroupNorm { weight, bias, groups, eps: config.eps, activation })
    })
}
super::panicking!(group_norm = f_group_norm(groups: i64, channels: i64, activation: Activation, config: NormConfig) -> GroupNorm);

super::modules!(LayerNorm, GroupNorm);
