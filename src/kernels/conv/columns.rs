//! A convolution of very few channels as a pointwise one of its im2col, in NCHW. With so few, a GEMM's dgrad would have
//! an N of almost nothing, and the direct kernel's chunks would be mostly zeros.

use tch::Tensor;

use super::{Conv, ConvProblem, Geometry};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::copy::filled;
use crate::kernels::im2col::{col2im, im2col};
use crate::kernels::target::scratch;
use crate::sys::abi::index::Axis;
use crate::tensor::layout::Layout;

/// Whether it has so few channels, and the columns take no more than a few times the output's memory.
pub fn suits(conv: &ConvProblem) -> bool {
    let is_plain = conv.groups == 1 && conv.shift_border.is_none();
    is_plain
        && conv.channels <= 4
        && (conv.channels + 1..=4 * conv.filters).contains(&pointwise(conv).channels)
}

fn pointwise(conv: &Geometry) -> Geometry {
    Geometry {
        channels: conv.channels * conv.planar_taps(),
        axes: conv.axes.map(|axis| Axis::untouched(axis.outputs)),
        layout: Layout::Contiguous,
        ..*conv
    }
}

/// The pointwise convolution, and its columns, which are those of `x` if that is given.
fn lowered<'a>(launches: &Conv<'a>, like: &Tensor, x: Option<&Tensor>) -> Result<(Conv<'a>, Tensor)> {
    let (conv, geometry) = (launches.geometry, pointwise(&launches.geometry));
    let columns = scratch(like, &geometry.input_sizes(), launches.machine.kind)?;
    x.map(|x| im2col(x, &columns, conv.batch * conv.channels, conv.axes)).transpose()?;
    Ok((Conv { geometry, ..*launches }, columns))
}

fn flat(weight: &Tensor) -> Result<Tensor> {
    Ok(weight.f_contiguous()?.f_view([weight.size()[0], -1, 1, 1])?)
}

pub fn forward(launches: &Conv, [x, weight, y]: [&Tensor; 3], fusion: Fusion) -> Result<()> {
    let (pointwise, columns) = lowered(launches, x, Some(x))?;
    pointwise.forward(&columns, &flat(weight)?, fusion, y).map(drop)
}

pub fn dgrad(launches: &Conv, [grad, weight, gradient]: [&Tensor; 3]) -> Result<()> {
    let ((pointwise, columns), conv) = (lowered(launches, grad, None)?, launches.geometry);
    let _ = pointwise.dgrad(grad, &flat(weight)?, None, &columns)?;
    col2im(&columns, gradient, conv.batch * conv.channels, conv.axes)
}

pub fn wgrad(launches: &Conv, [x, grad, gradient]: [&Tensor; 3]) -> Result<()> {
    let (pointwise, columns) = lowered(launches, x, Some(x))?;
    filled(Layout::Contiguous, gradient, |gradient| pointwise.wgrad(&columns, grad, &flat(gradient)?))
}
