//! Launches the kernels of `csrc/ops/irnn`, which describe each field.

use std::ffi::c_void;

use tch::Tensor;

use super::{Gradients, Shape};
use crate::Result;
use crate::cuda::launch::{Target, address, ceil_div, kernel};
use crate::ops::check::accumulator;

#[repr(C)]
struct ForwardParams {
    shape: Shape,
    inputs: [*mut c_void; 3],
    output: *mut c_void,
}
kernel!(irnn_forward, ForwardParams);

#[repr(C)]
struct BackwardParams {
    shape: Shape,
    inputs: [*mut c_void; 3],
    gradients: [*mut c_void; 3],
    partials: *mut c_void,
    samples_per_group: i64,
}
kernel!(irnn_backward, BackwardParams);

fn contiguous([a, b, c]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
    Ok([a.f_contiguous()?, b.f_contiguous()?, c.f_contiguous()?])
}

pub fn forward(shape: Shape, inputs: [&Tensor; 3], output: &Tensor) -> Result<()> {
    let inputs = contiguous(inputs)?;
    let params =
        ForwardParams { shape, inputs: inputs.each_ref().map(Tensor::data_ptr), output: output.data_ptr() };
    // SAFETY: all are contiguous, and their shapes were checked.
    unsafe { params.launch(&Target::of(output)?) }
}

pub fn backward(shape: Shape, inputs: [&Tensor; 3], gradients: Gradients) -> Result<()> {
    let (inputs, height, width) = (contiguous(inputs)?, i64::from(shape.height), i64::from(shape.width));
    // Tiny planes share their partial sums, which would otherwise outgrow the input.
    let samples_per_group = ceil_div(32, height * width);
    let strips = ceil_div(height, 32) + ceil_div(width, 32);
    let sizes = [shape.channels.into(), ceil_div(shape.batch, samples_per_group), 2 * strips, 2];
    let options = (accumulator(inputs[0].f_kind()?), inputs[0].device());
    let partials =
        gradients[1..].iter().any(Option::is_some).then(|| Tensor::f_empty(sizes, options)).transpose()?;
    let params = BackwardParams {
        shape,
        inputs: inputs.each_ref().map(Tensor::data_ptr),
        gradients: gradients.each_ref().map(|gradient| address(gradient.as_ref())),
        partials: address(partials.as_ref()),
        samples_per_group,
    };
    // SAFETY: all are contiguous, their shapes were checked, and the partial sums have room for every strip.
    unsafe { params.launch(&Target::of(&inputs[0])?) }
}
