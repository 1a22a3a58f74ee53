//! A convolution and its gradients as matrix products, whose operands walk through the images.
//! The images are dense in the convolution's layout, and have its sizes.

use tch::Tensor;

use super::dense::Convolution;
use crate::Result;
use crate::cuda::launch::{address, ceil_div};
use crate::ops::layout::Layout;
use crate::ops::product::{Digit, Finish, Image, Index, Operand, Output, Product};
use crate::ops::window::Axis;

/// Along one axis: position i and tap t meet the pixel `origin + i * step + t * tap_step`.
#[derive(Clone, Copy)]
struct Walk {
    positions: i64,
    step: i64,
    taps: i64,
    tap_step: i64,
    origin: i64,
}

impl Walk {
    fn forward(axis: Axis) -> Self {
        let [positions, step, taps, tap_step, origin] =
            [axis.outputs, axis.stride, axis.kernel, axis.dilation, -axis.padding].map(i64::from);
        Self { positions, step, taps, tap_step, origin }
    }
}

/// The input pixels that lie a stride apart and so meet the same taps, as a walk through the output's gradient.
struct Phase {
    first_pixel: i64,
    first_tap: i64,
    tap_pace: i64,
    walk: Walk,
}

impl Phase {
    /// Those that meet any tap.
    fn all(axis: Axis) -> Vec<Self> {
        let [size, kernel, stride, padding, dilation] =
            [axis.size, axis.kernel, axis.stride, axis.padding, axis.dilation].map(i64::from);
        let tap_pace = (1..kernel).find(|taps| taps * dilation % stride == 0).unwrap_or(kernel);
        let phase = |first_tap: i64| {
            let first_pixel = (first_tap * dilation - padding).rem_euclid(stride);
            let walk = Walk {
                positions: ceil_div(size - first_pixel, stride),
                step: 1,
                taps: ceil_div(kernel - first_tap, tap_pace),
                tap_step: -tap_pace * dilation / stride,
                origin: (first_pixel + padding - first_tap * dilation) / stride,
            };
            (first_pixel < size).then_some(Self { first_pixel, first_tap, tap_pace, walk })
        };
        (0..tap_pace).filter_map(phase).collect()
    }
}

fn pixels(counts: [i64; 3], [sample, _, row, column]: [i64; 4]) -> Index {
    Index([Digit::new(counts[2], column), Digit::new(counts[1], row), Digit::new(counts[0], sample)])
}

/// The rows are the positions, and the depth the taps.
fn windows(conv: &Convolution, image: &Tensor, sizes: [i64; 4], [down, across]: [Walk; 2]) -> Operand {
    let (strides, channels) = (conv.layout.strides(sizes), sizes[1] / conv.groups);
    let (data, batch) = (image.data_ptr(), [channels * strides[1], 0]);
    let meets_each_once =
        |walk: Walk, size| (walk.positions, walk.step, walk.taps, walk.origin) == (size, 1, 1, 0);
    if conv.shifts.is_none() && meets_each_once(down, sizes[2]) && meets_each_once(across, sizes[3]) {
        let rows = pixels([sizes[0], sizes[2], sizes[3]], strides);
        return Operand { data, rows, depth: Index::plain(channels, strides[1]), batch, image: None };
    }
    let digit = |size, pixel| Digit { size, stride: 0, pixel };
    Operand {
        data,
        rows: Index([
            digit(across.positions, [0, across.step]),
            digit(down.positions, [down.step, 0]),
            Digit::new(sizes[0], strides[0]),
        ]),
        depth: Index([
            Digit::new(channels, strides[1]),
            digit(across.taps, [0, across.tap_step]),
            digit(down.taps, [down.tap_step, 0]),
        ]),
        batch,
        image: Some(Image {
            sides: [sizes[2], sizes[3]],
            strides: [strides[2], strides[3]],
            origin: [down.origin, across.origin],
        }),
    }
}

/// A weight's channels within each tap, and its filters within each group.
pub fn weight_indices(conv: &Convolution, weight: &Tensor) -> (Index, Index, [i64; 2]) {
    let (sizes, strides) = (weight.size(), weight.stride());
    let taps = Index([1, 3, 2].map(|axis| Digit::new(sizes[axis], strides[axis])));
    (taps, Index::plain(conv.filters, strides[0]), [conv.filters * strides[0], 0])
}

