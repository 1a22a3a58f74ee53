//! The configs of `csrc/kernels/depthwise/gather.cu`.

use super::cost::{Blocks, blocks_by};
use super::problem::{DepthwiseProblem, MOST_SHARED, SOURCE, TARGET};
use super::reach::coprime;
use super::{Costed, DepthwiseConfig, Kernel};
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, even_piece, next_power_of_two, round_up};
use crate::sys::abi::depthwise::{
    Axis, Divisor, GATHER_MAX_WIDTH, GATHER_ROWS, GATHER_SPREAD, GATHER_TAPS, GATHER_THREADS, GatherTiling,
    Grid,
};

pub fn configs(problem: &DepthwiseProblem) -> impl Iterator<Item = Costed> {
    let has_vectors = problem.is_nhwc() && problem.multiplier() == 1;
    let alignment = problem.alignments[SOURCE].min(problem.alignments[TARGET]);
    let widest = if problem.pass == Pass::Wgrad { 4 } else { 8 };
    let vectors = alignment.vectors(problem.kind, if has_vectors { problem.groups } else { 1 });
    vectors.filter(move |&vector| vector <= widest).filter_map(|vector| config(problem, vector))
}

/// Those of its busiest lane. A tap in the padding costs little, unless it is there for only some of a thread's `rows`.
fn taps_of_a_warp(problem: &DepthwiseProblem, rows: i64) -> f64 {
    let along = |(i, axis): (usize, Axis)| {
        let taps =
            ceil_div(axis.kernel.into(), if problem.pass == Pass::Dgrad { coprime(axis)[0] } else { 1 });
        let reach = f64::from((axis.kernel - 1) * axis.dilation) / f64::from(axis.size);
        let inside = if reach < 2.0 { 1.0 - reach / 4.0 } else { 1.0 / reach };
        taps as f64 * if i == 1 && rows > 1 { 1.0 } else { 0.15 + 0.85 * inside }
    };
    problem.summed() as f64 * problem.all_axes().into_iter().enumerate().map(along).product::<f64>()
}

fn config(problem: &DepthwiseProblem, vector: i64) -> Option<Costed> {
    let (is_wgrad, axes, [depth, height, width]) =
        (problem.pass == Pass::Wgrad, problem.reaches(), problem.volume(TARGET));
    let (rows, each) = if is_wgrad || vector > 1 { (GATHER_ROWS, vector) } else { (1, GATHER_SPREAD) };
    let period = if rows > 1 { axes[1].period.into() } else { 1 };
    let digits = [width, height.min(period), ceil_div(ceil_div(height, period), rows), depth];
    let places = problem.batch * digits.iter().product::<i64>();

    // The lanes of a pixel cover a line of the cache.
    let all_lanes = ceil_div(problem.result_channels(), each);
    let most_lanes = (128 / (vector * bytes_of(problem.kind))).min(GATHER_MAX_WIDTH);
    let lanes = if problem.is_nhwc() { even_piece(all_lanes, most_lanes) } else { 1 };
    let lanes = if is_wgrad { next_power_of_two(lanes) } else { lanes };
    let chunk_taps = if is_wgrad { even_piece(problem.taps(), GATHER_TAPS) } else { problem.taps() };
    let (groups, chunks) = (ceil_div(all_lanes, lanes), ceil_div(problem.taps(), chunk_taps));
    // Few places are spread over more blocks, of whole warps.
    let threads = round_up(lanes * places * groups * chunks / TUNED_SMS, 32).clamp(128, GATHER_THREADS);
    let (down, summed) = (threads / lanes, problem.summed());
    let shared = if is_wgrad { 0 } else { 4 * (summed * problem.taps() + 1) * lanes * each };
    if shared > MOST_SHARED || places > i32::MAX.into() {
        return None;
    }

    // The instructions in the machine code for a thread's place and for each tap, and the blocks that the registers allow.
    let (per_place, per_tap, full_blocks, weights) = match (is_wgrad, vector) {
        (false, 8) => (230.0, 120.0, 2, [4.8, 0.5, 1.5, 0.42]),
        (false, 4) => (200.0, 75.0, 3, [4.8, 0.5, 1.5, 0.42]),
        (false, _) => (220.0, 60.0, 3, [5.2, 1.23, 0.8, 0.44]),
        (true, 4) => (135.0, 62.0, 2, [8.3, 0.82, 1.2, 0.31]),
        (true, _) => (110.0, 42.0, 4, [8.3, 0.82, 1.2, 0.31]),
    };
    let (rounds, resident) =
        (ceil_div(places, down), (full_blocks * GATHER_THREADS / threads).min(blocks_by(shared)));
    let splits = problem.splits(rounds, groups * chunks, resident, if is_wgrad { 2 } else { 4 });
    let taps = if is_wgrad { round_up(chunk_taps, 3) as f64 } else { taps_of_a_warp(problem, rows) };
    let latency = 600.0 + 250.0 * if is_wgrad { taps / 3.0 } else { taps };
    let blocks = Blocks { groups: groups * chunks, tasks: rounds, splits, resident };
    let clocks = blocks.clocks(threads as f64 * (per_place + per_tap * taps), latency, 0.0);

    let [columns, row_phases, row_groups, slices] = digits.map(Divisor::new);
    let tiling = GatherTiling {
        axes,
        columns,
        row_phases,
        row_groups,
        slices,
        places: places as u32,
        rounds: rounds as u32,
        vector: vector as i32,
        groups: groups as i32,
        chunk_taps: chunk_taps as i32,
        chunks: chunks as i32,
    };
    let grid = Grid::new(groups * chunks * splits, [lanes, down], shared);
    Some((
        problem.microseconds(clocks, weights),
        DepthwiseConfig { kernel: Kernel::Gather(tiling), grid, splits },
    ))
}
