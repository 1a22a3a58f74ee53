//! Dense convolutions of every rank as 2D ones. A line is an image of one row. In a volume each slice is a sample, and the taps along
//! the depth are more channels: im2col gathers them for a convolution, and col2im sums them for a transposed one.

use tch::Tensor;

use super::check::{ConvNdCall, Slide};
use crate::dispatch::{Dim, empty, sizes};
use crate::ops::Builtin;
use crate::ops::conv::{f_conv2d, one_gradient};
use crate::ops::im2col::{Col2im, f_im2col};
use crate::tensor::layout::Layout;
use crate::tensor::views::{expand, followed_by_axes, unflatten};
use crate::{Conv2dOptions, Result, Window};

/// The window within one image or slice.
fn planar_window(conv: &ConvNdCall) -> Window {
    match conv.slides[..] {
        [.., down, across] => Window::from([down, across]),
        _ => Window::from([Slide::NONE, conv.slides[0]]),
    }
}

/// Runs a 2D convolution on images, or on lines.
fn on_images(
    [x, weight]: [&Tensor; 2],
    convolve: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if x.dim() == 4 {
        return convolve(x, weight);
    }
    Ok(convolve(&x.f_unsqueeze(2)?, &weight.f_unsqueeze(2)?)?.f_squeeze_dim(2)?)
}

/// In 1D and 2D. The tensors here and below are the call's, or their copies in a wider type.
pub fn planar(
    conv: &ConvNdCall,
    x_weight: [&Tensor; 2],
    bias: Option<&Tensor>,
    relu: bool,
) -> Result<Tensor> {
    let options = Conv2dOptions { window: planar_window(conv), groups: conv.groups, relu };
    on_images(x_weight, |x, weight| f_conv2d(x, weight, bias, options))
}

pub fn volumetric(conv: &ConvNdCall, [x, weight]: [&Tensor; 2]) -> Result<Tensor> {
    let (depth, window_2d, shape) = (conv.slides[0], planar_window(conv), sizes(x)?);
    // [N, C, kd, 1, D', H * W], and then [N * D', C * kd, H, W].
    let columns = f_im2col(&x.f_flatten(3, 4)?, [depth.kernel, 1], Window::from([depth, Slide::NONE]))?;
    let slices = columns.f_flatten(1, 3)?.f_transpose(1, 2)?.f_flatten(0, 1)?;
    let slices = unflatten(&slices, 2, &shape[3..])?;
    let options = Conv2dOptions { window: window_2d, groups: conv.groups, relu: false };
    let y = f_conv2d(&slices, &weight.f_flatten(1, 2)?, None, options)?;
    Ok(unflatten(&y, 0, &[shape[0].clone(), conv.output_shape[2].clone()])?.f_transpose(1, 2)?)
}

/// The input's gradient of the 2D convolution that `x` could have come from.
fn transposed_images(conv: &ConvNdCall, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (shape, kind, each) = (sizes(x)?, x.f_kind()?, sizes(weight)?[1].get()?);
    let filters = Dim::from(each) * conv.groups;
    let [height, width] = match &conv.output_shape[2..] {
        [.., height, width] => [height.clone(), width.clone()],
        line => [1.into(), line[0].clone()],
    };
    // Only the shape and the layout of that convolution's input are read, so it needs no memory.
    let distinct = if conv.layout == Layout::ChannelsLast { filters.clone() } else { 1.into() };
    let unread = followed_by_axes(&empty(x, &[distinct], kind)?, 2)?;
    let unread = expand(&unread, &[shape[0].clone(), filters, height, width])?;
    one_gradient([x, &unread, weight], planar_window(conv), Some(conv.groups), 0)
}

pub fn transposed(conv: &ConvNdCall, [x, weight]: [&Tensor; 2]) -> Result<Tensor> {
    // An output padding of a stride or more makes room for more windows, which get zeros.
    let ends: Vec<_> =
        conv.slides.iter().rev().flat_map(|axis| [0, axis.output_padding / axis.stride]).collect();
    let x = if ends.iter().any(|&end| end > 0) { x.f_constant_pad_nd(ends)? } else { x.shallow_clone() };
    let [depth, _, _] = conv.slides[..] else {
        return on_images([&x, weight], |x, weight| transposed_images(conv, x, weight));
    };
    let (shape, output) = (sizes(&x)?, &conv.output_shape);
    // [N * D, filters * kd, H', W'], and then [N, filters, kd, 1, D, H' * W'].
    let slices = transposed_images(conv, &x.f_transpose(1, 2)?.f_flatten(0, 1)?, &weight.f_flatten(1, 2)?)?;
    let columns = unflatten(&slices.f_flatten(2, 3)?, 0, &[shape[0].clone(), shape[2].clone()])?;
    let columns = unflatten(&columns.f_transpose(1, 2)?, 1, &[conv.filters, depth.kernel, 1].map(Dim::from))?;
    let size = [output[2].clone(), &output[3] * &output[4]];
    let y =
        Col2im::call_one(&Window::from([depth, Slide::NONE]).among([columns.into(), size[..].into()], []))?;
    unflatten(&y, 3, &output[3..])
}
