//! The configs of `csrc/kernels/depthwise/stencil_nhwc.cu`.

use super::problem::{DepthwiseProblem, MOST_SHARED, SOURCE, TARGET};
use super::stencil::{SHAPES, along, is_up};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, round_up};
use crate::sys::abi::depthwise::{
    Axis, Divisor, Grid, LINE_TAPS, STENCIL_THREADS, StencilAxis, StencilNhwcTiling,
};

const LINE_TILE: [i64; 2] = [1, 14];

fn is_line(problem: &DepthwiseProblem) -> bool {
    problem.axes[0].kernel == 1
}

/// The register tiles, each with a thread's channels, best first.
fn tiles(problem: &DepthwiseProblem) -> Vec<([i64; 2], i64)> {
    let (large, small, outputs) = ([4, if is_up(problem) { 8 } else { 4 }], [2, 4], problem.outputs());
    // A thread that has only a tile or two would mostly wait for the long code of a large one.
    let has_many = |least: i64| outputs >= least && filling(problem, large) > 0.8 * filling(problem, small);
    let mut tiles = match (bytes_of(problem.kind), problem.planar_taps()) {
        _ if is_line(problem) => vec![(LINE_TILE, 4)],
        (2, 9) if has_many(6 << 20) => vec![(large, 4), (small, 4), (small, 2)],
        (2, 9) if outputs >= 1 << 20 => vec![(small, 4), (small, 2), (large, 4)],
        (2, 9) => vec![(small, 2), (small, 4), (large, 4)],
        (2, 25) if has_many(5 << 18) => vec![(large, 2), (small, 2)],
        (2, 25) => vec![(small, 2), (large, 2)],
        (bytes, _) => vec![(large, 4 / bytes)],
    };
    let is_general = problem.is_ended || !problem.is_planar() && problem.pass != Pass::Wgrad;
    tiles.retain(|&(tile, _)| tile != large || !is_general && problem.axes[0].stride > 1);
    tiles
}

/// The share of such tiles' results that exist.
fn filling(problem: &DepthwiseProblem, tile: [i64; 2]) -> f64 {
    let share = |i: usize| {
        let (side, phases) = (problem.sides(TARGET)[i], i64::from(problem.axes[i].dilation));
        side as f64 / (phases * round_up(ceil_div(side, phases), tile[i])) as f64
    };
    share(0) * share(1)
}

/// It loses where the phases are too short for its tiles, and where few threads would run the code of many taps.
pub fn is_best(problem: &DepthwiseProblem) -> bool {
    let (taps, is_dilated) = (problem.planar_taps(), problem.axes.iter().any(|a| a.dilation > 1));
    let is_full = !(is_dilated || is_line(problem))
        || tiles(problem).first().is_some_and(|&(tile, _)| filling(problem, tile) >= 0.5);
    let has_threads = taps < 49 && !is_line(problem) || problem.outputs() >= 1 << 19;
    is_full && has_threads && (taps >= 5 || !is_line(problem))
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>, reason: &'static str) {
    let (kernel, stride) = (problem.axes.map(|axis| axis.kernel), problem.axes.map(|axis| axis.stride));
    let is_own = (kernel, stride) == ([7; 2], [2; 2]) || is_line(problem) && stride == [1; 2];
    let needs = [
        (
            SHAPES.contains(&(kernel, stride)) || is_own && bytes_of(problem.kind) == 2,
            "3x3 or 5x5 at stride 1 or 2, 7x7, or 7x3 at stride 2x1; in halves also 7x7 at stride 2, or one row",
        ),
        (
            problem
                .axes
                .iter()
                .all(|axis| axis.dilation == 1 || stride == [1; 2] && axis.dilation <= 1 << 12),
            "no stride with a dilation, and none above 4,096",
        ),
        (widest_vector(problem) * bytes_of(problem.kind) >= 4, "NHWC halves in aligned pairs"),
    ];
    if list.admits("depthwise stencil", needs) {
        list.offer(
            tiles(problem).into_iter().filter_map(|(tile, vector)| config(problem, tile, vector)),
            reason,
        );
    }
}

