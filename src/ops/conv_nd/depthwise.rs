//! Depthwise convolutions of any rank, transposed or not. With their backward operator they give every derivative.

use std::sync::LazyLock;

use tch::{Kind, Tensor};

use super::check::ConvNdCall;
use crate::Result;
use crate::dispatch::{Args, Backward, Handle, Operator, Saves, Value, empty, sizes};
use crate::error::require;
use crate::kernels::copy::filled;
use crate::kernels::{depthwise, elementwise};
use crate::ops::Builtin;
use crate::ops::conv::{Gradients, second_derivative};
use crate::tensor::check::{has_kind_and_shape, widened_for_sum};
use crate::tensor::layout::Layout;
use crate::tensor::views::followed_by_axes;
use crate::tensor::wanted::{self, Wanted};

/// The arguments of the two operators here, besides their tensors.
pub struct Form {
    lists: [Vec<i64>; 4],
    groups: i64,
    is_transposed: bool,
}

impl Form {
    pub fn of(conv: &ConvNdCall) -> Self {
        Self { lists: conv.lists(), groups: conv.groups, is_transposed: conv.is_transposed }
    }

    fn after(&self, tensors: [Value; 3]) -> Vec<Value> {
        let lists = self.lists.each_ref().map(|list| Value::from(&list[..]));
        tensors.into_iter().chain(lists).chain([self.groups.into(), self.is_transposed.into()]).collect()
    }

    pub fn convolve(&self, [x, weight]: [&Tensor; 2], bias: Option<&Tensor>) -> Result<Tensor> {
        DepthwiseNd::call_one(&self.after([x.into(), weight.into(), bias.into()]))
    }

    fn gradients(&self, grad_x_weight: [&Tensor; 3], wanted: Value) -> Result<Vec<Tensor>> {
        let mut arguments = self.after(grad_x_weight.map(Value::from));
        arguments.push(wanted);
        DepthwiseNdBackward::call(&arguments)
    }
}

fn checked(args: &Args) -> Result<ConvNdCall<'_>> {
    let conv = ConvNdCall::of(args, args.bool("transposed")?)?;
    require!(conv.has_batch, "x", "a batch axis", "none");
    require!(conv.groups == conv.channels, "groups", "one for each channel", conv.groups);
    Ok(conv)
}

pub fn forward_on_cuda(conv: &ConvNdCall, bias: Option<&Tensor>, y: &mut Tensor) -> Result<()> {
    if y.numel() == 0 {
        return Ok(());
    }
    depthwise::forward(&conv.depthwise_shape()?, conv.is_transposed, [&conv.x, conv.weight], bias, y)
}

pub fn backward_on_cuda(
    conv: &ConvNdCall,
    grad: &Tensor,
    [by_x, by_weight, mut by_bias]: Gradients,
) -> Result<()> {
    if let Some(by_bias) = by_bias.take_if(|_| conv.is_transposed) {
        elementwise::apply("a", grad, &followed_by_axes(&by_bias, conv.slides.len())?)?;
    }
    let (shape, tensors) = (conv.depthwise_shape()?, [grad, &conv.x, conv.weight]);
    let run = |by_weight: Option<&Tensor>| {
        depthwise::backward(&shape, conv.is_transposed, tensors, [by_x.as_ref(), by_weight, by_bias.as_ref()])
    };
    by_weight.map_or_else(
        || run(None),
        |by_weight| filled(Layout::Contiguous, &by_weight, |dense| run(Some(dense))),
    )
}

/// A copy for libtorch's CPU kernels, which add no more than a filter's products in each result.
fn for_the_cpu(conv: &ConvNdCall, tensor: &Tensor) -> Result<Tensor> {
    Ok(widened_for_sum(tensor, conv.weight.numel() as i64 / conv.groups)?.f_contiguous()?)
}

pub fn forward_on_cpu(conv: &ConvNdCall, bias: Option<&Tensor>, y: &mut Tensor) -> Result<()> {
    conv.depthwise_shape()?;
    let ([stride, padding, output_padding, dilation], wide) =
        (conv.lists(), |tensor| for_the_cpu(conv, tensor));
    let (x, weight, bias) = (wide(&conv.x)?, wide(conv.weight)?, bias.map(wide).transpose()?);
    Ok(y.f_copy_(&x.f_convolution(
        &weight,
        bias,
        stride,
        padding,
        dilation,
        conv.is_transposed,
        output_padding,
        conv.groups,
    )?)?)
}

