//! The register tiles of `csrc/kernels/depthwise/stencil.cuh`, and the config of `stencil_nchw.cu`.

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{bytes_of, ceil_div, even_piece, round_to, round_up, small};
use crate::sys::abi::depthwise::{Axis, Grid, STENCIL_THREADS, Stage, StencilAxis, StencilNchwTiling};

/// The kernels and strides that `stencil.cuh` instantiates.
pub const SHAPES: [([i32; 2], [i32; 2]); 6] = [
    ([3, 3], [1, 1]),
    ([3, 3], [2, 2]),
    ([5, 5], [1, 1]),
    ([5, 5], [2, 2]),
    ([7, 7], [1, 1]),
    ([7, 3], [2, 1]),
];

/// It loses to the gather and polyphase kernels on odd rows of halves, and on short odd rows in a strided dgrad. On the
/// narrowest maps it wins only a large wgrad.
pub fn is_best(problem: &DepthwiseProblem) -> bool {
    let x = problem.axes[1];
    let takes_odd_rows = bytes_of(problem.kind) == 4 && !(is_up(problem) && x.size < 96);
    let is_large_wgrad = problem.pass == Pass::Wgrad && problem.outputs() >= 1 << 19;
    (x.size % 2 == 0 || takes_odd_rows) && (x.size >= 8 * x.stride.min(2) || is_large_wgrad)
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>, reason: &'static str) {
    let shape = (problem.axes.map(|axis| axis.kernel), problem.axes.map(|axis| axis.stride));
    let needs = [
        (
            problem.is_planar() && problem.axes.iter().all(|axis| axis.dilation == 1),
            "1D or 2D, with no dilation",
        ),
        (
            SHAPES.contains(&shape) || shape == ([1, 3], [1, 1]),
            "3x3 or 5x5 at stride 1 or 2, 7x7, 7x3 at stride 2x1, or 1x3",
        ),
        (!problem.is_ended || nchw_rows(problem) == 4, "only a bias after it, from 5x5 on at stride 1"),
    ];
    if list.admits("depthwise stencil", needs) {
        list.offer(nchw(problem), reason);
    }
}

/// Whether it is the dgrad of a strided convolution, whose results lie closer together than its source.
pub fn is_up(problem: &DepthwiseProblem) -> bool {
    problem.pass == Pass::Dgrad && problem.axes.iter().any(|axis| axis.stride > 1)
}

/// One axis of a register tile, and how far its window lies from the next tile's.
pub fn along(problem: &DepthwiseProblem, axis: Axis, results: i64) -> (StencilAxis, i64) {
    let [size, taps, stride, padding, outputs] =
        [axis.size, axis.kernel, axis.stride, axis.padding, axis.outputs].map(i64::from);
    let (values, advance) = if is_up(problem) {
        let (lead, excess) = (taps / 2 / stride, padding - taps / 2);
        let (span, shift) = ((results - 1 + taps / 2) / stride + lead + 1, excess.rem_euclid(stride));
        (
            [lead, span, shift, (excess - shift) / stride - lead, ceil_div(size + shift, results)],
            results / stride,
        )
    } else {
        let count = ceil_div(if problem.pass == Pass::Dgrad { size } else { outputs }, results);
        ([taps / 2, (results - 1) * stride + taps, 0, -problem.padding(axis), count], results * stride)
    };
    let [lead, span, shift, origin, count] = small(values);
    (
        StencilAxis {
            taps: axis.kernel,
            stride: axis.stride,
            results: results as i32,
            lead,
            span,
            shift,
            origin,
            count,
        },
        advance,
    )
}

/// Seven rows divide the usual maps, and spread a large window over more results.
fn nchw_rows(problem: &DepthwiseProblem) -> i64 {
    if problem.axes[0].stride == 1 && problem.axes[0].kernel > 3 { 7 } else { 4 }
}

fn nchw(problem: &DepthwiseProblem) -> Option<DepthwiseConfig> {
    let ([y, x], bytes) = (problem.axes, bytes_of(problem.kind));
    let rows = nchw_rows(problem);
    let (y, y_advance) = along(problem, y, rows);
    let (x, x_advance) = along(problem, x, if is_up(problem) { 4 * i64::from(x.stride) } else { 4 });
    let [y_span, y_count, x_span, x_count, offset] =
        [y.span, y.count, x.span, x.count, (-x.lead).rem_euclid(4)].map(i64::from);

    // Without a halo above and below, a few long rows fill a block as well as a square does.
    let widest = (128 / x_advance).max(if y.taps == 1 { STENCIL_THREADS / y_count } else { 0 });
    let (most_elements, across) = ((24 << 10) / bytes, even_piece(x_count, widest));
    let columns = round_up(offset + (across - 1) * x_advance + x_span, 4);
    // These remainders spread the threads of narrow tiles over the banks.
    let pitch = round_to(columns, 4, 8);
    let down =
        even_piece(y_count, (STENCIL_THREADS / across).min((most_elements / pitch - y_span) / y_advance + 1));
    let stage_rows = (down - 1) * y_advance + y_span;
    let plane_pitch = round_to(stage_rows * pitch, 8, 16);
    let planes =
        even_piece(problem.batch, (STENCIL_THREADS / (across * down)).min(most_elements / plane_pitch));
    let (tiles_across, tiles_down) = (ceil_div(x_count, across), ceil_div(y_count, down));
    let tasks = i32::try_from(ceil_div(problem.batch, planes) * tiles_across * tiles_down).ok()?;

    let (threads, shared) = (round_up(planes * across * down, 32), 2 * planes * plane_pitch * bytes);
    // The kernels' launch bounds.
    let full_blocks = if problem.taps() <= 9 {
        4
    } else if rows == 4 {
        3
    } else {
        2
    };
    let resident = (full_blocks * STENCIL_THREADS / threads).min((220 << 10) / (shared + 1024));
    let splits = problem.splits(
        tasks.into(),
        problem.groups,
        resident,
        if problem.pass == Pass::Wgrad { 4 } else { 8 },
    );
    let vector = problem.row_vector(SOURCE, i64::from(x.origin) - offset).min(4);
    let stage = Stage::new([stage_rows, columns], pitch, plane_pitch, vector);
    let [across, down, planes, tiles_across, tiles_down, result_vector] = small([
        across,
        down,
        planes,
        tiles_across,
        tiles_down,
        problem.row_vector(TARGET, x.shift.into()).min(4),
    ]);
    let tiling = StencilNchwTiling {
        y,
        x,
        stage,
        across,
        down,
        planes,
        tiles_across,
        tiles_down,
        result_vector,
        tasks: tasks as u32,
    };
    Some(DepthwiseConfig {
        kernel: Kernel::StencilNchw(tiling),
        grid: Grid::new(problem.groups * splits, [threads, 1], shared),
        splits,
    })
}
