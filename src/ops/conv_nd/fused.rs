//! The operator under `conv` and `conv_transpose`: a convolution with its bias, residual and activation in one kernel.
//! It is depthwise of any rank, or 2D.

use tch::Tensor;

use super::check::ConvNdCall;
use super::depthwise::{self, Kept};
use super::{cpu, epilogue};
use crate::dispatch::{Args, Backward, Operator, Saves, Value};
use crate::error::require;
use crate::kernels::conv::Conv;
use crate::kernels::{self, Fusion};
use crate::ops::Builtin;
use crate::ops::conv::{bias_gradient, f_conv2d, one_gradient, set_some};
use crate::sys::is_grad_enabled;
use crate::tensor::wanted;
use crate::{Activation, Conv2dOptions, Result, Window};

/// The arguments of the private operators, besides their tensors.
pub struct Form {
    /// The stride, the padding, the output padding and the dilation.
    pub lists: [Vec<i64>; 4],
    pub groups: i64,
    pub is_transposed: bool,
}

impl Form {
    pub fn of(conv: &ConvNdCall) -> Self {
        Self { lists: conv.lists(), groups: conv.groups, is_transposed: conv.is_transposed }
    }

    pub fn after(&self, tensors: [Value; 3]) -> Vec<Value> {
        let lists = self.lists.each_ref().map(|list| Value::from(&list[..]));
        tensors.into_iter().chain(lists).chain([self.groups.into(), self.is_transposed.into()]).collect()
    }

    pub fn convolve(&self, [x, weight]: [&Tensor; 2], fusion: Fusion) -> Result<Tensor> {
        let Fusion { bias, residual, activation, .. } = fusion;
        let keeps_slope = has_slope(activation) && wanted::by_any([Some(x), Some(weight), bias, residual]);
        let mut arguments = self.after([x.into(), weight.into(), bias.into()]);
        arguments.extend([residual.into(), activation.into(), keeps_slope.into()]);
        Ok(FusedConv::call(&arguments)?.swap_remove(0))
    }
}

/// Whether its derivative cannot be read off its result.
fn has_slope(activation: Activation) -> bool {
    !matches!(activation, Activation::None | Activation::Relu)
}

fn checked(args: &Args) -> Result<ConvNdCall<'_>> {
    let conv = ConvNdCall::of(args, args.bool("transposed")?)?;
    require!(conv.has_batch, "x", "a batch axis", "none");
    let is_plain =
        conv.slides.len() == 2 && conv.slides.iter().all(|slide| slide.output_padding < slide.stride);
    require!(conv.is_depthwise() || is_plain, "weight", "a depthwise or a 2D convolution", "another");
    Ok(conv)
}

/// If it is transposed and not depthwise, only a bias may follow.
pub fn forward_on_cuda(conv: &ConvNdCall, fusion: Fusion, y: &mut Tensor) -> Result<()> {
    if y.numel() == 0 {
        return Ok(());
    }
    let shape = conv.shape()?;
    if conv.is_depthwise() || conv.is_transposed && conv.groups > 1 && conv.groups == conv.filters {
        return kernels::depthwise::forward(&shape, conv.is_transposed, [&conv.x, conv.weight], fusion, y);
    }
    let launches = Conv::new(shape.geometry, &conv.x, None)?;
    match conv.is_transposed {
        true => launches.dgrad(&conv.x, conv.weight, fusion.bias, y).map(drop),
        false => launches.forward(&conv.x, conv.weight, fusion, y).map(drop),
    }
}

/// The gradients of x, the weight and the bias, for those that are `needed`. Only a depthwise layer takes `kept`.
fn gradients(conv: &ConvNdCall, grad: &Tensor, needed: [bool; 3], kept: Option<Kept>) -> Result<Vec<Tensor>> {
    let tensors @ [_, x, weight] = [grad, &conv.x, conv.weight];
    if conv.is_depthwise() {
        return depthwise::gradients(&Form::of(conv), tensors, wanted::flags(&needed), kept);
    }
    let (window, groups) = (Window::from([conv.slides[0], conv.slides[1]]), conv.groups);
    if !conv.is_transposed {
        return crate::ops::conv::gradients(tensors, window, Some(groups), needed);
    }
    // The gradient of x takes its layout from this.
    let grad = &conv.layout.dense(grad)?;
    let gradient = |index| match index {
        0 => f_conv2d(grad, weight, None, Conv2dOptions { window, groups, relu: false }),
        1 => one_gradient([x, grad, weight], window, Some(groups), 1),
        _ => bias_gradient(grad),
    };
    (0..3).filter(|&index| needed[index]).map(gradient).collect()
}

