//! Batch norm with running statistics, under the variable names of tch's layer.

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{Init, ModuleT, Path};

use crate::error::{or_panic, require};
use crate::ops::batch_norm::update_running;
use crate::{
    Activation, BatchNormActOptions, BatchNormOptions, Result, f_batch_norm_act, f_batch_norm_eval,
    f_batch_norm_eval_relu6, f_batch_norm_relu6,
};

/// The settings of a [`BatchNorm`]. The defaults are tch's.
#[derive(Debug, Clone, Copy)]
pub struct BatchNormConfig {
    /// Added to the variance.
    pub eps: f64,
    /// The share of each batch in the running statistics.
    pub momentum: f64,
    /// Whether there are a weight and a bias.
    pub affine: bool,
    /// The weight's start values.
    pub ws_init: Init,
    /// The bias's start values.
    pub bs_init: Init,
    /// The axis of the channels: 1 by default.
    pub channel_dim: i64,
    /// Whether a ReLU comes last: not by default.
    pub relu: bool,
}

impl Default for BatchNormConfig {
    fn default() -> Self {
        let tch::nn::BatchNormConfig { eps, momentum, affine, ws_init, bs_init, .. } = Default::default();
        Self { eps, momentum, affine, ws_init, bs_init, channel_dim: 1, relu: false }
    }
}

impl BatchNormConfig {
    pub(super) fn check(&self) -> Result<()> {
        require!(self.eps >= 0.0, "config.eps", "0 or more", self.eps);
        require!((0.0..=1.0).contains(&self.momentum), "config.momentum", "0 to 1", self.momentum);
        Ok(())
    }
}

/// [`crate::batch_norm`] in training and [`crate::batch_norm_eval`] otherwise, for inputs of any rank from 2.
#[derive(Debug)]
pub struct BatchNorm {
    /// `weight`
    pub weight: Option<Tensor>,
    /// `bias`
    pub bias: Option<Tensor>,
    /// `running_mean`
    pub running_mean: Tensor,
    /// `running_var`, which is unbiased.
    pub running_var: Tensor,
    pub(super) config: BatchNormConfig,
}

impl BatchNorm {
    /// Training also moves the running statistics, unless the batch is empty.
    pub fn f_forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, None, train)
    }

    /// [`f_forward_t`](Self::f_forward_t) that adds `residual` before the ReLU, in the same pass over memory.
    pub fn f_forward_residual_t(&self, x: &Tensor, residual: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, Some(residual), train)
    }

    /// [`f_forward_residual_t`](Self::f_forward_residual_t), panicking on an error.
    #[track_caller]
    pub fn forward_residual_t(&self, x: &Tensor, residual: &Tensor, train: bool) -> Tensor {
        or_panic(self.f_forward_residual_t(x, residual, train))
    }

    /// [`f_forward_t`](Self::f_forward_t) followed by `min(relu(y), 6)`, in the same pass over memory.
    pub fn f_forward_relu6_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let BatchNormConfig { eps, channel_dim, .. } = self.config;
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        if !train {
            return f_batch_norm_eval_relu6(
                x,
                weight,
                bias,
                &self.running_mean,
                &self.running_var,
                eps,
                channel_dim,
            );
        }
        self.with_update(x, f_batch_norm_relu6(x, weight, bias, eps, channel_dim)?)
    }

    /// [`f_forward_relu6_t`](Self::f_forward_relu6_t), panicking on an error.
    #[track_caller]
    pub fn forward_relu6_t(&self, x: &Tensor, train: bool) -> Tensor {
        or_panic(self.f_forward_relu6_t(x, train))
    }

    /// [`f_forward_t`](Self::f_forward_t) that adds `residual`, and then takes `activation` in place of the config's ReLU.
    pub fn f_forward_act_t(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        activation: Activation,
        train: bool,
    ) -> Result<Tensor> {
        let BatchNormConfig { eps, channel_dim, .. } = self.config;
        let options = BatchNormActOptions::default().eps(eps).channel_dim(channel_dim).activation(activation);
        let options = if train { options } else { options.statistics(&self.running_mean, &self.running_var) };
        let outputs = f_batch_norm_act(x, self.weight.as_ref(), self.bias.as_ref(), residual, options)?;
        if train { self.with_update(x, outputs) } else { Ok(outputs.0) }
    }

    /// [`f_forward_act_t`](Self::f_forward_act_t), panicking on an error.
    #[track_caller]
    pub fn forward_act_t(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        activation: Activation,
        train: bool,
    ) -> Tensor {
        or_panic(self.f_forward_act_t(x, residual, activation, train))
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor> {
        let BatchNormConfig { eps, channel_dim, relu, .. } = self.config;
        let options = BatchNormOptions { eps, channel_dim, residual, relu };
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        if !train {
            return f_batch_norm_eval(x, weight, bias, &self.running_mean, &self.running_var, options);
        }
        self.with_update(x, crate::f_batch_norm(x, weight, bias, options)?)
    }

    fn with_update(&self, x: &Tensor, (y, mean, var): (Tensor, Tensor, Tensor)) -> Result<Tensor> {
        let BatchNormConfig { momentum, channel_dim, .. } = self.config;
        update_running([&self.running_mean, &self.running_var], [&mean, &var], x, channel_dim, momentum)?;
        Ok(y)
    }
}

impl ModuleT for BatchNorm {
    #[track_caller]
    fn forward_t(&self, x: &Tensor, train: bool) -> Tensor {
        or_panic(self.f_forward_t(x, train))
    }
}

/// A batch norm layer.
///
/// ```
/// use tch::nn::{ModuleT, VarStore};
/// let store = VarStore::new(tch::Device::Cpu);
/// let layer = tch_ops::nn::f_batch_norm(store.root(), 1, Default::default())?;
/// let _ = layer.forward_t(&tch::Tensor::from_slice(&[0f32, 10.]).view([2, 1]), true);
/// assert_eq!(layer.running_mean.double_value(&[0]), 0.5);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm<'a>(
    path: impl Borrow<Path<'a>>,
    channels: i64,
    config: BatchNormConfig,
) -> Result<BatchNorm> {
    super::build("nn::batch_norm", || {
        require!(channels >= 1, "channels", "at least 1", channels);
        config.check()?;
        let path = path.borrow();
        let affine = |name, init| config.affine.then(|| path.f_var(name, &[channels], init)).transpose();
        Ok(BatchNorm {
            weight: affine("weight", config.ws_init)?,
            bias: affine("bias", config.bs_init)?,
            running_mean: super::buffer(path, "running_mean", &[channels], 0.0)?,
            running_var: super::buffer(path, "running_var", &[channels], 1.0)?,
            config,
        })
    })
}
super::panicking!(batch_norm = f_batch_norm(channels: i64, config: BatchNormConfig) -> BatchNorm);
