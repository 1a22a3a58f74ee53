//! Batch norm.

mod config;

use std::ffi::c_void;

use config::NormProblem;
use tch::{Kind, Tensor};

use super::choice::choose;
use super::copy::arranged;
use super::sizes::{Alignment, partial_sum_sharers};
use super::target::{Target, address, scratch};
use crate::Result;
use crate::sys::abi::norm::{
    BackwardParams, ForwardParams, Normalisation, PerChannel, RunningStatistics, Schedule, Tiling,
    UpdateParams,
};
use crate::tensor::activation::Activation;
use crate::tensor::check::accumulator;
use crate::tensor::layout::Layout;

/// What the two devices' paths need besides tensors. In `layout`, the data is `[outer][channels][inner]`.
pub struct Settings {
    pub layout: Layout,
    pub sizes: [i64; 3],
    pub eps: f64,
    pub activation: Activation,
    /// Whether `1 / sqrt(variance + eps)` stands in for the variance, as in what libtorch saves.
    pub is_inverted: bool,
}

/// Contiguous running statistics, and how far a batch moves them.
#[derive(Clone, Copy)]
pub struct Running<'a> {
    pub mean: &'a Tensor,
    pub var: &'a Tensor,
    pub momentum: f64,
    /// The batch's values in each channel.
    pub count: i64,
}

impl Running<'_> {
    pub fn unbiasing(&self) -> f64 {
        self.count as f64 / (self.count - 1) as f64
    }

    fn params(self) -> RunningStatistics {
        let [mean, var] = [self.mean, self.var].map(|tensor| PerChannel::of(Some(tensor)));
        RunningStatistics { mean, var, momentum: self.momentum, unbiasing: self.unbiasing() }
    }
}

