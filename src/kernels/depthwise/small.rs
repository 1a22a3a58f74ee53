//! The config of `csrc/kernels/depthwise/small.cu`.

use super::problem::{DepthwiseProblem, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{bytes_of, ceil_div, even_piece, next_power_of_two};
use crate::sys::abi::depthwise::{Divisor, Grid, PARTIAL_SUM_THREADS, Reach, SMALL_THREADS, SmallTiling};

fn products(problem: &DepthwiseProblem) -> i64 {
    problem.outputs().saturating_mul(problem.taps())
}

fn pixels(problem: &DepthwiseProblem) -> i64 {
    problem.batch * problem.volume(TARGET).iter().product::<i64>()
}

/// In which a thread loads its taps.
fn rounds(problem: &DepthwiseProblem) -> i64 {
    let tile = if problem.kernel()[0] == 1 { [1, 1, 8] } else { [1, 3, 3] };
    let along = problem.reaches().into_iter().zip(tile);
    along.fold(problem.summed(), |rounds, (reach, taps)| {
        rounds.saturating_mul(ceil_div(reach.kernel.into(), taps * i64::from(reach.tap_step)))
    })
}

/// The limits are fitted to the times of real and random layers.
fn beats(problem: &DepthwiseProblem, rival: &Kernel) -> bool {
    let (work, serial) = match problem.pass {
        Pass::Wgrad => (products(problem), pixels(problem)),
        _ => (problem.elements(TARGET).saturating_mul(rounds(problem).saturating_add(2)), rounds(problem)),
    };
    // The most work, and the most in one thread or tap; against the stencils, and against the others.
    let limits = match (problem.pass == Pass::Wgrad, problem.is_nhwc()) {
        (false, false) => [[400_000, 12], [600_000, 16]],
        (false, true) => [[600_000, 4], [1_500_000, 32]],
        (true, false) => [[30_000, 256], [3_000_000, 256]],
        (true, true) => [[1_000_000, 256], [1_000_000, 256]],
    };
    let is_stencil = matches!(
        rival,
        Kernel::StencilNchw(_) | Kernel::StencilNhwc(_) | Kernel::Line(_) | Kernel::Volume(_)
    );
    let [most, longest] = limits[usize::from(!is_stencil)];
    // The others' tiles suffer from a stride, and gain from a single tap.
    match problem.pass {
        _ if is_stencil || problem.pass == Pass::Wgrad => work <= most && serial <= longest,
        _ if problem.taps() == 1 => work <= most / 2,
        Pass::Forward if problem.axes[1].stride > 1 => work <= most + 700_000 && serial <= 32,
        _ => work <= most && serial <= longest,
    }
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>) {
    let needs = [
        (bytes_of(problem.kind) < 8, "halves or f32"),
        (products(problem).max(problem.most_elements()) <= 1 << 26, "at most 2^26 multiply-adds and pixels"),
    ];
    if list.can_run("depthwise small", needs) {
        let reasons = ["the layer is so small that the shortest code wins", "it is made for smaller layers"];
        list.challenge([config(problem)], |rival| beats(problem, &rival.kernel), reasons);
    }
}

fn config(problem: &DepthwiseProblem) -> DepthwiseConfig {
    let (channels, taps, is_wgrad) = (problem.result_channels(), problem.taps(), problem.pass == Pass::Wgrad);
    // With more, a warp's weights would lie in too many lines.
    let most_lanes = if !problem.is_nhwc() {
        1
    } else if is_wgrad || taps <= 16 {
        16
    } else {
        8
    };
    let (lanes, [depth, height, width]) = (even_piece(channels, most_lanes), problem.volume(TARGET));
    let (groups, pixels) = (ceil_div(channels, lanes), pixels(problem));
    let grid = if is_wgrad {
        // A thread loads its terms in about two rounds. In NHWC a warp reads whole sectors.
        let most = PARTIAL_SUM_THREADS / if problem.is_nhwc() { 8 } else { 2 };
        let sharers = next_power_of_two(ceil_div(pixels, 8)).min(most);
        let width = PARTIAL_SUM_THREADS / sharers;
        Grid::new(ceil_div(groups * lanes * (taps + 1), width), [width, sharers], 0)
    } else {
        Grid::new(ceil_div(groups * lanes * pixels, SMALL_THREADS), [SMALL_THREADS, 1], 0)
    };
    let [kh, kw] = problem.kernel();
    let [lanes, columns, rows, slices, groups, taps, kernel_columns, kernel_rows] =
        [lanes, width, height, depth, groups, taps + 1, kw, kh].map(Divisor::new);
    let tiling = SmallTiling {
        // The kernel multiplies it, and any longer step also leaves the taps.
        axes: problem.reaches().map(|reach| Reach { tap_step: reach.tap_step.min(reach.kernel), ..reach }),
        lanes,
        columns,
        rows,
        slices,
        groups,
        taps,
        kernel_columns,
        kernel_rows,
        channels: channels as u32,
        pixels: pixels as i32,
        is_one_row: (kh == 1).into(),
    };
    DepthwiseConfig { kernel: Kernel::Small(tiling.into()), grid, splits: 1 }
}
