//! The configs of `csrc/kernels/depthwise/toeplitz_nhwc.cu`.

use super::cost::{Blocks, blocks_by};
use super::problem::{DepthwiseProblem, MOST_SHARED, TARGET};
use super::{Costed, DepthwiseConfig, Kernel};
use crate::kernels::choice::Configs;
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{Alignment, bytes_of, ceil_div, even_piece, round_to, small};
use crate::sys::abi::depthwise::{
    Divisor, Grid, PlaneBox, TOEPLITZ_NHWC_BLOCKS, TOEPLITZ_NHWC_THREADS, ToeplitzNhwcTiling,
};

/// The octets of a tile's row, as the kernel instantiates them.
const ACROSS: [i64; 3] = [2, 4, 7];

/// In microseconds: a constant, and so many for ten million multiply-adds, for a pass over memory and for a tap. They are
/// fitted to layers that both kernels can run, and lean to the rival where the fit is loose.
fn time_of(rival: &Kernel, problem: &DepthwiseProblem) -> f64 {
    let [constant, products, memory, taps] = match (rival, problem.pass == Pass::Wgrad) {
        (Kernel::Small(_), false) => [4.4, 6.4, 4.8, 0.026],
        (Kernel::Small(_), true) => [6.3, 28.0, 5.8, 0.0],
        (Kernel::StencilNhwc(_) | Kernel::Rolling(_), false) => [4.5, 0.41, 0.61, 0.2],
        (Kernel::StencilNhwc(_) | Kernel::Rolling(_), true) => [6.3, 0.62, 0.63, 0.22],
        (Kernel::ThroughNchw, false) => [13.3, 0.1, 3.4, 0.0],
        (Kernel::ThroughNchw, true) => [15.9, 0.13, 5.2, 0.0],
        (_, false) => [10.3, 0.76, 0.8, 0.03],
        (_, true) => [8.5, 1.28, 1.1, 0.01],
    };
    let per_tap = taps + products * problem.outputs() as f64 / 1e7;
    constant + memory * problem.pass_over_memory() + per_tap * problem.taps() as f64
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>) {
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
    if list.can_run("depthwise toeplitz-nhwc", needs) {
        let tiles = ACROSS.into_iter().flat_map(|across| [4, 2, 1].map(|vectors| (across, vectors)));
        let mut costed: Vec<_> =
            tiles.filter_map(|(across, vectors)| config(problem, across, vectors)).collect();
        costed.sort_by(|a, b| a.0.total_cmp(&b.0));
        list.can_run("depthwise toeplitz-nhwc", [(!costed.is_empty(), "a window that fits shared memory")]);
        let own = costed.first().map_or(f64::INFINITY, |best| best.0);
        list.challenge(
            costed.into_iter().take(5).map(|(_, config)| config),
            |rival| own < time_of(&rival.kernel, problem),
            [
                "the tensor cores repay the transpositions",
                "the transpositions cost more than the tensor cores gain",
            ],
        );
    }
}

/// An odd number of vectors in a row keeps a matrix's rows on different banks.
fn plane_box(start: i64, octets: i64) -> PlaneBox {
    PlaneBox { start: start as i32, pitch: 16 * (octets | 1) as i32, quads: Divisor::new(2 * octets) }
}

fn config(problem: &DepthwiseProblem, across: i64, vectors: i64) -> Option<Costed> {
    let ([kh, kw], is_wgrad) = (problem.kernel(), problem.pass == Pass::Wgrad);
    let phases = [0, 1].map(|i| i64::from(problem.axes[i].dilation));
    let sides = [0, 1].map(|i| ceil_div(problem.sides(TARGET)[i], phases[i]));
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
    let table = 8 * vectors * entries;
    let (shared, groups) = (8 * vectors * plane_bytes + 4 * table, ceil_div(problem.groups, 8 * vectors));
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
    let (math, staged) =
        (math as f64, (rows * octets / 8 + height * across / if is_wgrad { 8 } else { 2 }) as f64);
    // The factors are fitted, to within 10%.
    let (plane, latency, start, weights) = match is_wgrad {
        false => (
            math + 0.47 * moved as f64 + 1.94 * staged,
            3000.0,
            8200.0 + 3.3 * table as f64,
            [0.0, 1.0, 1.0, 0.27],
        ),
        true => (1.8 * math + 3.5 * staged, 3500.0, 9700.0 + 2.5 * table as f64, [1.5, 1.0, 1.0, 0.4]),
    };
    // `clocks` counts instructions, of which an SM issues 128 at once.
    let clocks =
        Blocks { groups, tasks, splits, resident }.clocks((128 * 8 * vectors) as f64 * plane, latency, start);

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
    Some((
        problem.microseconds(clocks, weights),
        DepthwiseConfig { kernel: Kernel::ToeplitzNhwc(tiling.into()), grid, splits },
    ))
}
