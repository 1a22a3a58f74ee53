//! Launches the kernels of `csrc/ops/depthwise`, which describe each field and choose among themselves.

use std::ffi::c_void;
use std::ptr;

use tch::Tensor;

use super::Gradients;
use super::plan::Plan;
use crate::Result;
use crate::cuda::launch::{PROCESSORS, Target, address, kernel};
use crate::dispatch::empty;
use crate::ops::check::accumulator;
use crate::ops::layout::Layout;
use crate::ops::window::Axis;

#[repr(C)]
#[derive(Clone, Copy)]
struct Image {
    data: *mut c_void,
    strides: [i64; 4],
    sides: [i32; 2],
}

impl Image {
    fn new(dense: &Tensor, layout: Layout, channels: i64, sides: [i32; 2]) -> Self {
        let strides = layout.strides([1, channels, sides[0].into(), sides[1].into()]);
        Self { data: dense.data_ptr(), strides, sides }
    }
}

#[repr(i32)]
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

#[repr(C)]
struct Params {
    images: [Image; 2],
    weight: *mut c_void,
    bias: *mut c_void,
    partials: *mut c_void,
    batch: i64,
    axes: [Axis; 2],
    channels: i32,
    multiplier: i32,
    channels_last: i32,
    most_parts: i32,
    pass: Pass,
    is_paired: i32,
}
kernel!(depthwise, Params);

impl Params {
    /// `input` and `output` have the shapes of the forward pass's, and are dense in the plan's layout.
    fn new(
        plan: &Plan,
        pass: Pass,
        [input, output]: [&Tensor; 2],
        [weight, bias]: [Option<&Tensor>; 2],
    ) -> Result<Self> {
        let axes = plan.axes()?;
        let layout = if plan.filters == 1 { Layout::Contiguous } else { plan.layout };
        let input_image = Image::new(input, layout, plan.channels, axes.map(|axis| axis.size));
        let output = Image::new(output, layout, plan.filters, axes.map(|axis| axis.outputs));
        Ok(Self {
            images: if pass == Pass::InputGradient { [output, input_image] } else { [input_image, output] },
            weight: address(weight),
            bias: address(bias),
            partials: ptr::null_mut(),
            batch: plan.output_shape[0].get()?,
            axes,
            channels: plan.channels as i32,
            multiplier: (plan.filters / plan.channels) as i32,
            channels_last: (layout == Layout::ChannelsLast).into(),
            most_parts: 0,
            pass,
            is_paired: 0,
        })
    }
}

pub fn forward(plan: &Plan, bias: Option<&Tensor>, output: &Tensor) -> Result<()> {
    if output.numel() == 0 {
        return Ok(());
    }
    let (x, weight) = (plan.layout.arranged(plan.x)?, plan.weight.f_contiguous()?);
    let bias = bias.map(Tensor::f_contiguous).transpose()?;
    // SAFETY: all are dense, and the plan has checked their shapes.
    unsafe {
        Params::new(plan, Pass::Forward, [&x, output], [Some(&weight), bias.as_ref()])?
            .launch(&Target::of(&x)?)
    }
}

pub fn backward(
    plan: &Plan,
    grad: &Tensor,
    [x_gradient, weight_gradient, bias_gradient]: Gradients,
) -> Result<()> {
    // All copies are made first, and live to the end, because the two launches overlap.
    let (grad, weight, target) =
        (plan.layout.arranged(grad)?, plan.weight.f_contiguous()?, Target::of(grad)?);
    let (mut launches, mut owners) = (vec![], vec![]);
    if let Some(gradient) = &x_gradient {
        launches.push(Params::new(plan, Pass::InputGradient, [gradient, &grad], [Some(&weight), None])?);
    }
    if weight_gradient.is_some() || bias_gradient.is_some() {
        let (x, wide) = (plan.layout.arranged(plan.x)?, accumulator(plan.kind));
        // The partial sums take under a tenth of the input, unless that is small.
        let room = (x.numel() * plan.kind.elt_size_in_bytes() / 11).max(3 << 19) / wide.elt_size_in_bytes();
        let part = plan.filters * (plan.kernel[0] * plan.kernel[1] + 1);
        let most_parts = (room as i64 / part).clamp(1, 8 * PROCESSORS);
        let partials = empty(&x, &[most_parts.into(), part.into()], wide)?;
        let params = Params::new(
            plan,
            Pass::WeightGradient,
            [&x, &grad],
            [weight_gradient.as_ref(), bias_gradient.as_ref()],
        )?;
        launches.push(Params { partials: partials.data_ptr(), most_parts: most_parts as i32, ..params });
        owners.extend([x, partials]);
    }
    let is_paired = (launches.len() == 2).into();
    // SAFETY: all are dense, the plan has checked their shapes, and the partial sums have room for every part.
    launches.into_iter().try_for_each(|params| unsafe { Params { is_paired, ..params }.launch(&target) })
}
