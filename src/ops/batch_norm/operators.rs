//! The batch norm operators, as the dispatcher sees them.

use tch::Tensor;

use super::check::{BatchNormCall, settings_of};
use super::cpu;
use crate::dispatch::{Args, Backward, Operator, Saves, empty};
use crate::error::require;
use crate::kernels::norm::{self, Forward, Reverse, Running, Settings};
use crate::ops::Builtin;
use crate::tensor::check;
use crate::tensor::wanted::{self, Wanted};
use crate::{Error, Result};

/// What the four public operators share.
struct Public;

impl Public {
    fn outputs(args: &Args, training: bool) -> Result<Vec<Tensor>> {
        let (call, x) = (BatchNormCall::of(args)?, args.tensor("x")?);
        check::eps(args)?;
        let mut outputs = vec![call.empty_like_x(x)?];
        if training {
            call.check_count()?;
            for _ in 0..2 {
                outputs.push(empty(x, &[call.channels()], check::accumulator(call.kind))?);
            }
        }
        Ok(outputs)
    }

    fn run(
        args: &Args,
        outputs: &[Tensor],
        is_relu6: bool,
        compute: fn(&Settings, &Forward) -> Result<()>,
    ) -> Result<()> {
        let (x, training) = (args.tensor("x")?, outputs.len() == 3);
        if x.numel() == 0 {
            return Ok(outputs[1..]
                .iter()
                .try_for_each(|statistic| statistic.shallow_clone().f_fill_(f64::NAN).map(drop))?);
        }
        let [mean, var] =
            if training { [&outputs[1], &outputs[2]] } else { [args.tensor("mean")?, args.tensor("var")?] };
        let per_channel =
            [args.optional_tensor("weight")?, args.optional_tensor("bias")?, Some(mean), Some(var)];
        let residual = if is_relu6 { None } else { args.optional_tensor("residual")? };
        compute(
            &settings_of(args, is_relu6)?,
            &Forward {
                x,
                per_channel,
                residual,
                output: &outputs[0],
                training,
                running: None,
                saved: [None; 2],
            },
        )
    }

    fn saves(args: &Args, is_relu6: bool) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight").argument("bias");
        // After a residual, only the output tells where the ReLU passed.
        Ok(if !is_relu6 && args.bool("relu")? && args.has("residual")? { saves.output(0) } else { saves })
    }

    fn backward(pass: &mut Backward, training: bool, is_relu6: bool) -> Result<()> {
        let (args, output) = (pass.args(), pass.output(0).ok());
        let [mean, var] = if training {
            [pass.output(1)?, pass.output(2)?]
        } else {
            [args.tensor("mean")?, args.tensor("var")?]
        };
        let masked = if output.is_some() { "residual" } else { "" };
        let [by_mean, by_var] = if training { [""; 2] } else { ["mean", "var"] };
        let wanted = Wanted::by(pass, ["x", masked, "weight", "bias", by_mean, by_var])?;
        let backward = if is_relu6 { Gradients::<true>::call } else { Gradients::<false>::call };
        let gradients = backward(&[
            pass.grad(0)?.into(),
            args.tensor("x")?.into(),
            args.optional_tensor("weight")?.into(),
            args.optional_tensor("bias")?.into(),
            mean.into(),
            var.into(),
            output.into(),
            args.float("eps")?.into(),
            args.int("channel_dim")?.into(),
            (is_relu6 || args.bool("relu")?).into(),
            training.into(),
            wanted.flags(),
        ])?;
        if !is_relu6 && masked.is_empty() && pass.needs("residual")? {
            pass.set("residual", pass.grad(0)?.shallow_clone())?;
        }
        wanted.deliver(pass, gradients)
    }
}

pub struct Train<const RELU6: bool>;

