//! libtorch's batch norm, native and cuDNN's. Both save the mean and `1 / sqrt(variance + eps)`, and so do we, so a
//! forward and a backward pass may have different servers.

use tch::{Kind, Tensor};

use super::{INPUT, Pass, Route, alignment, describe, is_plain, needs, on_device_of, output_mask};
use crate::accelerate::rule::Problem;
use crate::dispatch::{Args, Outputs, empty, sizes};
use crate::kernels::norm::{self, Forward, Reverse, Running, Settings};
use crate::ops::batch_norm::cpu;
use crate::sys::ffi;
use crate::tensor::check::{self, accumulator};
use crate::tensor::layout::Layout;
use crate::{Activation, Result};

/// Which of libtorch's two pairs of operators. They differ in their arguments' names, checks and outputs.
#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Native,
    Cudnn,
}

impl Backend {
    fn pick<T>(self, native: T, cudnn: T) -> T {
        if self == Self::Native { native } else { cudnn }
    }
}

pub const NATIVE_FORWARD: Route = Route {
    operator: "aten::native_batch_norm",
    input: INPUT,
    layer,
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, _, _| forward_problem(args, Backend::Native),
    serve: |_, args, _| forward(args, Backend::Native),
};

pub const CUDNN_FORWARD: Route = Route {
    operator: "aten::cudnn_batch_norm",
    problem: |args, _, _| forward_problem(args, Backend::Cudnn),
    serve: |_, args, _| forward(args, Backend::Cudnn),
    ..NATIVE_FORWARD
};

pub const NATIVE_BACKWARD: Route = Route {
    operator: "aten::native_batch_norm_backward",
    input: INPUT,
    layer,
    passes: |_| Ok(vec![Pass::Backward]),
    problem: |args, _, _| backward_problem(args, Backend::Native),
    serve: |_, args, _| backward(args, Backend::Native),
};

pub const CUDNN_BACKWARD: Route = Route {
    operator: "aten::cudnn_batch_norm_backward",
    problem: |args, _, _| backward_problem(args, Backend::Cudnn),
    serve: |_, args, _| backward(args, Backend::Cudnn),
    ..NATIVE_BACKWARD
};

fn layer(args: &Args) -> Result<String> {
    let is_training = args.bool("training").or_else(|_| args.bool("train")).unwrap_or(true);
    Ok(format!(
        "batch-norm {}{}",
        describe(args.tensor(INPUT)?)?,
        if is_training { "" } else { ", evaluation" }
    ))
}

/// Of a checked `x`.
fn settings(x: &Tensor, eps: f64, is_inverted: bool) -> Result<Settings> {
    needs(eps >= 0.0, "eps is negative")?;
    let layout = Layout::suggested_by(x)?;
    Ok(Settings {
        layout,
        sizes: layout.around(&x.size(), 1),
        eps,
        activation: Activation::None,
        is_inverted,
    })
}

fn check_per_channel(name: &str, tensor: &Tensor, x: &Tensor, kind: Kind) -> Result<()> {
    check::has_kind_and_shape(name, tensor, kind, &sizes(x)?[1..2])?;
    needs(tensor.is_contiguous(), "a tensor with one value per channel is strided")
}

/// What both passes need of x, the parameters and the running statistics.
fn check_layer(args: &Args, backend: Backend, is_training: bool, parameters: &[&str]) -> Result<()> {
    let x = args.tensor(INPUT)?;
    let (kind, shape) = check::floating_shape(INPUT, x, 2..=5, "[N, C, …] of up to 5 axes")?;
    needs(x.numel() > 0, "the batch is empty")?;
    needs(!is_training || x.numel() as i64 > shape[1].get()?, "a channel has only one value")?;
    // Then every kernel of libtorch gives its results the strides of x.
    needs(
        x.stride() == Layout::suggested_by(x)?.dense_strides(&x.size()),
        "the input is neither NCHW nor NHWC",
    )?;

    let has_running = args.has("running_mean")?;
    needs(
        has_running == args.has("running_var")? && (has_running || is_training),
        "a running statistic is missing",
    )?;
    let given = [parameters, &["running_mean", "running_var"]].concat().into_iter();
    let given: Vec<_> = given.filter_map(|name| Some((name, args.tensor(name).ok()?))).collect();
    let is_wide = given.first().is_some_and(|(_, first)| first.f_kind().is_ok_and(|first| first != kind));
    if backend == Backend::Cudnn {
        needs(kind != Kind::BFloat16, "cuDNN's batch norm refuses bf16")?;
        needs(parameters.iter().all(|name| args.tensor(name).is_ok()), "a parameter is missing")?;
    }
    let expected = if is_wide || backend == Backend::Cudnn { accumulator(kind) } else { kind };
    given.into_iter().try_for_each(|(name, tensor)| check_per_channel(name, tensor, x, expected))
}

