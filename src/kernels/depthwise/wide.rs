//! The configs for any kernel size at stride 1: `toeplitz.cu` and `sliding.cu` in `csrc/kernels/depthwise`.

use super::problem::{DepthwiseProblem, MOST_SHARED, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{bytes_of, ceil_div, even_piece, next_power_of_two, round_up, small};
use crate::sys::abi::depthwise::{
    CHUNK_ROWS, CHUNK_WINDOW, Grid, RUN, SLIDING_THREADS, SlidingTiling, Stage, TOEPLITZ_WARPS,
    TOEPLITZ_WGRAD_WARPS, ToeplitzTiling,
};

/// The thresholds are those that lost least in timings of each config of 1,500 random layers on an H100.
pub fn is_best(problem: &DepthwiseProblem) -> bool {
    if bytes_of(problem.kind) == 4 {
        return problem.taps() >= 256;
    }
    // The taps, less for part-filled tiles and for rows of single halves.
    let (sides @ [height, width], side) = (problem.sides(TARGET), toeplitz_side(problem));
    let tiled: i64 = sides.iter().map(|&size| round_up(size, side)).product();
    let taps = problem.taps() as f64 * (height * width) as f64 / tiled as f64 / (1 + width % 2) as f64;
    let is_wgrad = problem.pass == Pass::Wgrad;
    let least = match (problem.is_nhwc(), is_wgrad) {
        (false, false) => 20.0,
        (false, true) if problem.kernel()[0] < 4 => 12.0,
        (false, true) => 32.0,
        (true, _) => 72.0,
    };
    taps >= least
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>, reason: &'static str) {
    let is_half = bytes_of(problem.kind) == 2;
    let kernel = if is_half { "depthwise toeplitz" } else { "depthwise sliding" };
    let needs = [
        (is_half || (problem.pass == Pass::Wgrad && !problem.is_nhwc()), "wgrad in NCHW"),
        (problem.is_planar() && !problem.is_turned, "1D or 2D, and in NHWC more than one column of taps"),
        (
            problem.axes.iter().all(|axis| [axis.stride, axis.dilation] == [1; 2]),
            "a stride and a dilation of 1",
        ),
        (problem.axes.iter().all(|axis| axis.kernel <= 256), "a kernel of at most 256x256"),
    ];
    if list.admits(kernel, needs) {
        let config = match (is_half, problem.is_nhwc()) {
            (true, true) => toeplitz(&problem.in_nchw())
                .map(|config| DepthwiseConfig { kernel: Kernel::ThroughNchw, ..config }),
            (true, false) => toeplitz(problem),
            (false, _) => sliding(problem),
        };
        list.can_run(kernel, [(config.is_some(), "a window that fits shared memory")]);
        list.offer(config, reason);
    }
}

fn toeplitz_side(problem: &DepthwiseProblem) -> i64 {
    if problem.sides(TARGET).iter().any(|&side| side <= 16) { 16 } else { 32 }
}

fn toeplitz(problem: &DepthwiseProblem) -> Option<DepthwiseConfig> {
    let ([height, width], [kh, kw]) = (problem.sides(TARGET), problem.kernel());
    let side = toeplitz_side(problem);
    // Eight more columns keep the rows of a matrix on different banks.
    let stage = |rows, columns, image| {
        Stage::new([rows, columns], columns + 8, rows * (columns + 8), problem.row_vector(image, 0))
    };
    let [tiles_down, tiles_across] = small([ceil_div(height, side), ceil_div(width, side)]);
    let mut t =
        ToeplitzTiling { side: side as i32, planes: 1, tiles_down, tiles_across, ..Default::default() };
    let shared = if problem.pass == Pass::Wgrad {
        let slack = (-problem.padding(problem.axes[1])).rem_euclid(8);
        let chunk_width = if kw + slack <= 32 { kw } else { 24 };
        [t.slack, t.chunk_width, t.chunks_down, t.chunks_across] =
            small([slack, chunk_width, ceil_div(kh, CHUNK_ROWS), ceil_div(kw, chunk_width)]);
        // With few rows of taps, the spare warps share a wide tile.
        let sharers = (TOEPLITZ_WGRAD_WARPS / next_power_of_two(kh)).max(1);
        let columns = round_up(even_piece(width, side * sharers), if sharers > 1 { 16 } else { side });
        [t.sharers, t.tiles_across] = small([sharers, ceil_div(width, columns)]);
        t.grads = stage(side, columns, TARGET);
        t.window =
            stage(side + kh.min(CHUNK_ROWS) - 1, columns + round_up(chunk_width + slack - 1, 16), SOURCE);
        let plane_bytes = 2 * i64::from(t.grads.plane_pitch + t.window.plane_pitch);
        t.planes = even_piece(problem.batch, MOST_SHARED / plane_bytes) as i32;
        (i64::from(t.planes) * plane_bytes).max(TOEPLITZ_WGRAD_WARPS * 16 * CHUNK_WINDOW * 4)
    } else {
        // A window starts on a multiple of 16.
        let columns = side + kw - 1 + (-problem.padding(problem.axes[1])).rem_euclid(16);
        t.window = stage(side + kh - 1, round_up(problem.sides(SOURCE)[1].min(columns), 16), SOURCE);
        t.result_vector = problem.row_vector(TARGET, 0) as i32;
        TOEPLITZ_WARPS * 2 * i64::from(t.window.plane_pitch) + kh * (kw + 2) * 4
    };
    let tasks = ceil_div(problem.batch, t.planes.into()) * i64::from(tiles_down) * i64::from(t.tiles_across);
    t.tasks = i32::try_from(tasks).ok().filter(|_| shared <= MOST_SHARED)? as u32;

    let (groups, warps, splits) = if problem.pass == Pass::Wgrad {
        let groups = problem.groups * i64::from(t.chunks_down * t.chunks_across);
        (groups, TOEPLITZ_WGRAD_WARPS, problem.splits(tasks, groups, 2, 4))
    } else {
        (
            problem.groups,
            TOEPLITZ_WARPS,
            problem.splits(ceil_div(tasks, TOEPLITZ_WARPS), problem.groups, 5, 6),
        )
    };
    Some(DepthwiseConfig {
        kernel: Kernel::Toeplitz(t),
        grid: Grid::new(groups * splits, [32 * warps, 1], shared),
        splits,
    })
}

fn sliding(problem: &DepthwiseProblem) -> Option<DepthwiseConfig> {
    const TILE: i64 = 32;
    let (sides, [kh, kw]) = (problem.sides(TARGET), problem.kernel());
    let [height, width] = sides.map(|side| round_up(even_piece(side, TILE), RUN));
    let (tiles_down, tiles_across) = (ceil_div(sides[0], height), ceil_div(sides[1], width));
    let kernel_width = round_up(kw, RUN);
    let (rows, columns) = (height + kh - 1, width + kernel_width);
    // An odd number of vectors keeps eight rows on different banks.
    let window_size = rows * (columns + 4);
    let window = Stage::new(
        [rows, columns],
        columns + 4,
        window_size,
        problem.row_vector(SOURCE, problem.padding(problem.axes[1])),
    );
    let grads = Stage::new([height, width], width, height * width, problem.row_vector(TARGET, 0));
    let (runs, row_groups) = (kernel_width / RUN, ceil_div(kh, 8));
    let sharers = 8 * runs * row_groups;
    let slices = (256 / sharers).max(1);
    let planes = even_piece(problem.batch, TILE * TILE / (height * width));
    let planes = (MOST_SHARED / 8 / window_size).clamp(1, planes);

    let tasks = ceil_div(problem.batch, planes) * tiles_across * tiles_down;
    let threads = round_up(sharers * slices, 32);
    let shared = 4 * (planes * (window_size + height * width)).max(RUN * threads);
    if threads > SLIDING_THREADS || shared > MOST_SHARED || tasks * problem.groups > i32::MAX.into() {
        return None;
    }
    let splits = problem.splits(tasks, problem.groups, 2 * SLIDING_THREADS / threads, 4);
    let [height, width, planes, tiles_across, tiles_down, runs, row_groups, slices] =
        small([height, width, planes, tiles_across, tiles_down, runs, row_groups, slices]);
    let tiling = SlidingTiling {
        window,
        grads,
        height,
        width,
        planes,
        tiles_across,
        tiles_down,
        runs,
        row_groups,
        slices,
        tasks: tasks as u32,
    };
    Some(DepthwiseConfig {
        kernel: Kernel::Sliding(tiling),
        grid: Grid::new(problem.groups * splits, [threads, 1], shared),
        splits,
    })
}