/// Copied, unless its channels or its filters are neighbours in memory.
fn packed(weight: &Tensor) -> Result<Tensor> {
    if weight.stride()[..2].contains(&1) {
        Ok(weight.shallow_clone())
    } else {
        Layout::ChannelsLast.arranged(weight)
    }
}

fn product(conv: &Convolution, a: Operand, b: Operand, out: Output) -> Product {
    Product { a, b, out, batch: [conv.groups, 1], shifts: conv.shifts, finish: Finish::NOTHING }
}

pub fn forward(
    conv: &Convolution,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    relu: bool,
    y: &Tensor,
) -> Result<()> {
    let (weight, sizes) = (packed(weight)?, conv.output_sizes());
    let (strides, (depth, rows, batch)) = (conv.layout.strides(sizes), weight_indices(conv, &weight));
    let out = Output {
        data: y.data_ptr(),
        rows: pixels([sizes[0], sizes[2], sizes[3]], strides),
        columns: Index::plain(conv.filters, strides[1]),
        batch: [conv.filters * strides[1], 0],
    };
    let by_group = if conv.groups > 1 && bias.is_some() { conv.filters as i32 } else { 0 };
    let finish = Finish { bias: address(bias), bias_strides: [0, 1, by_group], relu: relu.into() };
    let a = windows(conv, x, conv.input_sizes(), conv.axes.map(Walk::forward));
    let b = Operand { data: weight.data_ptr(), rows, depth, batch, image: None };
    // SAFETY: the indices follow the tensors' sizes and strides.
    unsafe { Product { finish, ..product(conv, a, b, out) }.run(&conv.machine) }
}

pub fn input_gradient(conv: &Convolution, grad: &Tensor, weight: &Tensor, gradient: &Tensor) -> Result<()> {
    let (weight, strides) = (packed(weight)?, conv.layout.strides(conv.input_sizes()));
    let (Index([channels, across, down]), Index([filters, ..]), batch) = weight_indices(conv, &weight);
    let phases = conv.axes.map(Phase::all);
    if phases.iter().zip(conv.axes).any(|(phases, axis)| phases.len() < axis.stride.min(axis.size) as usize) {
        let _ = gradient.shallow_clone().f_zero_()?;
    }
    let spaced = [
        strides[0],
        0,
        strides[2] * i64::from(conv.axes[0].stride),
        strides[3] * i64::from(conv.axes[1].stride),
    ];
    for (y, x) in phases[0].iter().flat_map(|y| phases[1].iter().map(move |x| (y, x))) {
        let taps = |phase: &Phase, all: Digit| Digit::new(phase.walk.taps, all.stride * phase.tap_pace);
        let b = Operand {
            data: conv
                .machine
                .advance(weight.data_ptr(), y.first_tap * down.stride + x.first_tap * across.stride),
            rows: Index::plain(channels.size, channels.stride),
            depth: Index([filters, taps(x, across), taps(y, down)]),
            batch,
            image: None,
        };
        let out = Output {
            data: conv
                .machine
                .advance(gradient.data_ptr(), y.first_pixel * strides[2] + x.first_pixel * strides[3]),
            rows: pixels([conv.batch, y.walk.positions, x.walk.positions], spaced),
            columns: Index::plain(conv.channels, strides[1]),
            batch: [conv.channels * strides[1], 0],
        };
        // SAFETY: a phase's pixels and taps lie within the tensors.
        unsafe {
            product(conv, windows(conv, grad, conv.output_sizes(), [y.walk, x.walk]), b, out)
                .run(&conv.machine)
        }?;
    }
    Ok(())
}

pub fn weight_gradient(conv: &Convolution, x: &Tensor, grad: &Tensor, gradient: &Tensor) -> Result<()> {
    let (sizes, (rows, columns, batch)) = (conv.output_sizes(), weight_indices(conv, gradient));
    let (strides, a) =
        (conv.layout.strides(sizes), windows(conv, x, conv.input_sizes(), conv.axes.map(Walk::forward)));
    let b = Operand {
        data: grad.data_ptr(),
        rows: Index::plain(conv.filters, strides[1]),
        depth: pixels([sizes[0], sizes[2], sizes[3]], strides),
        batch: [conv.filters * strides[1], 0],
        image: None,
    };
    let out = Output { data: gradient.data_ptr(), rows, columns, batch };
    // SAFETY: the indices follow the tensors' sizes and strides.
    unsafe { product(conv, Operand { rows: a.depth, depth: a.rows, ..a }, b, out).run(&conv.machine) }
}
