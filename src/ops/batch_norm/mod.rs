//! Batch normalisation, fused with a residual and a ReLU, or with a ReLU6.

mod cpu;
mod cuda;
mod plan;

use plan::{Activation, Plan};
use tch::Tensor;

use super::host::with_real;
use super::wanted::{self, Wanted};
use super::{Builtin, check, panicking};
use crate::dispatch::{Args, Backward, Operator, Saves, Value, empty, exactly};
use crate::error::require;
use crate::{Error, Result};

/// The settings of [`f_batch_norm`] and [`f_batch_norm_eval`].
#[derive(Debug, Clone, Copy)]
pub struct BatchNormOptions<'a> {
    /// Added to the variance: 1e-5 by default.
    pub eps: f64,
    /// The axis of the channels: 1 by default, and 0 for the CHWN layout.
    pub channel_dim: i64,
    /// Added after the normalisation. It has the shape and type of `x`.
    pub residual: Option<&'a Tensor>,
    /// Whether a ReLU comes last.
    pub relu: bool,
}

impl Default for BatchNormOptions<'_> {
    fn default() -> Self {
        Self { eps: 1e-5, channel_dim: 1, residual: None, relu: false }
    }
}

impl BatchNormOptions<'_> {
    fn after<const N: usize>(&self, tensors: [Option<&Tensor>; N]) -> Vec<Value> {
        let settings = [self.eps.into(), self.channel_dim.into(), self.residual.into(), self.relu.into()];
        tensors.into_iter().map(Value::from).chain(settings).collect()
    }
}

/// Normalises each channel by its own statistics: `relu((x - mean) / sqrt(var + eps) * weight + bias + residual)`.
///
/// Returns that, the mean and the biased variance. The last two carry no gradient, are f32 beside a half input,
/// and are NaN for an empty batch. The weight and the bias may be f32 beside a half input too.
/// `x` has two axes or more, and more than one value per channel. Channels-last in gives channels-last out.
/// It has no second derivative.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0, 5.0]).view([2, 1]);
/// let options = tch_ops::BatchNormOptions { eps: 0.0, ..Default::default() };
/// let (y, mean, var) = tch_ops::f_batch_norm(&x, None, None, options)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [-1., 1.]);
/// assert_eq!([mean.double_value(&[0]), var.double_value(&[0])], [3., 4.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    exactly(Train::<false>::call(&options.after([Some(x), weight, bias]))?).map(Into::into)
}
panicking!(batch_norm = f_batch_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, options: BatchNormOptions) -> (Tensor, Tensor, Tensor));

/// [`f_batch_norm`] with given statistics, which get gradients if they ask.
///
/// ```
/// let one = |value: f64| tch::Tensor::from_slice(&[value]);
/// let options = tch_ops::BatchNormOptions { eps: 0.0, ..Default::default() };
/// let y = tch_ops::f_batch_norm_eval(&one(7.0).view([1, 1]), None, None, &one(1.0), &one(4.0), options)?;
/// assert_eq!(y.double_value(&[0, 0]), 3.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_eval(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    mean: &Tensor,
    var: &Tensor,
    options: BatchNormOptions,
) -> Result<Tensor> {
    Eval::<false>::call_one(&options.after([Some(x), weight, bias, Some(mean), Some(var)]))
}
panicking!(batch_norm_eval = f_batch_norm_eval(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, mean: &Tensor, var: &Tensor, options: BatchNormOptions) -> Tensor);

/// [`f_batch_norm`] followed by MobileNet's `min(relu(y), 6)`, in the same pass over memory.
///
/// ```
/// let (x, weight) = (tch::Tensor::from_slice(&[1.0, 5.0]).view([2, 1]), tch::Tensor::from_slice(&[9.0]));
/// let (y, _mean, _var) = tch_ops::f_batch_norm_relu6(&x, Some(&weight), None, 1e-5, 1)?;
/// assert_eq!(Vec::<f64>::try_from(y.view(-1))?, [0., 6.]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_relu6(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
    channel_dim: i64,
) -> Result<(Tensor, Tensor, Tensor)> {
    exactly(Train::<true>::call(&[x.into(), weight.into(), bias.into(), eps.into(), channel_dim.into()])?)
        .map(Into::into)
}
panicking!(batch_norm_relu6 = f_batch_norm_relu6(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, channel_dim: i64) -> (Tensor, Tensor, Tensor));

