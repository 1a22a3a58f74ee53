//! Convolutions of any rank on the CPU, by libtorch's own kernels.

use std::sync::LazyLock;

use tch::{Kind, Tensor};

use super::check::ConvNdCall;
use crate::Result;
use crate::dispatch::{Handle, Value};
use crate::kernels::Fusion;
use crate::ops::conv::Gradients;
use crate::ops::conv::cpu::{dgrad, end};
use crate::tensor::check::widened_for_sum;

/// A copy for libtorch's kernels, which add no more than a group's products in each result.
fn wide(conv: &ConvNdCall, tensor: &Tensor) -> Result<Tensor> {
    let terms = conv.weight.numel() as i64 / conv.channels.min(conv.filters);
    Ok(widened_for_sum(tensor, terms)?.f_contiguous()?)
}

pub fn forward(conv: &ConvNdCall, fusion: Fusion, y: &mut Tensor) -> Result<()> {
    conv.shape()?;
    let ([stride, padding, output_padding, dilation], wide) = (conv.lists(), |tensor| wide(conv, tensor));
    let (x, weight, bias) = (wide(&conv.x)?, wide(conv.weight)?, fusion.bias.map(wide).transpose()?);
    let sum = x.f_convolution(
        &weight,
        bias,
        stride,
        padding,
        dilation,
        conv.is_transposed,
        output_padding,
        conv.groups,
    )?;
    end(&sum, fusion, y)
}

pub fn backward(conv: &ConvNdCall, grad: &Tensor, [by_x, by_weight, by_bias]: Gradients) -> Result<()> {
    // tch has no binding for it.
    static BACKWARD: LazyLock<Result<Handle>> = LazyLock::new(|| Handle::find("aten::convolution_backward"));
    let in_f64 = |tensor: &Tensor| Ok(tensor.f_to_kind(Kind::Double)?.f_contiguous()?);
    for (index, gradient) in [by_x, by_weight].into_iter().enumerate() {
        let Some(mut gradient) = gradient else { continue };
        if index == 0 && !conv.is_transposed {
            let ([stride, padding, _, dilation], sides) = (conv.lists(), &conv.x.size()[2..]);
            let tensors = [&wide(conv, grad)?, &wide(conv, conv.weight)?];
            gradient.f_copy_(&dgrad(tensors, sides, [&stride, &padding, &dilation], conv.groups)?)?;
            continue;
        }
        // The weight's sums over all pixels.
        let own = |tensor| if index == 0 { wide(conv, tensor) } else { in_f64(tensor) };
        let [stride, padding, output_padding, dilation] = conv.lists().map(|list| Value::from(&list[..]));
        let mut arguments =
            vec![own(grad)?.into(), own(&conv.x)?.into(), own(conv.weight)?.into(), Value::None];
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