/// With `keeps_slope`, a second result is the activation's derivative, so that the backward pass only multiplies.
pub struct FusedConv;

impl FusedConv {
    fn run(
        args: &Args,
        outputs: &mut [Tensor],
        compute: fn(&ConvNdCall, Fusion, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let (y, slope) = outputs.split_at_mut(1);
        let (bias, residual) = (args.optional_tensor("bias")?, args.optional_tensor("residual")?);
        let fusion =
            Fusion { bias, residual, activation: Activation::of(args)?, slope: slope.first(), norm: None };
        compute(&checked(args)?, fusion, &mut y[0])
    }
}

impl Operator for FusedConv {
    const SCHEMA: &str = "tch_ops::_conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, \
                          int[] output_padding, int[] dilation, int groups, bool transposed, Tensor? residual, \
                          str activation, bool keeps_slope) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (conv, activation, keeps_slope) =
            (checked(args)?, Activation::of(args)?, args.bool("keeps_slope")?);
        let (_, residual) = (conv.bias(args)?, conv.residual(args)?);
        let is_bare = residual.is_none() && activation == Activation::None;
        require!(
            is_bare || !conv.is_transposed,
            "transposed",
            "no residual and no activation",
            "one of them"
        );
        require!(!keeps_slope || has_slope(activation), "keeps_slope", "false for {activation}", true);
        (0..=u8::from(keeps_slope))
            .map(|_| conv.layout.empty(&conv.x, &conv.output_shape, conv.kind))
            .collect()
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, cpu::forward)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, forward_on_cuda)
    }

    fn saves(args: &Args) -> Result<Saves> {
        let saves = Saves::nothing().argument("x").argument("weight");
        Ok(match Activation::of(args)? {
            Activation::None => saves,
            Activation::Relu => saves.output(0),
            _ if args.bool("keeps_slope")? => {
                saves.argument("bias").argument("residual").output(1).non_differentiable(1)
            }
            _ => saves.argument("bias").argument("residual"),
        })
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (args, grad) = (pass.args(), pass.grad(0)?);
        let (conv, activation) = (checked(args)?, Activation::of(args)?);
        let [needs_x, needs_weight, needs_bias] =
            [pass.needs("x")?, pass.needs("weight")?, pass.needs("bias")?];
        let needs_residual = pass.needs("residual")?;
        // Where only its own two gradients read the result, a depthwise layer applies the derivative as it loads.
        let is_deferred =
            conv.is_depthwise() && needs_x && needs_weight && !needs_residual && !is_grad_enabled();
        let is_relu = activation == Activation::Relu;
        let kept =
            if is_deferred { pass.output(usize::from(!is_relu)).ok().zip(Some(is_relu)) } else { None };
        let (grad, by_bias) = match (activation, pass.output(1)) {
            _ if kept.is_some() => (grad.shallow_clone(), None),
            (Activation::None, _) => (grad.shallow_clone(), None),
            (Activation::Relu, _) => epilogue::through_relu(pass.output(0)?, grad, needs_bias)?,
            (_, Ok(slope)) if !is_grad_enabled() => epilogue::through_slope(slope, grad, needs_bias)?,
            // The slope has no derivative, so for a higher order the activation's input is computed again.
            _ => {
                let (bias, residual) = (args.optional_tensor("bias")?, args.optional_tensor("residual")?);
                let terms = Fusion { bias, residual, ..Fusion::default() };
                let input = Form::of(&conv).convolve([&conv.x, conv.weight], terms)?;
                (epilogue::through_activation(activation, &input, grad)?, None)
            }
        };
        let needed = [needs_x, needs_weight, needs_bias && by_bias.is_none()];
        let results = if needed.contains(&true) { gradients(&conv, &grad, needed, kept)? } else { vec![] };
        let [by_x, by_weight, summed] = wanted::placed(needed, results);
        let by_residual = needs_residual.then_some(grad);
        let results =
            [("x", by_x), ("weight", by_weight), ("bias", by_bias.or(summed)), ("residual", by_residual)];
        set_some(pass, results.map(|(name, gradient)| (name, gradient.map(Ok))))
    }
}
