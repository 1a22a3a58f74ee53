//! The config of `csrc/kernels/depthwise/general.cu`.

use super::problem::{DepthwiseProblem, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::conv::Pass;
use crate::kernels::sizes::ceil_div;
use crate::sys::abi::depthwise::{GENERAL_SAMPLES, GENERAL_TAPS, GENERAL_THREADS, Grid};

pub fn config(problem: &DepthwiseProblem) -> DepthwiseConfig {
    let (batch, channels) = (problem.batch, problem.result_channels());
    let (pixels, kernel) =
        (problem.volume(TARGET).iter().product::<i64>(), Kernel::General(problem.reaches()));
    if problem.pass != Pass::Wgrad {
        let threads = ceil_div(batch, GENERAL_SAMPLES) * channels * pixels;
        let grid = Grid::new(ceil_div(threads, GENERAL_THREADS), [GENERAL_THREADS, 1], 0);
        return DepthwiseConfig { kernel, grid, splits: 1 };
    }
    let across = if problem.is_nhwc() { channels.min(32) } else { 1 };
    let (down, groups) =
        (GENERAL_THREADS / across, (problem.taps() / GENERAL_TAPS + 1) * ceil_div(channels, across));
    let splits = problem.splits(ceil_div(batch * pixels, 8 * down), groups, 3, 8);
    DepthwiseConfig { kernel, grid: Grid::new(groups * splits, [across, down], 0), splits }
}
