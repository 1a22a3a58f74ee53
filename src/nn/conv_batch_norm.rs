//! A convolution and the batch norm after it, under the variable names of tch's two layers.

use std::borrow::Borrow;

use tch::Tensor;
use tch::nn::{ModuleT, Path};

use super::{BatchNorm, BatchNormConfig, Conv, ConvConfig};
use crate::dispatch::Value;
use crate::error::{or_panic, require};
use crate::ops::Builtin;
use crate::ops::batch_norm::after_conv::AfterConv;
use crate::ops::batch_norm::folded::Folded;
use crate::tensor::wanted;
use crate::{Activation, Result, sys};

/// [`crate::conv_batch_norm`] with its variables, and with running statistics for evaluation.
///
/// In 2D, evaluation without gradients is one kernel, and training without a convolution's bias moves the running
/// statistics in the kernel that normalises.
#[derive(Debug)]
pub struct ConvBatchNorm {
    conv: Conv,
    norm: BatchNorm,
}

impl ConvBatchNorm {
    /// Training also moves the running statistics, unless the batch is empty.
    pub fn f_forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, None, train)
    }

    /// [`f_forward_t`](Self::f_forward_t) that adds `residual` before the activation.
    pub fn f_forward_residual_t(&self, x: &Tensor, residual: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, Some(residual), train)
    }

    /// [`f_forward_residual_t`](Self::f_forward_residual_t), panicking on an error.
    #[track_caller]
    pub fn forward_residual_t(&self, x: &Tensor, residual: &Tensor, train: bool) -> Tensor {
        or_panic(self.f_forward_residual_t(x, residual, train))
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, train: bool) -> Result<Tensor> {
        let (Conv { weight, bias, options }, norm) = (&self.conv, &self.norm);
        let rank = weight.dim();
        require!(x.dim() == rank, "x", "{rank} axes, the first for the batch", x.dim());
        let (scale, offset, bias) = (norm.weight.as_ref(), norm.bias.as_ref(), bias.as_ref());
        let BatchNormConfig { eps, momentum, .. } = norm.config;
        let [mean, var] = [&norm.running_mean, &norm.running_var].map(Some);
        let ending = || [eps.into(), residual.into(), options.activation.into()];
        let arguments = |tensors: &[Option<&Tensor>]| -> Vec<Value> {
            tensors
                .iter()
                .map(|&tensor| tensor.into())
                .chain(options.planar_geometry())
                .chain(ending())
                .collect()
        };
        // A traced model must not depend on private operators.
        let is_fused = rank == 4 && !sys::is_tracing();

        let tensors = [Some(x), Some(weight), bias, scale, offset, mean, var];
        let needs_gradient = || wanted::by_any(tensors.into_iter().chain([residual]));
        match (train, bias) {
            (false, _) if is_fused && !needs_gradient() => Folded::call_one(&arguments(&tensors)),
            (true, None) if is_fused => {
                let mut arguments = arguments(&[Some(x), Some(weight), scale, offset]);
                arguments.extend([mean.into(), var.into(), momentum.into()]);
                Ok(AfterConv::call(&arguments)?.swap_remove(0))
            }
            _ => {
                let y = crate::f_conv(x, weight, bias, None, &options.clone().activation(Activation::None))?;
                norm.f_forward_act_t(&y, residual, options.activation, train)
            }
        }
    }
}

impl ModuleT for ConvBatchNorm {
    #[track_caller]
    fn forward_t(&self, x: &Tensor, train: bool) -> Tensor {
        or_panic(self.f_forward_t(x, train))
    }
}

/// A convolution layer at one path and a batch norm layer at another. The activation of `conv` comes after both.
///
/// ```
/// use tch::nn::ModuleT;
/// use tch_ops::{Activation, ConvOptions, nn};
/// let store = tch::nn::VarStore::new(tch::Device::Cpu);
/// let (root, options) = (store.root(), ConvOptions::default().padding([1]).activation(Activation::Silu));
/// let conv = nn::ConvConfig::new(options).bias(false);
/// let layer = nn::f_conv_batch_norm([&root / "conv1", &root / "bn1"], 3, 8, &[3, 3], conv, Default::default())?;
/// assert_eq!(layer.forward_t(&tch::Tensor::randn([2, 3, 5, 5], tch::kind::FLOAT_CPU), true).size(), [2, 8, 5, 5]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_conv_batch_norm<'a>(
    [conv_path, norm_path]: [impl Borrow<Path<'a>>; 2],
    channels: i64,
    filters: i64,
    kernel: &[i64],
    conv: ConvConfig,
    norm: BatchNormConfig,
) -> Result<ConvBatchNorm> {
    super::build("nn::conv_batch_norm", || {
        require!(norm.channel_dim == 1, "norm.channel_dim", "1", norm.channel_dim);
        require!(!norm.relu, "norm.relu", "false, and the activation in the options of `conv`", true);
        norm.check()?;
        let conv = Conv::new(conv_path.borrow(), channels, filters, kernel, conv)?;
        Ok(ConvBatchNorm { conv, norm: super::f_batch_norm(norm_path, filters, norm)? })
    })
}

/// [`f_conv_batch_norm`], panicking on an error.
#[track_caller]
pub fn conv_batch_norm<'a>(
    paths: [impl Borrow<Path<'a>>; 2],
    channels: i64,
    filters: i64,
    kernel: &[i64],
    conv: ConvConfig,
    norm: BatchNormConfig,
) -> ConvBatchNorm {
    or_panic(f_conv_batch_norm(paths, channels, filters, kernel, conv, norm))
}
