//! The forward pass of long 1D filters on very few channels, as GEMMs whose rows are overlapping windows of the signal.
//! TMA needs rows that start on 16 bytes, so there is a GEMM, and a shifted copy of the signal, for each element of those.

use tch::Tensor;

use super::{Conv, ConvProblem};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::gemm::{Digit, GemmData, GemmProblem, Index, Operand, Output};
use crate::kernels::im2col::im2col;
use crate::kernels::sizes::{ceil_div, round_up};
use crate::kernels::target::scratch;
use crate::sys::abi::index::Axis;

pub fn needs(conv: &ConvProblem) -> [(bool, &'static str); 2] {
    let [y, x] = conv.axes;
    [
        (
            conv.groups == 1 && conv.channels <= 4 && conv.shift_border.is_none(),
            "up to four channels in one group",
        ),
        (
            y == Axis::untouched(1) && x.dilation == 1 && x.kernel >= 16 && x.stride <= 1 << 16,
            "a line, and 16 taps or more with no dilation",
        ),
    ]
}

/// Whether im2col's columns would be more to move than the copies and a result that changes its layout.
pub fn is_best(conv: &ConvProblem) -> bool {
    let ([_, x], vector) = (conv.axes, conv.machine.vector());
    let saved = conv.channels * (i64::from(x.kernel) - vector * i64::from(x.stride));
    conv.machine.has_wgmma_for(conv.channels * i64::from(x.kernel))
        && saved > conv.filters
        && (conv.batch * i64::from(x.outputs)).saturating_mul(saved) >= 1 << 24
}

/// `x` is contiguous, and `y` channels-last.
pub fn forward(launches: &Conv, conv: &ConvProblem, [x, weight, y]: [&Tensor; 3], fusion: Fusion) -> Result<()> {
    let (axis, machine) = (conv.axes[1], conv.machine);
    let [outputs, taps, stride] = [axis.outputs, axis.kernel, axis.stride].map(i64::from);
    let (vector, phases) = (machine.vector(), machine.vector().min(outputs));
    let length = round_up((outputs - 1) * stride + taps, vector);
    // As [sample][channel][phase][pixel]. Phase i starts at the window of result i.
    let copies = scratch(x, &[conv.batch, conv.channels, phases, length], machine.kind)?;
    let shifts = Axis { kernel: phases as i32, stride: 1, dilation: axis.stride, outputs: length as i32, ..axis };
    im2col(x, &copies, conv.batch * conv.channels, [conv.axes[0], shifts])?;

    let pitch = round_up(taps, vector);
    let filters = scratch(x, &[conv.filters, conv.channels, 1, pitch], machine.kind)?;
    filters.f_narrow(3, 0, taps)?.f_copy_(weight)?;
    let k = |channel_stride| Index([Digit::new(taps, 1), Digit::new(conv.channels, channel_stride), Digit::ONE]);
    let b = Operand { mn: Index::plain(conv.filters, conv.channels * pitch), k: k(pitch), batch: [0; 2], image: None };
    let whole = GemmData { epilogue: fusion.epilogue(y), ..GemmData::new([&copies, &filters, y], &launches.target) };
    (0..phases).try_for_each(|phase| {
        let rows = ceil_div(outputs - phase, vector);
        let a = Operand {
            mn: Index::plain(rows, vector * stride),
            k: k(phases * length),
            batch: [0, conv.channels * phases * length],
            image: None,
        };
        let out = Output {
            m: Index::plain(rows, vector * conv.filters),
            n: Index::plain(conv.filters, 1),
            batch: [0, outputs * conv.filters],
        };
        let data = GemmData {
            a: machine.advance(whole.a, phase * length),
            out: machine.advance(whole.out, phase * conv.filters),
            loads_early: phase > 0,
            ..whole
        };
        // SAFETY: each window lies within its copy, and the results within `y`.
        unsafe { GemmProblem::new(machine, a, b, out, [1, conv.batch]).run(data) }
    })
}
