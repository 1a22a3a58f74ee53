//! The gradients of depthwise convolutions of any rank, transposed or not. With `fused.rs` they give every derivative.

use tch::Tensor;

use super::check::ConvNdCall;
use super::fused::Form;
use super::{cpu, epilogue};
use crate::Result;
use crate::dispatch::{Args, Backward, Operator, Value, empty, sizes};
use crate::error::require;
use crate::kernels::copy::filled;
use crate::kernels::depthwise::{self, Gate};
use crate::kernels::{Fusion, elementwise};
use crate::ops::Builtin;
use crate::ops::conv::{Gradients, second_derivative};
use crate::tensor::check::has_kind_and_shape;
use crate::tensor::layout::Layout;
use crate::tensor::views::followed_by_axes;
use crate::tensor::wanted;

/// What an activation kept, and whether it is a ReLU.
pub type Kept<'a> = (&'a Tensor, bool);

pub fn gradients(
    form: &Form,
    grad_x_weight: [&Tensor; 3],
    wanted: Value,
    kept: Option<Kept>,
) -> Result<Vec<Tensor>> {
    let (mut arguments, (kept, is_relu)) = (form.after(grad_x_weight.map(Value::from)), kept.unzip());
    arguments.extend([wanted, kept.into(), is_relu.unwrap_or_default().into()]);
    DepthwiseNdBackward::call(&arguments)
}

fn checked(args: &Args) -> Result<ConvNdCall<'_>> {
    let conv = ConvNdCall::of(args, args.bool("transposed")?)?;
    require!(conv.has_batch, "x", "a batch axis", "none");
    require!(conv.groups == conv.channels, "groups", "one for each channel", conv.groups);
    Ok(conv)
}

pub fn backward_on_cuda(conv: &ConvNdCall, grad: &Tensor, gradients: Gradients) -> Result<()> {
    gated_backward_on_cuda(conv, grad, None, gradients)
}

fn gated_backward_on_cuda(
    conv: &ConvNdCall,
    grad: &Tensor,
    gate: Option<Gate>,
    [by_x, by_weight, mut by_bias]: Gradients,
) -> Result<()> {
    if let Some(by_bias) = by_bias.take_if(|_| conv.is_transposed) {
        elementwise::apply("a", grad, &followed_by_axes(&by_bias, conv.slides.len())?)?;
    }
    let (shape, tensors) = (conv.shape()?, [grad, &conv.x, conv.weight]);
    let run = |by_weight: Option<&Tensor>| {
        depthwise::backward(
            &shape,
            conv.is_transposed,
            tensors,
            gate,
            [by_x.as_ref(), by_weight, by_bias.as_ref()],
        )
    };
    by_weight.map_or_else(
        || run(None),
        |by_weight| filled(Layout::Contiguous, &by_weight, |dense| run(Some(dense))),
    )
}

/// `wanted` flags x, the weight and the bias. With `kept`, a ReLU's result or another activation's slope, `grad` is that
/// of the activation's result, and there is no further derivative.
pub struct DepthwiseNdBackward;

impl DepthwiseNdBackward {
    fn run(
        args: &Args,
        outputs: &[Tensor],
        compute: fn(&ConvNdCall, &Tensor, Option<Gate>, Gradients) -> Result<()>,
    ) -> Result<()> {
        let (grad, mut gradients) = (args.tensor("grad")?, wanted::spread(args, outputs)?);
        if grad.numel() == 0 {
            return wanted::zero(&mut gradients);
        }
        let Some(kept) = args.optional_tensor("kept")? else {
            return compute(&checked(args)?, grad, None, gradients);
        };
        let is_relu = args.bool("relu")?;
        let through = if is_relu { epilogue::through_relu } else { epilogue::through_slope };
        let unwind = &|grad: &Tensor| Ok(through(kept, grad, false)?.0);
        compute(&checked(args)?, grad, Some(Gate { kept, is_relu, unwind }), gradients)
    }
}

impl Operator for DepthwiseNdBackward {
    const SCHEMA: &str = "tch_ops::_depthwise_conv_backward(Tensor grad, Tensor x, Tensor weight, int[] stride, \
                          int[] padding, int[] output_padding, int[] dilation, int groups, bool transposed, \
                          int[] wanted, Tensor? kept=None, bool relu=False) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = checked(args)?;
        has_kind_and_shape("grad", args.tensor("grad")?, conv.kind, &conv.output_shape)?;
        if let Some(kept) = args.optional_tensor("kept")? {
            require!(!conv.is_transposed, "transposed", "false after an activation", true);
            has_kind_and_shape("kept", kept, conv.kind, &conv.output_shape)?;
        }
        wanted::allocate::<3>(args, |index| match index {
            0 => conv.layout.empty(&conv.x, &sizes(&conv.x)?, conv.kind),
            1 => Layout::of(conv.weight)?.empty(&conv.x, &sizes(conv.weight)?, conv.kind),
            _ => empty(&conv.x, &conv.output_shape[1..2], conv.kind),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, |conv, grad, gate, gradients| {
            // Not `unwind`: under a simulated card, its operator would report a launch that the GPU does not make.
            let unwound = match gate {
                None => grad.shallow_clone(),
                Some(Gate { kept, is_relu: true, .. }) => grad.f_masked_fill(&kept.f_le(0)?, 0)?,
                Some(Gate { kept, .. }) => grad.f_mul(kept)?.f_masked_fill(&kept.f_eq(0)?, 0)?,
            };
            cpu::backward(conv, &unwound, gradients)
        })
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, gated_backward_on_cuda)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        require!(!pass.args().has("kept")?, "kept", "none for a second derivative", "a tensor");
        let form = Form::of(&checked(pass.args())?);
        let one_gradient = |tensors: [&Tensor; 3], index| {
            Ok(gradients(&form, tensors, wanted::flags(&[index == 0, index == 1, false]), None)?.remove(0))
        };
        second_derivative(pass, |x, weight| form.convolve([x, weight], Fusion::default()), one_gradient)
    }
}