pub fn backward_on_cpu(
    conv: &ConvNdCall,
    grad: &Tensor,
    [by_x, by_weight, by_bias]: Gradients,
) -> Result<()> {
    // tch has no binding for it.
    static BACKWARD: LazyLock<Result<Handle>> = LazyLock::new(|| Handle::find("aten::convolution_backward"));
    let in_f64 = |tensor: &Tensor| Ok(tensor.f_to_kind(Kind::Double)?.f_contiguous()?);
    for (index, gradient) in [by_x, by_weight].into_iter().enumerate() {
        let Some(mut gradient) = gradient else { continue };
        // The weight's sums over all pixels.
        let wide = |tensor| if index == 0 { for_the_cpu(conv, tensor) } else { in_f64(tensor) };
        let [stride, padding, output_padding, dilation] = conv.lists().map(|list| Value::from(&list[..]));
        let mut arguments =
            vec![wide(grad)?.into(), wide(&conv.x)?.into(), wide(conv.weight)?.into(), Value::None];
        arguments.extend([
            stride,
            padding,
            dilation,
            conv.is_transposed.into(),
            output_padding,
            conv.groups.into(),
        ]);
        arguments.push(Value::Bools(vec![index == 0, index == 1, false]));
        gradient.f_copy_(&BACKWARD.as_ref().map_err(Clone::clone)?.call(&arguments)?[index].tensors()[0])?;
    }
    let sum = || grad.f_sum_dim_intlist(&all_but_channels(grad)[..], false, Kind::Double);
    Ok(by_bias.map_or(Ok(()), |mut by_bias| by_bias.f_copy_(&sum()?))?)
}

fn all_but_channels(tensor: &Tensor) -> Vec<i64> {
    (0..tensor.dim() as i64).filter(|&axis| axis != 1).collect()
}

pub struct DepthwiseNd;

impl Operator for DepthwiseNd {
    const SCHEMA: &str = "tch_ops::_depthwise_conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, \
                          int[] output_padding, int[] dilation, int groups, bool transposed) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = checked(args)?;
        conv.bias(args)?;
        Ok(vec![conv.layout.empty(&conv.x, &conv.output_shape, conv.kind)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward_on_cpu(&checked(args)?, args.optional_tensor("bias")?, &mut outputs[0])
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        forward_on_cuda(&checked(args)?, args.optional_tensor("bias")?, &mut outputs[0])
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().argument("x").argument("weight"))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let (conv, wanted) = (checked(pass.args())?, Wanted::by(pass, ["x", "weight", "bias"])?);
        let gradients = Form::of(&conv).gradients([pass.grad(0)?, &conv.x, conv.weight], wanted.flags())?;
        wanted.deliver(pass, gradients)
    }
}

/// `wanted` flags x, the weight and the bias.
pub struct DepthwiseNdBackward;

impl DepthwiseNdBackward {
    fn run(
        args: &Args,
        outputs: &[Tensor],
        compute: fn(&ConvNdCall, &Tensor, Gradients) -> Result<()>,
    ) -> Result<()> {
        let (grad, mut gradients) = (args.tensor("grad")?, wanted::spread(args, outputs)?);
        if grad.numel() == 0 {
            wanted::zero(&mut gradients)
        } else {
            compute(&checked(args)?, grad, gradients)
        }
    }
}

impl Operator for DepthwiseNdBackward {
    const SCHEMA: &str = "tch_ops::_depthwise_conv_backward(Tensor grad, Tensor x, Tensor weight, int[] stride, \
                          int[] padding, int[] output_padding, int[] dilation, int groups, bool transposed, \
                          int[] wanted) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let conv = checked(args)?;
        has_kind_and_shape("grad", args.tensor("grad")?, conv.kind, &conv.output_shape)?;
        wanted::allocate::<3>(args, |index| match index {
            0 => conv.layout.empty(&conv.x, &sizes(&conv.x)?, conv.kind),
            1 => Layout::of(conv.weight)?.empty(&conv.x, &sizes(conv.weight)?, conv.kind),
            _ => empty(&conv.x, &conv.output_shape[1..2], conv.kind),
        })
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, backward_on_cpu)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::run(args, outputs, backward_on_cuda)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let form = Form::of(&checked(pass.args())?);
        let one_gradient = |tensors: [&Tensor; 3], index| {
            Ok(form.gradients(tensors, wanted::flags(&[index == 0, index == 1, false]))?.remove(0))
        };
        second_derivative(pass, |x, weight| form.convolve([x, weight], None), one_gradient)
    }
}
