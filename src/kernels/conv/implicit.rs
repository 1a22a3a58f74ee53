//! A convolution and its gradients as implicit GEMMs, whose operands walk through the images.
//! The images are dense in the problem's layout, and have its sizes.

use std::cell::Cell;

use tch::Tensor;

use super::{Conv, ConvProblem};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::copy::arranged;
use crate::kernels::gemm::{Digit, GemmData, GemmProblem, Image, Index, Operand, Output};
use crate::kernels::sizes::ceil_div;
use crate::kernels::target::address;
use crate::sys::abi::index::Axis;
use crate::tensor::layout::Layout;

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

/// M is the positions, and K the taps.
fn windows(conv: &ConvProblem, sizes: [i64; 4], [down, across]: [Walk; 2]) -> Operand {
    let (strides, channels) = (conv.layout.strides(sizes), sizes[1] / conv.groups);
    let batch = [channels * strides[1], 0];
    let meets_each_once =
        |walk: Walk, size| (walk.positions, walk.step, walk.taps, walk.origin) == (size, 1, 1, 0);
    if conv.shift_border.is_none() && meets_each_once(down, sizes[2]) && meets_each_once(across, sizes[3]) {
        let mn = pixels([sizes[0], sizes[2], sizes[3]], strides);
        return Operand { mn, k: Index::plain(channels, strides[1]), batch, image: None };
    }
    let digit = |size, pixel| Digit { size, stride: 0, pixel };
    Operand {
        mn: Index([
            digit(across.positions, [0, across.step]),
            digit(down.positions, [down.step, 0]),
            Digit::new(sizes[0], strides[0]),
        ]),
        k: Index([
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
pub fn weight_indices(conv: &ConvProblem, weight: &Tensor) -> (Index, Index, [i64; 2]) {
    let (sizes, strides) = (weight.size(), weight.stride());
    let taps = Index([1, 3, 2].map(|axis| Digit::new(sizes[axis], strides[axis])));
    (taps, Index::plain(conv.filters, strides[0]), [conv.filters * strides[0], 0])
}

/// Copied, unless its channels or its filters are neighbours in memory.
fn packed(weight: &Tensor) -> Result<Tensor> {
    if weight.stride()[..2].contains(&1) {
        Ok(weight.shallow_clone())
    } else {
        arranged(Layout::ChannelsLast, weight)
    }
}

fn gemm(conv: &ConvProblem, a: Operand, b: Operand, out: Output) -> GemmProblem {
    let mut problem = GemmProblem::new(conv.machine, a, b, out, [conv.groups, 1]);
    problem.shift_border = conv.shift_border;
    problem
}

/// Each group has its own part of the bias and the norm.
fn biased(mut problem: GemmProblem, fusion: Fusion) -> GemmProblem {
    problem.bias_strides[2] = if problem.batch[0] > 1 && (fusion.bias.is_some() || fusion.norm.is_some()) {
        problem.out.n.count() as i32
    } else {
        0
    };
    problem
}

fn data<'a>(launches: &'a Conv, tensors: [&'a Tensor; 3]) -> GemmData<'a> {
    let distances = address(launches.shifts.map(|shifts| shifts.distances)).cast();
    GemmData { distances, ..GemmData::new(tensors, &launches.target) }
}

pub fn forward(
    launches: &Conv,
    conv: &ConvProblem,
    [x, weight, y]: [&Tensor; 3],
    fusion: Fusion,
    sums: Option<&Cell<Option<Tensor>>>,
) -> Result<()> {
    let (weight, sizes) = (packed(weight)?, conv.output_sizes());
    let (strides, (k, mn, batch)) = (conv.layout.strides(sizes), weight_indices(conv, &weight));
    let out = Output {
        m: pixels([sizes[0], sizes[2], sizes[3]], strides),
        n: Index::plain(conv.filters, strides[1]),
        batch: [conv.filters * strides[1], 0],
    };
    let a = windows(conv, conv.input_sizes(), conv.axes.map(Walk::forward));
    let mut problem = biased(gemm(conv, a, Operand { mn, k, batch, image: None }, out), fusion);
    problem.wants_sums = sums.is_some();

    // SAFETY: the indices follow the tensors' sizes and strides.
    unsafe { problem.run(GemmData { epilogue: fusion.epilogue(y), sums, ..data(launches, [x, &weight, y]) }) }
}

/// One GEMM for each phase.
pub fn dgrad(
    launches: &Conv,
    conv: &ConvProblem,
    [grad, weight, gradient]: [&Tensor; 3],
    bias: Option<&Tensor>,
) -> Result<()> {
    let (weight, strides) = (packed(weight)?, conv.layout.strides(conv.input_sizes()));
    let (Index([channels, across, down]), Index([filters, ..]), batch) = weight_indices(conv, &weight);
    let mut phases = conv.axes.map(Phase::all);
    if phases.iter().zip(conv.axes).any(|(phases, axis)| phases.len() < axis.stride.min(axis.size) as usize) {
        let mut all = gradient.shallow_clone();
        match bias {
            Some(bias) => all.f_copy_(&bias.f_view([-1, 1, 1])?),
            None => all.f_zero_().map(drop),
        }?;
    }
    // Where windows lie side by side, as in upsampling, the phases of a row are only more of N. So are the rows, if
    // each is whole lines of TMA.
    let is_tiled = conv.axes.map(|Axis { size, kernel, stride, padding, dilation, outputs }| {
        [stride, padding, dilation, size] == [kernel, 0, 1, outputs * stride]
    });
    let joins_columns = is_tiled[1]
        && conv.groups == 1
        && [channels.stride, across.stride, strides[1]] == [1, conv.channels, 1];
    let row = across.size * conv.channels;
    let joins_rows = joins_columns && is_tiled[0] && down.stride == row && row % 64 == 0;
    let mut joined = [1; 2];
    for (axis, _) in [joins_rows, joins_columns].into_iter().enumerate().filter(|&(_, joins)| joins) {
        joined[axis] = conv.axes[axis].kernel.into();
        phases[axis].truncate(1);
    }
    let repeated = |bias: &Tensor| bias.f_expand([joined[0] * joined[1], -1], false)?.f_contiguous();
    let bias = bias.map(repeated).transpose()?;
    let spaced = [
        strides[0],
        0,
        strides[2] * i64::from(conv.axes[0].stride),
        strides[3] * i64::from(conv.axes[1].stride),
    ];
    let fusion = Fusion::of_bias(bias.as_ref());
    let whole = GemmData { epilogue: fusion.epilogue(gradient), ..data(launches, [grad, &weight, gradient]) };
    for (index, (y, x)) in phases[0].iter().flat_map(|y| phases[1].iter().map(move |x| (y, x))).enumerate() {
        let taps = |phase: &Phase, all: Digit| Digit::new(phase.walk.taps, all.stride * phase.tap_pace);
        let a = windows(conv, conv.output_sizes(), [y.walk, x.walk]);
        let b = Operand {
            mn: Index::plain(joined[0] * joined[1] * channels.size, channels.stride),
            k: Index([filters, taps(x, across), taps(y, down)]),
            batch,
            image: None,
        };
        let out = Output {
            m: pixels([conv.batch, y.walk.positions, x.walk.positions], spaced),
            n: Index([
                Digit::new(joined[1] * conv.channels, strides[1]),
                Digit::new(joined[0], strides[2]),
                Digit::ONE,
            ]),
            batch: [conv.channels * strides[1], 0],
        };
        let data = GemmData {
            b: conv.machine.advance(whole.b, y.first_tap * down.stride + x.first_tap * across.stride),
            out: conv.machine.advance(whole.out, y.first_pixel * strides[2] + x.first_pixel * strides[3]),
            loads_early: index > 0,
            ..whole
        };
        // SAFETY: a phase's pixels and taps lie within the tensors.
        unsafe { biased(gemm(conv, a, b, out), fusion).run(data) }?;
    }
    Ok(())
}

pub fn wgrad(
    launches: &Conv,
    conv: &ConvProblem,
    tensors @ [.., gradient]: [&Tensor; 3],
    loads_early: bool,
) -> Result<()> {
    let (sizes, (m, n, batch)) = (conv.output_sizes(), weight_indices(conv, gradient));
    let (strides, a) =
        (conv.layout.strides(sizes), windows(conv, conv.input_sizes(), conv.axes.map(Walk::forward)));
    let b = Operand {
        mn: Index::plain(conv.filters, strides[1]),
        k: pixels([sizes[0], sizes[2], sizes[3]], strides),
        batch: [conv.filters * strides[1], 0],
        image: None,
    };
    let problem = gemm(conv, Operand { mn: a.k, k: a.mn, ..a }, b, Output { m, n, batch });
    // SAFETY: the indices follow the tensors' sizes and strides.
    unsafe { problem.run(GemmData { loads_early, ..data(launches, tensors) }) }
}
