//! The config of `csrc/kernels/depthwise/volume.cu`.

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div};
use crate::sys::abi::depthwise::{Axis, Divisor, Grid, VOLUME_COLUMNS, VOLUME_THREADS, VolumeTiling};

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>) {
    let x = problem.axes[1];
    let is_like_x = |axis: Axis| (axis.kernel, axis.stride, axis.dilation) == (x.kernel, 1, 1);
    let has_vectors = [SOURCE, TARGET].map(|image| problem.row_vector(image, 0)) == [VOLUME_COLUMNS; 2];
    let needs = [
        (bytes_of(problem.kind) == 2 && problem.multiplier() == 1, "halves, and a multiplier of 1"),
        (
            [3, 5].contains(&x.kernel) && problem.all_axes().into_iter().all(is_like_x),
            "3x3x3 or 5x5x5 at stride 1",
        ),
        (has_vectors && x.size == x.outputs, "NCDHW rows of whole 16 bytes, which keep their width"),
        (problem.most_elements() < 1 << 31, "images of under 2^31 elements"),
    ];
    if list.admits("depthwise volume", needs) {
        list.offer(config(problem), "it is unrolled for this kernel, and loads each slice once");
    }
}

/// `None` if most of a block would be idle.
fn config(problem: &DepthwiseProblem) -> Option<DepthwiseConfig> {
    let ([depth, height, width], side) = (problem.volume(TARGET), i64::from(problem.depth.kernel));
    let rows = if side == 3 { 2 } else { 1 };
    let digits = [width / VOLUME_COLUMNS, ceil_div(height, rows)];
    let threads = |run: i64| problem.batch * digits[0] * digits[1] * ceil_div(depth, run);
    // An SM needs about three blocks to be busy. Wgrad ends with the work of two slices.
    let steps = |&run: &i64| {
        let blocks = ceil_div(problem.groups * ceil_div(threads(run), VOLUME_THREADS), TUNED_SMS);
        (blocks + 2) * (run + side + i64::from(problem.pass == Pass::Wgrad))
    };
    let run = (1..=depth.min(64)).map(|runs| ceil_div(depth, runs)).min_by_key(steps)?;
    let ([columns, row_groups], splits) = (digits.map(Divisor::new), ceil_div(threads(run), VOLUME_THREADS));
    let tiling = VolumeTiling {
        columns,
        row_groups,
        runs: Divisor::new(ceil_div(depth, run)),
        rows: rows as i32,
        run: run as i32,
    };
    let grid = Grid::new(problem.groups * splits, [VOLUME_THREADS, 1], 0);
    (2 * threads(run) >= VOLUME_THREADS).then_some(DepthwiseConfig {
        kernel: Kernel::Volume(tiling),
        grid,
        splits,
    })
}