fn forward_problem(args: &Args, backend: Backend) -> Result<Problem> {
    let (x, is_training) = (args.tensor(INPUT)?, args.bool("training")?);
    check_layer(args, backend, is_training, &["weight", "bias"])?;
    // The backward pass may be cuDNN's.
    let leaves_nothing_out = backend == Backend::Native || !is_training || ffi::cudnn_reserve_bytes(x)? == 0;
    needs(leaves_nothing_out, "cuDNN keeps data of its own for the backward pass")?;
    problem(x, backend, is_training, x)
}

fn forward(args: &Args, backend: Backend) -> Result<Outputs> {
    let (x, training) = (args.tensor(INPUT)?, args.bool("training")?);
    let settings = settings(x, args.float(backend.pick("eps", "epsilon"))?, training)?;
    let (kind, [outer, channels, inner]) = (x.f_kind()?, settings.sizes);
    let output = settings.layout.empty_like(x)?;
    let saves = training || backend == Backend::Native;
    let statistic = || empty(x, &[if saves { channels } else { 0 }.into()], accumulator(kind));
    let (mean, inverse) = (statistic()?, statistic()?);
    let reserve = (backend == Backend::Cudnn).then(|| empty(x, &[0.into()], Kind::Uint8)).transpose()?;

    let [weight, bias, running_mean, running_var] =
        ["weight", "bias", "running_mean", "running_var"].map(|name| args.optional_tensor(name));
    let (running_mean, running_var, own) = (running_mean?, running_var?, [Some(&mean), Some(&inverse)]);
    let momentum = args.float(backend.pick("momentum", "exponential_average_factor"))?;
    let running = running_mean.zip(running_var).map(|(mean, var)| Running {
        mean,
        var,
        momentum,
        count: outer * inner,
    });
    let [used_mean, used_var] = if training { own } else { [running_mean, running_var] };
    let pass = Forward {
        x,
        per_channel: [weight?, bias?, used_mean, used_var],
        residual: None,
        output: &output,
        training,
        sums: None,
        running: running.filter(|_| training),
        saved: if saves && !training { [own[0], None, own[1]] } else { [None; 3] },
    };
    on_device_of(x, [norm::forward, cpu::forward], |run| run(&settings, &pass))?;
    Ok([output, mean, inverse].into_iter().chain(reserve).map(Some).collect())
}

/// The arguments of either backward operator.
struct BackwardCall<'a> {
    grad: &'a Tensor,
    is_training: bool,
    /// Whether the gradients of x, the weight and the bias are asked for.
    asked: [bool; 3],
    /// The names of the mean and the variance to use.
    statistics: [&'static str; 2],
    /// Whether those are the saved ones, whose variance is inverted.
    uses_saved: bool,
}

impl<'a> BackwardCall<'a> {
    fn of(args: &'a Args, backend: Backend) -> Result<Self> {
        let is_training = backend == Backend::Cudnn || args.bool("train")?;
        let asked = if backend == Backend::Cudnn { [true; 3] } else { output_mask(args)? };
        // In evaluation, libtorch's kernel for all gradients at once reads the running statistics as they are now.
        let is_fused = asked[0] && (asked[1] || asked[2]);
        let uses_saved = is_training || (!is_fused && args.tensor("save_mean")?.numel() > 0);
        let statistics = match uses_saved {
            true => ["save_mean", backend.pick("save_invstd", "save_var")],
            false => ["running_mean", "running_var"],
        };
        let grad = args.tensor(backend.pick("grad_out", "grad_output"))?;
        Ok(Self { grad, is_training, asked, statistics, uses_saved })
    }
}

