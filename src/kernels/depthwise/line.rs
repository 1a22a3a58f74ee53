//! The config of `csrc/kernels/depthwise/line.cu`.

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{bytes_of, ceil_div};
use crate::sys::abi::depthwise::{
    Axis, Divisor, Grid, LINE_AHEAD, LINE_BLOCKS, LINE_REACH, LINE_WARPS, LineTiling,
};

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>) {
    let ([y, x], width) = (problem.axes, 16 / bytes_of(problem.kind));
    let reach = x.kernel / 2;
    let is_centred = x == Axis { kernel: 2 * reach + 1, padding: reach, ..Axis::untouched(x.size) };
    let has_vectors = [SOURCE, TARGET].map(|image| problem.row_vector(image, 0)) == [width; 2];
    let needs = [
        (
            problem.is_planar()
                && y == Axis::untouched(y.size)
                && is_centred
                && i64::from(reach) <= LINE_REACH,
            "one centred row of up to nine taps, with no stride or dilation",
        ),
        (has_vectors, "NCHW rows of whole 16 bytes"),
    ];
    if list.admits("depthwise line", needs) {
        list.offer(config(problem, width), "so few taps need no shared memory");
    }
}

/// `None` if most of a warp would be idle, or if 31 bits do not count its vectors.
fn config(problem: &DepthwiseProblem, width: i64) -> Option<DepthwiseConfig> {
    let [rows, length] = problem.sides(TARGET);
    let vectors = i32::try_from(problem.batch * rows * (length / width)).ok().filter(|&count| count >= 16)?;
    let rounds = ceil_div(vectors.into(), 32 * LINE_AHEAD);
    let waves = if problem.pass == Pass::Wgrad { 2 } else { 8 };
    let splits = problem.splits(rounds, problem.groups, LINE_BLOCKS * LINE_WARPS, waves);
    let [columns, rows] = [length / width, rows].map(Divisor::new);
    Some(DepthwiseConfig {
        kernel: Kernel::Line(LineTiling { columns, rows, vectors: vectors as u32, rounds: rounds as u32 }),
        grid: Grid::new(ceil_div(problem.groups * splits, LINE_WARPS), [32 * LINE_WARPS, 1], 0),
        splits,
    })
}
