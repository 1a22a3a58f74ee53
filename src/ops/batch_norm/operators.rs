//! The batch norm operators, as the dispatcher sees them. They differ only in how their schemas name things.

use tch::Tensor;

use super::check::{BatchNormCall, settings_of};
use super::{ActGradients, Gradients, cpu};
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty};
use crate::error::require;
use crate::kernels::norm::{self, Forward, Running, Settings};
use crate::ops::Builtin;
use crate::tensor::check;
use crate::tensor::wanted::Wanted;
use crate::{Activation, Result};

/// How a schema says what follows the normalisation.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// By `residual` and `relu`.
    Relu,
    /// By its name alone, and without a residual.
    Relu6,
    /// By `residual` and `activation`.
    Named,
}

impl Ending {
    pub const fn of(is_relu6: bool) -> Self {
        if is_relu6 { Self::Relu6 } else { Self::Relu }
    }

    pub fn activation(self, args: &Args) -> Result<Activation> {
        match self {
            Self::Relu => Ok(if args.bool("relu")? { Activation::Relu } else { Activation::None }),
            Self::Relu6 => Ok(Activation::Relu6),
            Self::Named => Activation::of(args),
        }
    }
}

/// Adds what the backward pass needs to find the activation's input.
pub fn activation_needs(saves: Saves, activation: Activation, has_residual: bool) -> Saves {
    match activation {
        _ if activation == Activation::None || !has_residual => saves,
        // The next layer keeps the output anyway, and that tells where a ReLU passed.
        Activation::Relu => saves.output(0),
        _ => saves.argument("residual"),
    }
}

/// What the public operators share.
#[derive(Clone, Copy)]
struct Public {
    ending: Ending,
    training: bool,
}

impl Public {
    fn outputs(self, args: &Args) -> Result<Vec<Tensor>> {
        let (call, x) = (BatchNormCall::of(args)?, args.tensor("x")?);
        check::eps(args).and(self.ending.activation(args))?;
        let mut outputs = vec![call.empty_like_x(x)?];
        if self.training {
            call.check_count()?;
        }
        for name in ["mean", "var"] {
            let kind =
                if self.training { check::accumulator(call.kind) } else { args.tensor(name)?.f_kind()? };
            if self.training || self.ending == Ending::Named {
                outputs.push(empty(x, &[call.channels()], kind)?);
            }
        }
        Ok(outputs)
    }

    fn run(
        self,
        args: &Args,
        outputs: &mut [Tensor],
        compute: fn(&Settings, &Forward) -> Result<()>,
    ) -> Result<()> {
        let (x, training) = (args.tensor("x")?, self.training);
        if x.numel() == 0 {
            for (statistic, name) in outputs[1..].iter_mut().zip(["mean", "var"]) {
                if training {
                    statistic.f_fill_(f64::NAN).map(drop)
                } else {
                    statistic.f_copy_(args.tensor(name)?)
                }?;
            }
            return Ok(());
        }
        let [mean, var] =
            if training { [&outputs[1], &outputs[2]] } else { [args.tensor("mean")?, args.tensor("var")?] };
        let pass = Forward {
            x,
            per_channel: [
                args.optional_tensor("weight")?,
                args.optional_tensor("bias")?,
                Some(mean),
                Some(var),
            ],
            residual: args.tensor_if_declared("residual")?,
            output: &outputs[0],
            training,
            sums: None,
            running: None,
            saved: if training { [None; 3] } else { [outputs.get(1), outputs.get(2), None] },
        };
        compute(&settings_of(args, self.ending.activation(args)?)?, &pass)
    }

    fn saves(self, args: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight").argument("bias");
        let has_residual = args.tensor_if_declared("residual")?.is_some();
        let saves = activation_needs(saves, self.ending.activation(args)?, has_residual);
        let saves =
            if self.training { saves.output(1).output(2) } else { saves.argument("mean").argument("var") };
        let has_statistics = self.training || self.ending == Ending::Named;
        Ok(if has_statistics { saves.non_differentiable(1).non_differentiable(2) } else { saves })
    }

    fn backward(self, pass: &mut Backward) -> Result<()> {
        let (Self { ending, training }, args) = (self, pass.args());
        let [mean, var] = if training {
            [pass.output(1)?, pass.output(2)?]
        } else {
            [args.tensor("mean")?, args.tensor("var")?]
        };
        let (activation, output) = (ending.activation(args)?, pass.output(0).ok());
        // What was not saved is absent here.
        let residual = args.tensor_if_declared("residual")?;
        let is_masked = output.or(residual).is_some();
        let [by_mean, by_var] = if training { [""; 2] } else { ["mean", "var"] };
        let masked = if is_masked { "residual" } else { "" };
        let wanted = Wanted::by(pass, ["x", masked, "weight", "bias", by_mean, by_var])?;

        let (weight, bias) = (args.optional_tensor("weight")?, args.optional_tensor("bias")?);
        let tensors =
            [Some(pass.grad(0)?), Some(args.tensor("x")?), weight, bias, Some(mean), Some(var), output];
        let mut arguments = Vec::from(tensors.map(Value::from));
        arguments.extend([args.float("eps")?.into(), args.int("channel_dim")?.into()]);
        arguments.push(if ending == Ending::Named {
            activation.into()
        } else {
            (activation != Activation::None).into()
        });
        arguments.extend([training.into(), wanted.flags()]);
        let gradients = match ending {
            Ending::Relu => Gradients::<false>::call(&arguments)?,
            Ending::Relu6 => Gradients::<true>::call(&arguments)?,
            Ending::Named => {
                arguments.push(residual.into());
                ActGradients::call(&arguments)?
            }
        };
        if args.declares("residual") && !is_masked && pass.needs("residual")? {
            pass.set("residual", pass.grad(0)?.shallow_clone())?;
        }
        wanted.deliver(pass, gradients)
    }
}

/// The methods of a public operator, from the [`Public`] that its arguments give.
macro_rules! public_methods {
    ($of:expr) => {
        fn outputs(args: &Args) -> Result<Vec<Tensor>> {
            $of(args)?.outputs(args)
        }

        fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
            $of(args)?.run(args, outputs, cpu::forward)
        }

        fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
            $of(args)?.run(args, outputs, norm::forward)
        }

        fn saves(args: &Args) -> Result<Saves> {
            $of(args)?.saves(args)
        }

        fn backward(pass: &mut Backward) -> Result<()> {
            $of(pass.args())?.backward(pass)
        }
    };
}

fn fixed<const RELU6: bool, const TRAINING: bool>(_: &Args) -> Result<Public> {
    Ok(Public { ending: Ending::of(RELU6), training: TRAINING })
}

fn named(args: &Args) -> Result<Public> {
    let [has_mean, has_var] = [args.has("mean")?, args.has("var")?];
    require!(
        has_mean == has_var,
        if has_mean { "var" } else { "mean" },
        "both `mean` and `var`, or neither",
        "only one"
    );
    Ok(Public { ending: Ending::Named, training: !has_mean })
}

pub struct BatchNormAct;

impl Operator for BatchNormAct {
    const SCHEMA: &str = "tch_ops::batch_norm_act(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean=None, \
                          Tensor? var=None, float eps=1e-05, int channel_dim=1, Tensor? residual=None, \
                          str activation=\"none\") -> (Tensor, Tensor, Tensor)";

    public_methods!(named);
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

    public_methods!(fixed::<RELU6, true>);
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

    public_methods!(fixed::<RELU6, false>);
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
