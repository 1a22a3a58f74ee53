//! The configs of `csrc/kernels/depthwise/toeplitz_nhwc.cu`.

use super::cost::blocks_by;
use super::problem::{DepthwiseProblem, MOST_SHARED, TARGET};
use super::{DepthwiseConfig, Kernel, Rank};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{
    Alignment, TUNED_SMS, bytes_of, ceil_div, even_piece, round_to, round_up, small,
};
use crate::sys::abi::depthwise::{
    Divisor, Grid, PlaneBox, TOEPLITZ_NHWC_BLOCKS, TOEPLITZ_NHWC_THREADS, ToeplitzNhwcTiling,
};

/// The octets of a tile's row, as the kernel instantiates them.
const ACROSS: [i64; 3] = [2, 4, 7];

/// The limits are estimates from the clocks of L1.
pub fn rank(problem: &DepthwiseProblem) -> Rank {
    let [height, width] = phase_sides(problem);
    let filling = (height * width) as f64 / (round_up(height, 16) * round_up(width, 16)) as f64;
    // The fewest taps, less for part-filled tiles, and the fewest outputs; against the stencils, and against the others.
    let limits = match problem.pass == Pass::Wgrad {
        false => [(30.0, 0), (12.0, 0)],
        true => [(30.0, 0), (12.0, 0)],
    };
    Rank::of(
        limits.map(|(taps, outputs)| problem.taps() as f64 * filling >= taps && problem.outputs() >= outputs),
    )
}

fn phase_sides(problem: &DepthwiseProblem) -> [i64; 2] {
    [0, 1].map(|i| ceil_div(problem.sides(TARGET)[i], problem.axes[i].dilation.into()))
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>, rank: Rank) {
    let needs = [
        (
            bytes_of(problem.kind) == 2
                && problem.groups % 8 == 0
                && problem.alignments == [Alignment::FULL; 2],
            "aligned halves, and channels in eights",
        ),
        (
            problem.is_planar() && problem.most_elements() / problem.batch <= i32::MAX.into(),
            "1D or 2D samples of under 2^31 elements",
        ),
        (
            problem
                .axes
                .iter()
                .all(|axis| axis.stride == 1 && axis.dilation <= 1 << 12 && axis.kernel <= 256),
            "a stride of 1, a dilation of at most 4,096 and a kernel of at most 256x256",
        ),
    ];
    if list.admits("depthwise toeplitz-nhwc", needs) {
        let tiles = ACROSS.into_iter().flat_map(|across| [4, 2, 1].map(|vectors| (across, vectors)));
        let mut costed: Vec<_> =
            tiles.filter_map(|(across, vectors)| config(problem, across, vectors)).collect();
        costed.sort_by_key(|(clocks, _)| *clocks);
        list.admits("depthwise toeplitz-nhwc", [(!costed.is_empty(), "a window that fits shared memory")]);
        let reason = match rank {
            Rank::Last => "it is made for more taps, on larger maps",
            _ => "the tensor cores repay the transpositions for so many taps",
        };
        list.offer(costed.into_iter().take(5).map(|(_, config)| config), reason);
    }
}

/// An odd number of vectors in a row keeps a matrix's rows on different banks.
fn plane_box(start: i64, octets: i64) -> PlaneBox {
    PlaneBox { start: start as i32, pitch: 16 * (octets | 1) as i32, quads: Divisor::new(2 * octets) }
}

/// With an estimate of its clocks.
fn config(problem: &DepthwiseProblem, across: i64, vectors: i64) -> Option<(i64, DepthwiseConfig)> {
    let ([kh, kw], is_wgrad) = (problem.kernel(), problem.pass == Pass::Wgrad);
    let phases = [0, 1].map(|i| i64::from(problem.axes[i].dilation));
    let sides = phase_sides(problem);
    let [height, width] = [even_piece(sides[0], 16), even_piece(sides[1], 8 * across)];
    let [tiles_down, tiles_across] = [ceil_div(sides[0], height), ceil_div(sides[1], width)];
    // A row of taps takes `rounds`, in each of which an octet of results meets `reach` octets of the window.
    let rounds_of =
        |reach: i64| if is_wgrad { ceil_div(kw, 8 * (reach - 1)) } else { ceil_div(kw + 7, 8 * reach) };
    let reach = if rounds_of(3) < rounds_of(2) { 3 } else { 2 };
    let rounds = rounds_of(reach);
    let octets = across + if is_wgrad { rounds * (reach - 1) } else { rounds * reach - 1 };

    let (window, rows) = (plane_box(0, octets), height + kh - 1);
    let grads = plane_box(rows * i64::from(window.pitch), across);
    let result_pitch = 8 * (across | 1);
    let bytes = match is_wgrad {
        true => i64::from(grads.start + 16 * grads.pitch),
        false => i64::from(grads.start).max(4 * height * result_pitch),
    };
    let plane_bytes = if vectors > 1 { round_to(bytes, 128 / vectors, 128) } else { bytes };
    let entries = if is_wgrad { kh * kw + 1 } else { kh * (kw + 2) };
    let (shared, groups) = (8 * vectors * (plane_bytes + 4 * entries), ceil_div(problem.groups, 8 * vectors));
    let tasks =
        [tiles_down, tiles_across, phases[0], phases[1]].into_iter().fold(problem.batch, i64::saturating_mul);
    if shared > MOST_SHARED || tasks > i32::MAX.into() {
        return None;
    }
    let resident = blocks_by(shared).min(TOEPLITZ_NHWC_BLOCKS);
    let splits = problem.splits(tasks, groups, resident, 2);

    // Of L1, for one plane of a task. A warp's access of global memory takes one for each pixel.
    let math = kh * rounds * (2 * (across + reach - 1) + if is_wgrad { 3 * reach - 1 } else { reach });
    let moved = (rows * (width + kw - 1) + height * width) / (8 * vectors);
    let plane = math + moved + rows * octets / 8 + height * across / if is_wgrad { 8 } else { 2 };
    let blocks = ceil_div(groups * splits, TUNED_SMS);
    let clocks = ceil_div(tasks, splits) * (blocks * 8 * vectors * plane + ceil_div(blocks, resident) * 3000);

    let [top, left] = problem.axes.map(|axis| -problem.padding(axis));
    let [height, width, top, left, across, reach, vector_bits, plane_bytes, table_bytes, result_pitch] =
        small([
            height,
            width,
            top,
            left,
            across,
            reach,
            vectors.ilog2().into(),
            plane_bytes,
            4 * entries,
            result_pitch,
        ]);
    let grid = Grid::new(groups * splits, [TOEPLITZ_NHWC_THREADS, 1], shared);
    let [column_phases, tiles_across, row_phases, tiles_down, groups, entries, row_entries] =
        [phases[1], tiles_across, phases[0], tiles_down, groups, entries, kw + 2].map(Divisor::new);
    let tiling = ToeplitzNhwcTiling {
        window,
        grads,
        column_phases,
        tiles_across,
        row_phases,
        tiles_down,
        groups,
        entries,
        row_entries,
        height,
        width,
        top,
        left,
        across,
        reach,
        vector_bits,
        plane_bytes,
        table_bytes,
        result_pitch,
        tasks: tasks as u32,
    };
    Some((clocks, DepthwiseConfig { kernel: Kernel::ToeplitzNhwc(tiling.into()), grid, splits }))
}