/// [`f_batch_norm_relu6`] with given statistics, which get gradients if they ask.
///
/// ```
/// let one = |value: f64| tch::Tensor::from_slice(&[value]);
/// let y = tch_ops::f_batch_norm_eval_relu6(&one(21.0).view([1, 1]), None, None, &one(1.0), &one(4.0), 1e-5, 1)?;
/// assert_eq!(y.double_value(&[0, 0]), 6.0);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_batch_norm_eval_relu6(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    mean: &Tensor,
    var: &Tensor,
    eps: f64,
    channel_dim: i64,
) -> Result<Tensor> {
    Eval::<true>::call_one(&[
        x.into(),
        weight.into(),
        bias.into(),
        mean.into(),
        var.into(),
        eps.into(),
        channel_dim.into(),
    ])
}
panicking!(batch_norm_eval_relu6 = f_batch_norm_eval_relu6(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, mean: &Tensor, var: &Tensor, eps: f64, channel_dim: i64) -> Tensor);

/// Moves the running mean and unbiased variance toward the statistics that [`f_batch_norm`] gave for `x`.
pub(crate) fn update_running(
    running: [&Tensor; 2],
    batch: [&Tensor; 2],
    x: &Tensor,
    channel_dim: i64,
    momentum: f64,
) -> Result<()> {
    let tensors = running.into_iter().chain(batch).map(Value::from);
    Update::call(
        &tensors.chain([x.f_detach()?.into(), channel_dim.into(), momentum.into()]).collect::<Vec<_>>(),
    )
    .map(drop)
}

/// The tensors of a forward pass. In training, the statistics are written.
struct Forward<'a> {
    x: &'a Tensor,
    /// The weight, the bias, the mean and the variance.
    per_channel: [Option<&'a Tensor>; 4],
    residual: Option<&'a Tensor>,
    output: &'a Tensor,
    training: bool,
}

/// What follows the normalisation. The operators with a ReLU6 have no arguments for it.
#[derive(Clone, Copy)]
struct Ending<'a> {
    residual: Option<&'a Tensor>,
    activation: Activation,
}

impl<'a> Ending<'a> {
    fn of(args: &'a Args, is_relu6: bool) -> Result<Self> {
        if is_relu6 {
            return Ok(Self { residual: None, activation: Activation::Relu6 });
        }
        let activation = if args.bool("relu")? { Activation::Relu } else { Activation::None };
        Ok(Self { residual: args.optional_tensor("residual")?, activation })
    }
}

impl<'a> Forward<'a> {
    fn outputs(args: &Args, training: bool) -> Result<Vec<Tensor>> {
        let (plan, x) = (Plan::of(args)?, args.tensor("x")?);
        plan.check_eps(args)?;
        let mut outputs = vec![plan.empty_like_x(x)?];
        if training {
            plan.check_count()?;
            for _ in 0..2 {
                outputs.push(empty(x, &[plan.channels()], check::accumulator(plan.kind))?);
            }
        }
        Ok(outputs)
    }

    fn run(args: &'a Args, outputs: &'a [Tensor], is_relu6: bool) -> Result<()> {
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
        let Ending { residual, activation } = Ending::of(args, is_relu6)?;
        let this = Self { x, per_channel, residual, output: &outputs[0], training };
        let settings = Plan::of(args)?.settings(args, activation)?;
        if x.device().is_cuda() {
            cuda::forward(&settings, &this)
        } else {
            with_real!(x.f_kind()?, cpu::forward(&settings, &this))
        }
    }