/// As [`rolling::measured`](super::rolling::measured). Only the large tiles of 3x3 and 5x5 can.
pub fn measured(StencilNhwcTiling { y, x, rounds, .. }: &StencilNhwcTiling, splits: i64) -> Option<i64> {
    (y.results > 2 && y.taps <= 5)
        .then(|| ceil_div((*rounds).into(), splits) * i64::from(y.results * x.results))
}

fn widest_vector(problem: &DepthwiseProblem) -> i64 {
    problem.alignments[SOURCE].min(problem.alignments[TARGET]).vector(problem.kind, problem.groups)
}

/// An axis of the tiles, and its phases.
fn phased(problem: &DepthwiseProblem, i: usize, results: i64) -> (StencilAxis, i64) {
    let (axis, side) = (problem.axes[i], problem.sides(TARGET)[i]);
    let unrolled = if i == 1 && is_line(problem) { Axis { kernel: LINE_TAPS as i32, ..axis } } else { axis };
    let (own, phases) = (along(problem, unrolled, results).0, i64::from(axis.dilation));
    if is_up(problem) {
        return (own, 1);
    }
    let (origin, count) = (-problem.padding(axis) as i32, ceil_div(ceil_div(side, phases), results) as i32);
    (StencilAxis { origin, count, ..own }, phases)
}

fn config(problem: &DepthwiseProblem, tile: [i64; 2], vector: i64) -> Option<DepthwiseConfig> {
    let [(y, row_phases), (x, column_phases)] = [0, 1].map(|i| phased(problem, i, tile[i]));
    let digits = [column_phases, x.count.into(), row_phases, y.count.into(), problem.volume(TARGET)[0]];
    let tiles = digits.into_iter().fold(problem.batch, i64::saturating_mul);
    let chunks = if is_line(problem) { ceil_div(problem.kernel()[1], LINE_TAPS) } else { 1 };
    let (passes, taps) = (chunks * i64::from(problem.depth.kernel), i64::from(y.taps * x.taps));
    let weight_bytes = passes.saturating_mul(taps * 32 * vector * 4);
    if widest_vector(problem) < vector || tiles > i32::MAX.into() || weight_bytes > MOST_SHARED {
        return None;
    }
    let (vectors, bytes, is_wgrad) =
        (problem.groups / vector, bytes_of(problem.kind), problem.pass == Pass::Wgrad);
    let groups = ceil_div(vectors, 32);
    let (jobs, shared) = if is_wgrad { (groups * passes, 0) } else { (groups, weight_bytes) };
    // A block's channels are whole sectors. Few pixels are spread over more blocks.
    let width = vectors.min(round_up(ceil_div(vectors, groups), 32 / (vector * bytes)));
    let height = (tiles * jobs / TUNED_SMS).clamp(ceil_div(96, width), STENCIL_THREADS / width);
    // The kernels' launch bounds.
    let full_blocks = if (taps + tile[0] * tile[1]) * vector <= 76 { 2 } else { 1 };
    let (rounds, resident) =
        (ceil_div(tiles, height), full_blocks * STENCIL_THREADS / round_up(width * height, 32));
    let splits = problem.splits(rounds, jobs, resident, if is_wgrad { 1 } else { 2 });
    let column_bytes = column_phases * problem.strides(SOURCE)[4] * bytes;
    let [column_phases, columns, row_phases, rows, slices] = digits.map(Divisor::new);
    let tiling = StencilNhwcTiling {
        y,
        x,
        z: problem.reaches()[0],
        column_phases,
        columns,
        row_phases,
        rows,
        slices,
        vector: vector as i32,
        groups: groups as i32,
        chunks: chunks as i32,
        tiles: tiles as u32,
        rounds: rounds as u32,
        offsets: std::array::from_fn(|column| column as i64 * column_bytes),
    };
    Some(DepthwiseConfig {
        kernel: Kernel::StencilNhwc(tiling.into()),
        grid: Grid::new(jobs * splits, [width, height], shared),
        splits,
    })
}
