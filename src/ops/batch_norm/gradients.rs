//! The backward operators of batch norm.
//!
//! `wanted` flags x, the gradient before the activation, the weight, the bias, the mean and the variance. After a
//! residual, `output` is given for a ReLU, and `residual` for other activations.

use tch::Tensor;

use super::check::{BatchNormCall, settings_of};
use super::cpu;
use super::operators::Ending;
use crate::dispatch::{Args, Backward, Operator, empty};
use crate::kernels::norm::{self, Reverse, Settings};
use crate::tensor::wanted;
use crate::{Error, Result};

fn allocate(args: &Args, ending: Ending) -> Result<Vec<Tensor>> {
    let (call, x) = (BatchNormCall::of(args)?, args.tensor("x")?);
    ending.activation(args)?;
    wanted::allocate::<6>(args, |index| match index {
        0 => call.empty_like_x(x),
        1 => {
            call.empty_like_x(args.tensor_if_declared("residual")?.map_or_else(|| args.tensor("output"), Ok)?)
        }
        _ => {
            empty(x, &[call.channels()], args.tensor(["weight", "bias", "mean", "var"][index - 2])?.f_kind()?)
        }
    })
}

fn run(
    args: &Args,
    outputs: &[Tensor],
    ending: Ending,
    compute: fn(&Settings, Reverse) -> Result<()>,
) -> Result<()> {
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
        residual: args.tensor_if_declared("residual")?,
        training: args.bool("training")?,
        x_gradient,
        masked_grad,
        per_channel_gradients,
    };
    compute(&settings_of(args, ending.activation(args)?)?, pass)
}

macro_rules! schema {
    ($name:literal, $ending:literal, $last:literal) => {
        concat!(
            $name,
            "(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, Tensor? output, \
             float eps, int channel_dim, ",
            $ending,
            ", bool training, int[] wanted",
            $last,
            ") -> Tensor[]"
        )
    };
}

pub struct Gradients<const RELU6: bool>;

impl<const RELU6: bool> Operator for Gradients<RELU6> {
    const SCHEMA: &str = if RELU6 {
        schema!("tch_ops::_batch_norm_relu6_backward", "bool relu", "")
    } else {
        schema!("tch_ops::_batch_norm_backward", "bool relu", "")
    };

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        allocate(args, Ending::of(RELU6))
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        run(args, outputs, Ending::of(RELU6), cpu::backward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        run(args, outputs, Ending::of(RELU6), norm::backward)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        let suffix = if RELU6 { "_relu6" } else { "" };
        Err(Error::new(format_args!(
            "batch_norm{suffix} has no second derivative, nor has batch_norm_eval{suffix}"
        )))
    }
}

pub struct ActGradients;

impl Operator for ActGradients {
    const SCHEMA: &str = schema!("tch_ops::_batch_norm_act_backward", "str activation", ", Tensor? residual");

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        allocate(args, Ending::Named)
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        run(args, outputs, Ending::Named, cpu::backward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        run(args, outputs, Ending::Named, norm::backward)
    }

    fn backward(_: &mut Backward) -> Result<()> {
        Err(Error::new("batch_norm_act has no second derivative, nor has conv_batch_norm"))
    }
}