    fn saves(args: &Args, is_relu6: bool) -> Result<Saves> {
        let (ending, saves) =
            (Ending::of(args, is_relu6)?, Saves::nothing().argument("x").argument("weight").argument("bias"));
        // After a residual, only the output tells where the ReLU passed.
        Ok(if ending.residual.is_some() && ending.activation == Activation::Relu {
            saves.output(0)
        } else {
            saves
        })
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
        let gradients = Gradients::call(&[
            pass.grad(0)?.into(),
            args.tensor("x")?.into(),
            args.optional_tensor("weight")?.into(),
            args.optional_tensor("bias")?.into(),
            mean.into(),
            var.into(),
            output.into(),
            args.float("eps")?.into(),
            args.int("channel_dim")?.into(),
            (Ending::of(args, is_relu6)?.activation as i64).into(),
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
        Forward::outputs(args, true)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Forward::run(args, outputs, RELU6)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Forward::run(args, outputs, RELU6)
    }

    fn saves(args: &Args) -> Result<Saves> {
        Ok(Forward::saves(args, RELU6)?.output(1).output(2).non_differentiable(1).non_differentiable(2))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        Forward::backward(pass, true, RELU6)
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
        Forward::outputs(args, false)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Forward::run(args, outputs, RELU6)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Forward::run(args, outputs, RELU6)
    }

    fn saves(args: &Args) -> Result<Saves> {
        Ok(Forward::saves(args, RELU6)?.argument("mean").argument("var"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        Forward::backward(pass, false, RELU6)
    }
}

/// The tensors of a backward pass.
struct Reverse<'a> {
    grad: &'a Tensor,
    x: &'a Tensor,
    per_channel: [Option<&'a Tensor>; 4],
    output: Option<&'a Tensor>,
    training: bool,
    x_gradient: Option<Tensor>,
    /// The gradient before the ReLU, which is the residual's.
    masked_grad: Option<Tensor>,
    per_channel_gradients: [Option<Tensor>; 4],
}

/// `wanted` flags x, the gradient before the ReLU, the weight, the bias, the mean and the variance.
/// `output` is given if a residual came before the ReLU.
pub struct Gradients;

impl Operator for Gradients {
    const SCHEMA: &str = "tch_ops::_batch_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor mean, \
                          Tensor var, Tensor? output, float eps, int channel_dim, int activation, bool training, \
                          int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (plan, x) = (Plan::of(args)?, args.tensor("x")?);
        wanted::allocate::<6>(args, |index| match index {
            0 => plan.empty_like_x(x),
            1 => plan.empty_like_x(args.tensor("output")?),
            _ => empty(
                x,
                &[plan.channels()],
                args.tensor(["weight", "bias", "mean", "var"][index - 2])?.f_kind()?,
            ),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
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
        let number = args.int("activation")?;
        let activation = [Activation::None, Activation::Relu, Activation::Relu6]
            .into_iter()
            .find(|&known| known as i64 == number);
        let activation = activation.ok_or_else(|| Error::argument("activation", "0, 1 or 2", number))?;
        let settings = Plan::of(args)?.settings(args, activation)?;
        if x.device().is_cuda() {
            cuda::backward(&settings, pass)
        } else {
            with_real!(x.f_kind()?, cpu::backward(&settings, pass))
        }
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::cpu(args, outputs)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new(
            "batch_norm has no second derivative, nor have batch_norm_eval, batch_norm_relu6 and \
             batch_norm_eval_relu6",
        ))
    }
}

/// Only the shape of `x` is read.
pub struct Update;

impl Operator for Update {
    const SCHEMA: &str = "tch_ops::_batch_norm_update(Tensor(a!) running_mean, Tensor(b!) running_var, Tensor mean, \
                          Tensor var, Tensor x, int channel_dim, float momentum) -> ()";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        for name in ["running_mean", "running_var"] {
            require!(args.tensor(name)?.is_contiguous(), name, "a contiguous tensor", "a strided one");
        }
        Plan::of(args)?.check_count().map(|()| vec![])
    }

    fn cpu(args: &Args, _: &mut [Tensor]) -> Result<()> {
        let (x, momentum) = (args.tensor("x")?, args.float("momentum")?);
        if x.numel() == 0 {
            return Ok(());
        }
        let batch = [args.tensor("mean")?, args.tensor("var")?];
        let running = [args.tensor("running_mean")?, args.tensor("running_var")?];
        let count = (x.numel() / batch[0].numel()) as f64;
        let update = if x.device().is_cuda() { cuda::update } else { cpu::update };
        update(running, batch, x, momentum, count / (count - 1.0))
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::cpu(args, outputs)
    }
}