/// The tensors of a forward pass. In training, the statistics are written.
pub struct Forward<'a> {
    pub x: &'a Tensor,
    /// The weight, the bias, the mean and the variance.
    pub per_channel: [Option<&'a Tensor>; 4],
    pub residual: Option<&'a Tensor>,
    pub output: &'a Tensor,
    pub training: bool,
    /// For training on a GPU: partial sums of the values and of their squares, in f64 as `[split][channel][2]`.
    pub sums: Option<&'a Tensor>,
    /// Training moves them.
    pub running: Option<Running<'a>>,
    /// Evaluation writes the mean, the variance and `1 / sqrt(variance + eps)` into these contiguous tensors.
    pub saved: [Option<&'a Tensor>; 3],
}

/// The tensors of a backward pass.
pub struct Reverse<'a> {
    pub grad: &'a Tensor,
    pub x: &'a Tensor,
    pub per_channel: [Option<&'a Tensor>; 4],
    /// After a residual, a ReLU has the output. Other activations have the residual itself.
    pub output: Option<&'a Tensor>,
    pub residual: Option<&'a Tensor>,
    pub training: bool,
    pub x_gradient: Option<Tensor>,
    /// The gradient before the activation, which is the residual's.
    pub masked_grad: Option<Tensor>,
    pub per_channel_gradients: [Option<Tensor>; 4],
}

impl PerChannel {
    pub(super) fn of(tensor: Option<&Tensor>) -> Self {
        let is_wide = tensor.map(Tensor::kind).is_some_and(|kind| kind == accumulator(kind));
        Self { data: address(tensor), is_wide: is_wide.into() }
    }
}

/// The parameters that both passes have, and the tensors that own their memory.
struct Shared {
    tiling: Tiling,
    norm: Normalisation,
    /// Room for the pairs of f64 that the pass asked for.
    spare: *mut c_void,
    _owners: [Option<Tensor>; 5],
}

impl Shared {
    fn new(
        problem: &NormProblem,
        settings: &Settings,
        x: &Tensor,
        per_channel: [Option<&Tensor>; 4],
        spare: i64,
    ) -> Result<Self> {
        let (config, mut owners) = (choose(problem)?, [const { None }; 5]);
        for (owner, tensor) in owners.iter_mut().zip(per_channel) {
            *owner = tensor.filter(|tensor| !tensor.is_contiguous()).map(Tensor::f_contiguous).transpose()?;
        }
        let [weight, bias, mean, var] =
            std::array::from_fn(|i| PerChannel::of(owners[i].as_ref().or(per_channel[i])));
        let Settings { eps, activation, is_inverted, .. } = *settings;
        let (activation, is_inverted) = (activation.into(), is_inverted.into());
        let norm = Normalisation { weight, bias, mean, var, eps, activation, is_inverted };
        // One allocation serves both, since the host bounds small layers.
        let (mut tiling, pairs) = (config.tiling, spare + config.partials);
        owners[4] = (pairs > 0).then(|| scratch(x, &[pairs, 2], Kind::Double)).transpose()?;
        let start = address(owners[4].as_ref());
        if let Some(scratch) = owners[4].as_mut().filter(|_| config.partials > 0) {
            tiling.partials = start.wrapping_byte_add(16 * spare as usize);
            if tiling.schedule == Schedule::Resident {
                let _ = scratch.f_zero_()?;
            }
        }
        Ok(Self {
            tiling,
            norm,
            spare: if spare > 0 { start } else { std::ptr::null_mut() },
            _owners: owners,
        })
    }
}

pub fn forward(settings: &Settings, pass: &Forward) -> Result<()> {
    let (x, target) = (arranged(settings.layout, pass.x)?, Target::of(pass.x)?);
    let residual = pass.residual.map(|residual| arranged(settings.layout, residual)).transpose()?;
    let addresses @ [x_data, residual, output] =
        [Some(&x), residual.as_ref(), Some(pass.output)].map(address);
    let problem = NormProblem {
        card: target.card,
        kind: x.f_kind()?,
        sizes: settings.sizes,
        activation: settings.activation,
        alignment: Alignment::of(addresses),
        is_backward: false,
        sums: pass.training && pass.sums.is_none(),
        maps: true,
    };
    let shared = Shared::new(&problem, settings, &x, pass.per_channel, 0)?;
    let given_splits = pass.sums.map_or(0, |sums| sums.size()[0]);
    let [saved_mean, saved_var, saved_inverse] = pass.saved.map(PerChannel::of);
    // SAFETY: all tensors of the data's shape are dense in the layout, and `shared` owns the others.
    unsafe {
        ForwardParams {
            tiling: shared.tiling,
            norm: shared.norm,
            x: x_data,
            residual,
            output,
            running: pass.running.map(Running::params).unwrap_or_default(),
            saved_mean,
            saved_var,
            saved_inverse,
            given_sums: address(pass.sums),
            given_splits: given_splits as i32,
            given_sharers: partial_sum_sharers(settings.sizes[1], given_splits),
            starts_early: (x.numel() <= 1 << 22).into(),
            training: pass.training.into(),
        }
        .launch(&target)
    }
}

pub fn backward(settings: &Settings, pass: Reverse) -> Result<()> {
    let (x, grad, target) =
        (arranged(settings.layout, pass.x)?, arranged(settings.layout, pass.grad)?, Target::of(pass.x)?);
    let [stored, residual] = [pass.output, pass.residual]
        .map(|tensor| tensor.map(|tensor| arranged(settings.layout, tensor)).transpose());
    let (stored, residual) = (stored?, residual?);
    // If nobody wants it, the output's mask waits where the input's gradient will replace it.
    let masked = pass.masked_grad.as_ref().or(stored.as_ref().and(pass.x_gradient.as_ref()));
    let addresses @ [x_data, grad, output, residual, masked_grad, x_gradient] =
        [Some(&x), Some(&grad), stored.as_ref(), residual.as_ref(), masked, pass.x_gradient.as_ref()]
            .map(address);
    let problem = NormProblem {
        card: target.card,
        kind: x.f_kind()?,
        sizes: settings.sizes,
        activation: settings.activation,
        alignment: Alignment::of(addresses),
        is_backward: true,
        sums: pass.training || masked.is_some() || pass.per_channel_gradients.iter().any(Option::is_some),
        maps: pass.x_gradient.is_some(),
    };
    let shared = Shared::new(
        &problem,
        settings,
        &x,
        pass.per_channel,
        if pass.training { settings.sizes[1] } else { 0 },
    )?;
    let [weight_gradient, bias_gradient, mean_gradient, var_gradient] =
        pass.per_channel_gradients.each_ref().map(|gradient| PerChannel::of(gradient.as_ref()));
    let params = BackwardParams {
        tiling: shared.tiling,
        norm: shared.norm,
        grad,
        x: x_data,
        output,
        residual,
        masked_grad,
        x_gradient,
        weight_gradient,
        bias_gradient,
        mean_gradient,
        var_gradient,
        corrections: shared.spare,
        sums: problem.sums.into(),
    };
    // SAFETY: all tensors of the data's shape are dense in the layout, and `shared` owns the others.
    unsafe { params.launch(&target) }
}

/// `x` gives the type that the statistics may have besides its accumulator's.
pub fn update(running: Running, batch: [&Tensor; 2], x: &Tensor) -> Result<()> {
    let (batch, channels) = ([batch[0].f_contiguous()?, batch[1].f_contiguous()?], batch[0].numel() as i64);
    let [mean, var] = batch.each_ref().map(|tensor| PerChannel::of(Some(tensor)));
    // SAFETY: all four are contiguous, and their lengths and types were checked.
    unsafe { UpdateParams { running: running.params(), mean, var, channels }.launch(&Target::of(x)?) }
}
