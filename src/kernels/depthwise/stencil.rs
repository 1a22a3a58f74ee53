//! The configs of `stencil_nchw.cu` and `stencil_nhwc.cu` in `csrc/kernels/depthwise`.

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, even_piece, round_to, round_up, small};
use crate::sys::abi::depthwise::{
    Axis, Grid, STENCIL_THREADS, Stage, StencilAxis, StencilNchwTiling, StencilNhwcTiling,
};

/// The kernels and strides that `stencil.cuh` instantiates.
const SHAPES: [([i32; 2], [i32; 2]); 6] = [
    ([3, 3], [1, 1]),
    ([3, 3], [2, 2]),
    ([5, 5], [1, 1]),
    ([5, 5], [2, 2]),
    ([7, 7], [1, 1]),
    ([7, 3], [2, 1]),
];

/// In NCHW it loses to the gather and polyphase kernels on rows of single halves, and on the narrowest maps.
pub fn is_best(problem: &DepthwiseProblem) -> bool {
    let x = problem.axes[1];
    problem.is_nhwc() || ((bytes_of(problem.kind) == 4 || x.size % 2 == 0) && x.size >= 8 * x.stride.min(2))
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>, reason: &'static str) {
    let shape = (problem.axes.map(|axis| axis.kernel), problem.axes.map(|axis| axis.stride));
    let needs = [
        (
            SHAPES.contains(&shape) || (shape == ([1, 3], [1, 1]) && !problem.is_nhwc()),
            "3x3 or 5x5 at stride 1 or 2, 7x7, 7x3 at stride 2x1, or 1x3 in NCHW",
        ),
        (
            !problem.is_nhwc() || nhwc_vector(problem) * bytes_of(problem.kind) >= 4,
            "NHWC halves in aligned pairs",
        ),
    ];
    if !list.admits("depthwise stencil", needs) {
        return;
    }
    if !problem.is_nhwc() {
        return list.offer(nchw(problem), reason);
    }
    // Seven columns divide the usual maps.
    let large = [
        4,
        if is_up(problem) {
            8
        } else if problem.axes[0].stride > 1 {
            4
        } else {
            7
        },
    ];
    // A thread that has only a tile or two would mostly wait for the long code of a large one.
    let (small, outputs) = ([2, 4], problem.output_sizes().iter().product::<i64>());
    let tiles = match (bytes_of(problem.kind), problem.taps()) {
        (2, 9) if outputs >= 6 << 20 => vec![(large, 4), (small, 4), (small, 2)],
        (2, 9) => vec![(small, 4), (small, 2), (large, 4)],
        (2, 25) if outputs >= 5 << 18 => vec![(large, 2), (small, 2)],
        (2, 25) => vec![(small, 2), (large, 2)],
        (bytes, _) => vec![(large, 4 / bytes)],
    };
    list.offer(tiles.into_iter().filter_map(|(tile, vector)| nhwc(problem, tile, vector)), reason);
}

/// Whether it is the dgrad of a strided convolution, whose results lie closer together than its source.
fn is_up(problem: &DepthwiseProblem) -> bool {
    problem.pass == Pass::Dgrad && problem.axes.iter().any(|axis| axis.stride > 1)
}

/// One axis of a register tile, and how far its window lies from the next tile's.
fn along(problem: &DepthwiseProblem, axis: Axis, results: i64) -> (StencilAxis, i64) {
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

fn nchw(problem: &DepthwiseProblem) -> Option<DepthwiseConfig> {
    let ([y, x], bytes) = (problem.axes, bytes_of(problem.kind));
    // Seven rows divide the usual maps, and spread a large window over more results.
    let rows = if y.stride == 1 && y.kernel > 3 { 7 } else { 4 };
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

fn nhwc_vector(problem: &DepthwiseProblem) -> i64 {
    problem.alignments[SOURCE].min(problem.alignments[TARGET]).vector(problem.kind, problem.groups)
}

fn nhwc(problem: &DepthwiseProblem, tile: [i64; 2], vector: i64) -> Option<DepthwiseConfig> {
    let [y, x] = [0, 1].map(|i| along(problem, problem.axes[i], tile[i]).0);
    let tiles = problem.batch * i64::from(y.count) * i64::from(x.count);
    if nhwc_vector(problem) < vector || tiles > i32::MAX.into() {
        return None;
    }
    let (vectors, bytes) = (problem.groups / vector, bytes_of(problem.kind));
    let groups = ceil_div(vectors, 32);
    // A block's channels are whole sectors. Few pixels are spread over more blocks.
    let width = vectors.min(round_up(ceil_div(vectors, groups), 32 / (vector * bytes)));
    let height = (tiles * groups / TUNED_SMS).clamp(ceil_div(96, width), STENCIL_THREADS / width);
    // The kernels' launch bounds.
    let full_blocks = if (problem.taps() + tile[0] * tile[1]) * vector <= 76 { 2 } else { 1 };
    let (rounds, resident) =
        (ceil_div(tiles, height), full_blocks * STENCIL_THREADS / round_up(width * height, 32));
    let splits = problem.splits(rounds, groups, resident, if problem.pass == Pass::Wgrad { 1 } else { 2 });
    let tiling = StencilNhwcTiling {
        y,
        x,
        vector: vector as i32,
        groups: groups as i32,
        tiles: tiles as u32,
        rounds: rounds as u32,
        offsets: std::array::from_fn(|column| column as i64 * problem.groups * bytes),
    };
    Some(DepthwiseConfig {
        kernel: Kernel::StencilNhwc(tiling),
        grid: Grid::new(groups * splits, [width, height], 0),
        splits,
    })
}
