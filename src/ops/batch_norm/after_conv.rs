//! The operator under `conv_batch_norm` in 2D, whose convolution takes the statistics' sums in its epilogue.

use tch::Tensor;

use super::check::check_count;
use super::operators::activation_needs;
use super::{ActGradients, cpu};
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty};
use crate::error::require;
use crate::kernels::norm::{self, Forward, Running, Settings};
use crate::kernels::{Fusion, depthwise};
use crate::ops::Builtin;
use crate::ops::conv::check::ConvCall;
use crate::ops::conv::{self, f_conv2d, set_some};
use crate::sys::is_grad_enabled;
use crate::tensor::{check, wanted};
use crate::{Activation, Conv2dOptions, Result, Window};

pub fn checked(args: &Args) -> Result<ConvCall<'_>> {
    ConvCall::new(args.tensor("x")?, args.tensor("weight")?, Window::of(args)?, Some(args.int("groups")?))
}

/// Checks what follows the convolution, which has these tensors of one value for each filter.
pub fn check_norm(args: &Args, conv: &ConvCall, per_channel: [&str; 4]) -> Result<()> {
    for name in per_channel {
        check::parameter(args, name, conv.kind, conv.filters.into())?;
    }
    if let Some(residual) = args.optional_tensor("residual")? {
        check::has_kind_and_shape("residual", residual, conv.kind, &conv.output_shape)?;
    }
    check::eps(args).and(Activation::of(args)).map(drop)
}

/// Like libtorch's batch norm, it moves running statistics without its schema saying so; only the layer gives it any.
/// Its results are the output, the mean, the variance, and the convolution for the backward pass.
pub struct AfterConv;

impl AfterConv {
    /// `convolve` may give the partial sums of its result.
    fn run(
        args: &Args,
        outputs: &mut [Tensor],
        convolve: impl FnOnce(&ConvCall, &mut Tensor) -> Result<Option<Tensor>>,
        normalise: fn(&Settings, &Forward) -> Result<()>,
    ) -> Result<()> {
        let (conv, [output, mean, var, x]) = (checked(args)?, outputs) else {
            unreachable!("it has four results")
        };
        if output.numel() == 0 {
            return Ok([mean, var]
                .into_iter()
                .try_for_each(|statistic| statistic.f_fill_(f64::NAN).map(drop))?);
        }
        let sums = convolve(&conv, x)?;
        let (layout, eps, activation) = (conv.layout, args.float("eps")?, Activation::of(args)?);
        let settings =
            Settings { layout, sizes: layout.around(&x.size(), 1), eps, activation, is_inverted: false };
        let running = args.optional_tensor("running_mean")?.zip(args.optional_tensor("running_var")?);
        let (momentum, count) = (args.float("momentum")?, settings.sizes[0] * settings.sizes[2]);
        let pass = Forward {
            x,
            per_channel: [
                args.optional_tensor("scale")?,
                args.optional_tensor("offset")?,
                Some(mean),
                Some(var),
            ],
            residual: args.optional_tensor("residual")?,
            output,
            training: true,
            sums: sums.as_ref(),
            running: running.map(|(mean, var)| Running { mean, var, momentum, count }),
            saved: [None; 3],
        };
        normalise(&settings, &pass)
    }
}

impl Operator for AfterConv {
    const SCHEMA: &str = "tch_ops::_conv_batch_norm(Tensor x, Tensor weight, Tensor? scale, Tensor? offset, int[2] stride, \
                          int[2] padding, int[2] dilation, int groups, float eps, Tensor? residual, str activation, \
                          Tensor? running_mean=None, Tensor? running_var=None, float momentum=0.0) \
                          -> (Tensor, Tensor, Tensor, Tensor)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = checked(args)?;
        check_norm(args, &conv, ["scale", "offset", "running_mean", "running_var"])?;
        for name in ["running_mean", "running_var"] {
            let is_contiguous = args.optional_tensor(name)?.is_none_or(Tensor::is_contiguous);
            require!(is_contiguous, name, "a contiguous tensor", "a strided one");
        }
        check_count(&conv.output_shape, 1)?;
        let statistic = || empty(conv.x, &conv.output_shape[1..2], check::accumulator(conv.kind));
        Ok(vec![conv.output(None, true)?, statistic()?, statistic()?, conv.output(None, true)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(
            args,
            outputs,
            |conv, y| conv::cpu::forward(conv, Fusion::default(), y).map(|()| None),
            cpu::forward,
        )
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let convolve = |conv: &ConvCall, y: &mut Tensor| match conv.is_depthwise {
            true => depthwise::summing_forward(&conv.geometry()?.into(), [conv.x, conv.weight], y),
            false => conv::dense_launches(conv)?.summing().forward(conv.x, conv.weight, Fusion::default(), y),
        };
        Self::run(args, outputs, convolve, norm::forward)
    }

    fn saves(args: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight").argument("scale").argument("offset");
        let saves = (1..4).fold(saves, |saves, index| saves.output(index).non_differentiable(index));
        Ok(activation_needs(saves, Activation::of(args)?, args.has("residual")?))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (args, conv) = (pass.args(), checked(pass.args())?);
        let (window, groups, needed) =
            (conv.window, conv.groups, [pass.needs("x")?, pass.needs("weight")?, false]);
        // Autograd must see that the gradients depend on it, or a second derivative would leave that out.
        let convolved = match is_grad_enabled() {
            true => f_conv2d(conv.x, conv.weight, None, Conv2dOptions { window, groups, relu: false })?,
            false => pass.output(3)?.shallow_clone(),
        };
        let (scale, offset) = (args.optional_tensor("scale")?, args.optional_tensor("offset")?);
        let (output, residual, grad) =
            (pass.output(0).ok(), args.optional_tensor("residual")?, pass.grad(0)?);
        let (is_masked, needs_residual) = (output.or(residual).is_some(), pass.needs("residual")?);
        let flags = [
            needed.contains(&true),
            is_masked && needs_residual,
            pass.needs("scale")?,
            pass.needs("offset")?,
            false,
            false,
        ];
        let tensors = [
            Some(grad),
            Some(&convolved),
            scale,
            offset,
            Some(pass.output(1)?),
            Some(pass.output(2)?),
            output,
        ];
        let mut arguments = Vec::from(tensors.map(Value::from));
        arguments.extend([args.float("eps")?.into(), 1.into(), Activation::of(args)?.into(), true.into()]);
        arguments.extend([wanted::flags(&flags), residual.into()]);
        let [by_convolved, masked, by_scale, by_offset, ..] =
            wanted::placed(flags, ActGradients::call(&arguments)?);
        let by_residual = masked.or_else(|| needs_residual.then(|| grad.shallow_clone()));
        let gradients = by_convolved
            .map(|grad| conv::gradients([&grad, conv.x, conv.weight], window, Some(groups), needed));
        let [by_x, by_weight, _] = wanted::placed(needed, gradients.transpose()?.unwrap_or_default());
        let results = [
            ("x", by_x),
            ("weight", by_weight),
            ("scale", by_scale),
            ("offset", by_offset),
            ("residual", by_residual),
        ];
        set_some(pass, results.map(|(name, gradient)| (name, gradient.map(Ok))))
    }
}