impl<const RELU6: bool> Operator for Train<RELU6> {
    const SCHEMA: &str = if RELU6 {
        "tch_ops::batch_norm_relu6(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-05, int channel_dim=1) \
         -> (Tensor, Tensor, Tensor)"
    } else {
        "tch_ops::batch_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-05, \
         int channel_dim=1, Tensor? residual=None, bool relu=False) -> (Tensor, Tensor, Tensor)"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        Public::outputs(args, true)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Public::run(args, outputs, RELU6, cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Public::run(args, outputs, RELU6, norm::forward)
    }

    fn saves(args: &Args) -> Result<Saves> {
        Ok(Public::saves(args, RELU6)?.output(1).output(2).non_differentiable(1).non_differentiable(2))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        Public::backward(pass, true, RELU6)
    }
}

pub struct Eval<const RELU6: bool>;

impl<const RELU6: bool> Operator for Eval<RELU6> {
    const SCHEMA: &str = if RELU6 {
        "tch_ops::batch_norm_eval_relu6(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, \
         float eps=1e-05, int channel_dim=1) -> Tensor"
    } else {
        "tch_ops::batch_norm_eval(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, \
         float eps=1e-05, int channel_dim=1, Tensor? residual=None, bool relu=False) -> Tensor"
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        args.tensor("mean").and(args.tensor("var"))?;
        Public::outputs(args, false)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Public::run(args, outputs, RELU6, cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Public::run(args, outputs, RELU6, norm::forward)
    }

    fn saves(args: &Args) -> Result<Saves> {
        Ok(Public::saves(args, RELU6)?.argument("mean").argument("var"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        Public::backward(pass, false, RELU6)
    }
}

/// `wanted` flags x, the gradient before the ReLU, the weight, the bias, the mean and the variance.
/// `output` is given if a residual came before the ReLU.
pub struct Gradients<const RELU6: bool>;

impl<const RELU6: bool> Gradients<RELU6> {
    fn run(args: &Args, outputs: &[Tensor], compute: fn(&Settings, Reverse) -> Result<()>) -> Result<()> {
        let (x, mut gradients) = (args.tensor("x")?, wanted::spread(args, outputs)?);
        if x.numel() == 0 {
            return wanted::zero(&mut gradients);
        }
        let [x_gradient, masked_grad, per_channel_gradients @ ..]: [_; 6] = gradients;
        let (weight, bias) = (args.optional_tensor("weight")?, args.optional_tensor("bias")?);
        let pass = Reverse {
            grad: args.tensor("grad")?,
            x,
            per_channel: [weight, bias, Some(args.tensor("mean")?), Some(args.tensor("var")?)],
            output: args.optional_tensor("output")?,
            training: args.bool("training")?,
            x_gradient,
            masked_grad,
            per_channel_gradients,
        };
        compute(&settings_of(args, RELU6)?, pass)
    }
}

macro_rules! gradients_schema {
    ($name:literal) => {
        concat!(
            $name,
            "(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, Tensor? output, \
             float eps, int channel_dim, bool relu, bool training, int[] wanted) -> Tensor[]"
        )
    };
}

impl<const RELU6: bool> Operator for Gradients<RELU6> {
    const SCHEMA: &str = if RELU6 {
        gradients_schema!("tch_ops::_batch_norm_relu6_backward")
    } else {
        gradients_schema!("tch_ops::_batch_norm_backward")
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (call, x) = (BatchNormCall::of(args)?, args.tensor("x")?);
        wanted::allocate::<6>(args, |index| match index {
            0 => call.empty_like_x(x),
            1 => call.empty_like_x(args.tensor("output")?),
            _ => empty(
                x,
                &[call.channels()],
                args.tensor(["weight", "bias", "mean", "var"][index - 2])?.f_kind()?,
            ),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::backward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, norm::backward)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        let [train, eval] =
            ["batch_norm", "batch_norm_eval"].map(|name| [name, if RELU6 { "_relu6" } else { "" }].concat());
        Err(Error::new(format_args!(
            "{train} has no second derivative, nor has {eval}, batch_norm_act or conv_batch_norm"
        )))
    }
}

/// Only the shape of `x` is read.
pub struct Update;

impl Update {
    fn run(args: &Args, update: fn(Running, [&Tensor; 2], &Tensor) -> Result<()>) -> Result<()> {
        let (x, momentum) = (args.tensor("x")?, args.float("momentum")?);
        if x.numel() == 0 {
            return Ok(());
        }
        let batch = [args.tensor("mean")?, args.tensor("var")?];
        let (mean, var) = (args.tensor("running_mean")?, args.tensor("running_var")?);
        update(Running { mean, var, momentum, count: (x.numel() / batch[0].numel()) as i64 }, batch, x)
    }
}

impl Operator for Update {
    const SCHEMA: &str = "tch_ops::_batch_norm_update(Tensor(a!) running_mean, Tensor(b!) running_var, Tensor mean, \
                          Tensor var, Tensor x, int channel_dim, float momentum) -> ()";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        for name in ["running_mean", "running_var"] {
            require!(args.tensor(name)?.is_contiguous(), name, "a contiguous tensor", "a strided one");
        }
        BatchNormCall::of(args)?.check_count().map(|()| vec![])
    }

    fn cpu(args: &Args, _: &mut [Tensor]) -> Result<()> {
        Self::run(args, cpu::update)
    }

    fn cuda(args: &Args, _: &mut [Tensor]) -> Result<()> {
        Self::run(args, norm::update)
    }
}
