//! The forward pass of long 1D filters on one channel, as GEMMs whose rows are overlapping windows of the signal. TMA is
//! fastest on rows that start on a line, so there is a GEMM, and a shifted copy of the signal, for each *phase* of a line.

use std::ops::Range;

use tch::Tensor;

use super::{Conv, ConvProblem};
use crate::Result;
use crate::kernels::Fusion;
use crate::kernels::gemm::{GemmData, GemmProblem, Index, Operand, Output};
use crate::kernels::im2col::im2col;
use crate::kernels::sizes::{ceil_div, round_up};
use crate::kernels::target::scratch;
use crate::sys::abi::gemm::LINE_BYTES;
use crate::sys::abi::index::Axis;

pub fn needs(conv: &ConvProblem) -> [(bool, &'static str); 2] {
    let [y, x] = conv.axes;
    [
        (conv.groups * conv.channels == 1 && conv.shift_border.is_none(), "one channel"),
        (
            y == Axis::untouched(1) && x.dilation == 1 && x.kernel >= 64 && x.stride <= 8,
            "a line, 64 taps or more with no dilation, and a stride of at most 8",
        ),
    ]
}

fn line(conv: &ConvProblem) -> i64 {
    LINE_BYTES / conv.machine.element_bytes()
}

/// Whether im2col's columns would be more to move than the copies and a result that changes its layout; and, as for
/// those columns, the copies take no more than a few times the result's memory.
pub fn is_best(conv: &ConvProblem) -> bool {
    let [outputs, taps, stride] =
        [conv.axes[1].outputs, conv.axes[1].kernel, conv.axes[1].stride].map(i64::from);
    let copied = line(conv) * stride;
    let pays = taps - copied > conv.filters && outputs >= 128 * line(conv);
    conv.machine.has_wgmma_for(taps) && pays && copied <= 4 * conv.filters
}

/// `x` is contiguous, and `y` channels-last.
pub fn forward(
    launches: &Conv,
    conv: &ConvProblem,
    [x, weight, y]: [&Tensor; 3],
    fusion: Fusion,
) -> Result<()> {
    let (axis, machine, line) = (conv.axes[1], conv.machine, line(conv));
    let [outputs, taps, stride] = [axis.outputs, axis.kernel, axis.stride].map(i64::from);
    let (phases, length) = (line.min(outputs), round_up((outputs - 1) * stride + taps, line));
    // Phase i starts at the window of result i.
    let copies = scratch(x, &[conv.batch, phases, length], machine.kind)?;
    let shifts =
        Axis { kernel: phases as i32, stride: 1, dilation: axis.stride, outputs: length as i32, ..axis };
    im2col(x, &copies, conv.batch, [conv.axes[0], shifts])?;

    let (pitch, k) = (round_up(taps, line), Index::plain(taps, 1));
    let filters = scratch(x, &[conv.filters, 1, 1, pitch], machine.kind)?;
    filters.f_narrow(3, 0, taps)?.f_copy_(weight)?;
    let b = Operand { mn: Index::plain(conv.filters, pitch), k, batch: [0; 2], image: None };
    let whole =
        GemmData { epilogue: fusion.epilogue(y), ..GemmData::new([&copies, &filters, y], &launches.target) };
    // The first few phases have one result more.
    let mut alike = [0..outputs % line, outputs % line..phases].into_iter().filter(|range| !range.is_empty());
    alike.try_for_each(|Range { start, end }| {
        let rows = ceil_div(outputs - start, line);
        let a = Operand {
            mn: Index::plain(rows, line * stride),
            k,
            batch: [length, phases * length],
            image: None,
        };
        let out = Output {
            m: Index::plain(rows, line * conv.filters),
            n: Index::plain(conv.filters, 1),
            batch: [conv.filters, outputs * conv.filters],
        };
        let data = GemmData {
            a: machine.advance(whole.a, start * length),
            out: machine.advance(whole.out, start * conv.filters),
            loads_early: start > 0,
            ..whole
        };
        // SAFETY: each window lies within its copy, and the results within `y`.
        unsafe { GemmProblem::new(machine, a, b, out, [end - start, conv.batch]).run(data) }
    })
}
