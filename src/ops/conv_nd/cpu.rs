//! Convolutions of any rank on the CPU, by libtorch's own kernels.

use tch::{Kind, Tensor};

use super::check::ConvNdCall;
use crate::Result;
use crate::kernels::Fusion;
use crate::ops::conv::Gradients;
use crate::ops::conv::cpu::{dgrad, end, wgrad};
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
    let lists = conv.lists();
    let lists @ [stride, padding, _, dilation] = lists.each_ref().map(Vec::as_slice);
    if let Some(mut by_x) = by_x {
        let (grad, weight, sides) = (wide(conv, grad)?, wide(conv, conv.weight)?, &conv.x.size()[2..]);
        let gradient = if conv.is_transposed {
            let all = grad.f_convolution(
                &weight,
                None::<Tensor>,
                stride,
                padding,
                dilation,
                false,
                [0],
                conv.groups,
            )?;
            // An output padding of a stride or more leaves room for further windows.
            (2..).zip(sides).try_fold(all, |all, (axis, &side)| all.f_narrow(axis, 0, side))?
        } else {
            dgrad([&grad, &weight], sides, [stride, padding, dilation], conv.groups)?
        };
        by_x.f_copy_(&gradient)?;
    }
    if let Some(mut by_weight) = by_weight {
        // It sums over all pixels.
        let [grad, x, weight] =
            [grad, &conv.x, conv.weight].map(|tensor| tensor.f_to_kind(Kind::Double)?.f_contiguous());
        by_weight.f_copy_(&wgrad([&grad?, &x?, &weight?], lists, conv.is_transposed, conv.groups)?)?;
    }
    let sum = || grad.f_sum_dim_intlist(&all_but_channels(grad)[..], false, Kind::Double);
    Ok(by_bias.map_or(Ok(()), |mut by_bias| by_bias.f_copy_(&sum()?))?)
}

fn all_but_channels(tensor: &Tensor) -> Vec<i64> {
    (0..tensor.dim() as i64).filter(|&axis| axis != 1).collect()
}