fn backward_problem(args: &Args, backend: Backend) -> Result<Problem> {
    let (x, call) = (args.tensor(INPUT)?, BackwardCall::of(args, backend)?);
    check_layer(args, backend, call.is_training, &["weight"])?;
    check::has_kind_and_shape("grad", call.grad, x.f_kind()?, &sizes(x)?)?;
    needs(call.asked.contains(&true), "no gradient is asked for")?;
    needs(args.has("weight")? || !(call.asked[1] || call.asked[2]), "it has a bias but no weight")?;
    for name in call.statistics.iter().filter(|_| call.uses_saved) {
        check_per_channel(name, args.tensor(name)?, x, accumulator(x.f_kind()?))?;
    }
    let is_only_nchw = x.is_contiguous() && !Layout::ChannelsLast.holds(x)?;
    needs(call.is_training || is_only_nchw, "in evaluation, libtorch changes the layout of this gradient")?;
    problem(x, backend, call.is_training, call.grad)
}

fn backward(args: &Args, backend: Backend) -> Result<Outputs> {
    let (x, call) = (args.tensor(INPUT)?, BackwardCall::of(args, backend)?);
    let settings = settings(x, args.float(backend.pick("eps", "epsilon"))?, call.uses_saved)?;
    let like_weight = || empty(x, &[settings.sizes[1].into()], args.tensor("weight")?.f_kind()?);
    let gradients = [
        call.asked[0].then(|| settings.layout.empty_like(x)).transpose()?,
        call.asked[1].then(like_weight).transpose()?,
        call.asked[2].then(like_weight).transpose()?,
    ];
    let [mean, var] = call.statistics.map(|name| args.tensor(name));
    let per_channel = [args.optional_tensor("weight")?, None, Some(mean?), Some(var?)];
    on_device_of(x, [norm::backward, cpu::backward], |run| {
        let [x_gradient, by_weight, by_bias] =
            gradients.each_ref().map(|by| by.as_ref().map(Tensor::shallow_clone));
        let pass = Reverse {
            grad: call.grad,
            x,
            per_channel,
            output: None,
            residual: None,
            training: call.is_training,
            x_gradient,
            masked_grad: None,
            per_channel_gradients: [by_weight, by_bias, None, None],
        };
        run(&settings, pass)
    })?;
    Ok(gradients.into())
}

/// `inner` counts a channel's values in one sample, `values` those in all, and `inputs` those of all channels; `alignment` is that of the innermost runs, in bytes.
pub const FEATURES: [&str; 10] =
    ["bytes", "cudnn", "nhwc", "is_plain", "alignment", "batch", "channels", "inner", "values", "inputs"];

/// `read` is what the pass reads besides x.
fn problem(x: &Tensor, backend: Backend, is_training: bool, read: &Tensor) -> Result<Problem> {
    let (layout, shape, bytes) = (Layout::suggested_by(x)?, x.size(), x.f_kind()?.elt_size_in_bytes() as i64);
    let inner = shape[2..].iter().product();
    let is_nhwc = layout == Layout::ChannelsLast || inner == 1;
    let values: [i64; FEATURES.len()] = [
        bytes,
        (backend == Backend::Cudnn).into(),
        is_nhwc.into(),
        (is_plain(layout, x)? && is_plain(layout, read)?).into(),
        alignment(if is_nhwc { shape[1] } else { inner }, bytes),
        shape[0],
        shape[1],
        inner,
        shape[0] * inner,
        x.numel() as i64,
    ];
    let family = if is_training { "batch-norm-train" } else { "batch-norm-eval" };
    Ok(Problem { family: family.into(), features: FEATURES.into_iter().zip(values).collect() })
}
