//! Dense convolutions of every rank as 2D ones. A line is an image of one row. In a volume each slice is a sample, and the taps along
//! the depth are more channels: `stack` gathers them for a convolution, and col2im sums them for a transposed one.

use tch::Tensor;

use super::check::{ConvNdCall, Slide};
use super::fused::Form;
use super::stack::stack;
use crate::dispatch::{Dim, sizes};
use crate::kernels::Fusion;
use crate::ops::Builtin;
use crate::ops::im2col::Col2im;
use crate::ops::primitives::arithmetic::f_add;
use crate::tensor::check::widened;
use crate::tensor::layout::Layout;
use crate::tensor::views::{followed_by_axes, unflatten};
use crate::{Result, Window};

/// Convolves images or lines, by the call's window within one slice. An output padding counts only up to the stride.
pub fn planar(conv: &ConvNdCall, [x, weight]: [&Tensor; 2], fusion: Fusion) -> Result<Tensor> {
    let slides = match conv.slides[..] {
        [.., down, across] => [down, across],
        _ => [Slide::NONE, conv.slides[0]],
    };
    let values =
        |slide: Slide| [slide.stride, slide.padding, slide.output_padding % slide.stride, slide.dilation];
    let lists = [0, 1, 2, 3].map(|list| slides.map(|slide| values(slide)[list]).to_vec());
    let form = Form { lists, groups: conv.groups, is_transposed: conv.is_transposed };
    if x.dim() == 4 {
        return form.convolve([x, weight], fusion);
    }
    let residual = fusion.residual.map(|residual| residual.f_unsqueeze(2)).transpose()?;
    let fusion = Fusion { residual: residual.as_ref(), ..fusion };
    Ok(form.convolve([&x.f_unsqueeze(2)?, &weight.f_unsqueeze(2)?], fusion)?.f_squeeze_dim(2)?)
}

/// `[N, C, D, H, W]` as `[N * D, C, H, W]`.
fn slices_of(volume: &Tensor) -> Result<Tensor> {
    Ok(volume.f_transpose(1, 2)?.f_flatten(0, 1)?)
}

/// The slices under each window along the depth, as the channels of one image in the call's layout; and the weight for
/// those. In channels-last a group's channels stay together, so that they are copied as vectors.
fn stacked_slices(conv: &ConvNdCall) -> Result<[Tensor; 2]> {
    let (depth, shape) = (conv.slides[0], sizes(&conv.x)?);
    if [depth.kernel, depth.stride, depth.padding] == [1, 1, 0] {
        return Ok([slices_of(&conv.x)?, conv.weight.f_squeeze_dim(2)?]);
    }
    if conv.layout == Layout::Contiguous {
        // [N * D', C * kd, H * W]
        let slices =
            stack(&conv.x.f_flatten(3, 4)?.f_unsqueeze(3)?, depth)?.f_flatten(2, 4)?.f_flatten(0, 1)?;
        return Ok([unflatten(&slices, 2, &shape[3..])?, conv.weight.f_flatten(1, 2)?]);
    }
    // [N, 1, D, H * W * groups, C / groups], and then [N * D', H * W, groups * kd * C / groups].
    let (pixels, groups) = (&shape[3] * &shape[4], Dim::from(conv.groups));
    let runs = [&pixels * &groups, (conv.channels / conv.groups).into()];
    let runs = unflatten(&conv.x.f_movedim(1, -1)?.f_flatten(2, 4)?, 2, &runs)?.f_unsqueeze(1)?;
    let slices = unflatten(&stack(&runs, depth)?.f_flatten(0, 2)?, 1, &[pixels, groups])?.f_flatten(2, 4)?;
    Ok([
        unflatten(&slices, 1, &shape[3..])?.f_movedim(-1, 1)?,
        conv.weight.f_transpose(1, 2)?.f_flatten(1, 2)?,
    ])
}

pub fn volumetric(conv: &ConvNdCall, fusion: Fusion) -> Result<Tensor> {
    let residual = fusion.residual.map(slices_of).transpose()?;
    let y = planar(conv, stacked_slices(conv)?.each_ref(), Fusion { residual: residual.as_ref(), ..fusion })?;
    Ok(unflatten(&y, 0, &[conv.output_shape[0].clone(), conv.output_shape[2].clone()])?.f_transpose(1, 2)?)
}

pub fn transposed(conv: &ConvNdCall, bias: Option<&Tensor>) -> Result<Tensor> {
    // An output padding of a stride or more makes room for more windows, which get zeros.
    let ends: Vec<_> =
        conv.slides.iter().rev().flat_map(|axis| [0, axis.output_padding / axis.stride]).collect();
    let x = if ends.iter().any(|&end| end > 0) {
        conv.x.f_constant_pad_nd(ends)?
    } else {
        conv.x.shallow_clone()
    };
    let [depth, _, _] = conv.slides[..] else {
        return planar(conv, [&x, conv.weight], Fusion::of_bias(bias));
    };
    // Where col2im adds slices, it does so in f32, so that the result is rounded once.
    let own = |tensor: &Tensor| {
        if depth.kernel > depth.stride { widened(tensor) } else { Ok(tensor.shallow_clone()) }
    };
    let (shape, output) = (sizes(&x)?, &conv.output_shape);
    // [N * D, filters * kd, H', W'], and then [N, filters, kd, 1, D, H' * W'].
    let slices =
        planar(conv, [&slices_of(&own(&x)?)?, &own(conv.weight)?.f_flatten(1, 2)?], Fusion::default())?;
    let columns = unflatten(&slices.f_flatten(2, 3)?, 0, &[shape[0].clone(), shape[2].clone()])?;
    let columns = unflatten(&columns.f_transpose(1, 2)?, 1, &[conv.filters, depth.kernel, 1].map(Dim::from))?;
    let size = [output[2].clone(), &output[3] * &output[4]];
    let y =
        Col2im::call_one(&Window::from([depth, Slide::NONE]).among([columns.into(), size[..].into()], []))?;
    let y = unflatten(&y, 3, &output[3..])?;
    bias.into_iter().try_fold(y, |y, bias| f_add(&y, &followed_by_axes(&own(bias)?, 3)?))
}
