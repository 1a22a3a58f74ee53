//! The configs of `csrc/kernels/depthwise/polyphase.cu`: a search over boxes, by their instructions and traffic.

use super::cost::{Blocks, Clocks, blocks_by};
use super::problem::{DepthwiseProblem, MOST_SHARED, SOURCE, TARGET};
use super::reach::coprime;
use super::{Costed, DepthwiseConfig, Kernel};
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{bytes_of, ceil_div, even_piece, round_to, round_up, small};
use crate::sys::abi::depthwise::{
    Divisor, Grid, LONG_RUN, Lattice, MAX_RUN, POLYPHASE_THREADS, POLYPHASE_TILE, PhaseAxis, PolyphaseTiling,
    STAGED_ROWS,
};

/// Of a lattice, in pixels. It keeps the coordinates of cells beyond the image within 32 bits.
pub const MOST_STEP: i64 = 1 << 12;
/// The launch bounds leave registers for so many threads on an SM.
const RESIDENT_THREADS: i64 = 2 * POLYPHASE_THREADS;
/// What a byte between L2 and an SM costs, in instructions of one thread. Half of that time is taken to be hidden.
const BYTE_COST: f64 = 2.0;

/// What L2 fetches around an address.
const PREFETCHED_BYTES: i64 = 64;

/// One axis, whatever the box.
#[derive(Clone, Copy)]
struct Phases {
    /// The steps of the results' lattice, and of the source's.
    period: i64,
    step: i64,
    result_phases: i64,
    tap_phases: i64,
    tap_step: i64,
    /// The most in one phase.
    results: i64,
    taps: i64,
    /// In wgrad, the taps of a thread.
    chunk: i64,
}

/// A candidate for a block's work.
#[derive(Clone, Copy)]
struct Tile {
    planes: i64,
    threads: [i64; 3],
    each: [i64; 3],
}

struct Search<'a> {
    problem: &'a DepthwiseProblem,
    axes: [Phases; 3],
    is_wgrad: bool,
}

/// The best box, and the best with other planes or another size of block.
pub fn configs(problem: &DepthwiseProblem) -> Vec<Costed> {
    let search = Search::new(problem);
    let mut costed: Vec<_> = search.tiles().filter_map(|tile| Some((search.clocks(tile)?, tile))).collect();
    costed.sort_by(|(a, _), (b, _)| (a.work + a.wait).total_cmp(&(b.work + b.wait)));
    let is_large = |tile: Tile| search.threads(tile) > POLYPHASE_THREADS / 2;
    let Some(&(_, best)) = costed.first() else { return vec![] };
    let other_size = costed.iter().find(|(_, tile)| is_large(*tile) != is_large(best));
    let other_planes =
        costed.iter().find(|(_, tile)| tile.planes != best.planes && is_large(*tile) == is_large(best));
    let chosen = [costed.first(), other_size, other_planes].into_iter().flatten();
    let weights = match (search.is_wgrad, bytes_of(problem.kind)) {
        (true, _) => [13.6, 1.4, 0.4, 0.1],
        (false, 2) => [9.6, 1.2, 0.2, 0.9],
        (false, _) => [9.6, 1.2, 0.2, 0.3],
    };
    chosen.map(|&(clocks, tile)| (problem.microseconds(clocks, weights), search.config(tile))).collect()
}

/// The even pieces of `total` that are at most a power of two up to `most`.
fn pieces(total: i64, most: i64) -> impl Iterator<Item = i64> + Clone {
    let limits = (0..=most.ilog2()).map(|power| 1 << power).take_while(move |limit| *limit < 2 * total);
    limits.map(move |limit| even_piece(total, limit))
}

impl<'a> Search<'a> {
    fn new(problem: &'a DepthwiseProblem) -> Self {
        let axes = [0, 1, 2].map(|i| {
            let (axis, size) = (problem.all_axes()[i], problem.volume(TARGET)[i]);
            let ([tap_step, output_step], kernel) = (coprime(axis), i64::from(axis.kernel));
            let input_step = output_step * i64::from(axis.stride);
            let (period, step, tap_phases) = match problem.pass {
                Pass::Dgrad => (input_step, output_step, 1),
                _ => (output_step, input_step, tap_step.min(kernel)),
            };
            let (results, taps) = (ceil_div(size, period), ceil_div(kernel, tap_step));
            let chunk =
                [1, even_piece(taps, POLYPHASE_TILE), if taps <= MAX_RUN { taps } else { LONG_RUN }][i];
            Phases {
                period,
                step,
                result_phases: period.min(size),
                tap_phases,
                tap_step,
                results,
                taps,
                chunk,
            }
        });
        Self { problem, axes, is_wgrad: problem.pass == Pass::Wgrad }
    }

    fn product(&self, of: impl Fn(Phases) -> i64) -> i64 {
        self.axes.into_iter().map(of).product()
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        let [z, y, x] = self.axes.map(|axis| axis.results);
        // Even, for the loads of pairs.
        let planes = pieces(self.problem.result_channels(), 64)
            .map(|planes| if self.problem.is_nhwc() && planes > 1 { round_up(planes, 2) } else { planes });
        let heights: Vec<_> = if self.is_wgrad { pieces(y, 32).collect() } else { vec![POLYPHASE_TILE] };
        let mut tiles = vec![];
        for (planes, height) in planes.flat_map(|planes| heights.iter().map(move |&height| (planes, height)))
        {
            let room = POLYPHASE_THREADS / planes / self.chunks();
            for across in pieces(ceil_div(x, POLYPHASE_TILE), 128).filter(|&across| across <= room) {
                for down in pieces(ceil_div(y, height), 64).filter(|&down| across * down <= room) {
                    let depths = pieces(z, 32).filter(|&deep| across * down * deep <= room);
                    let each = [1, height, POLYPHASE_TILE];
                    tiles.extend(depths.map(|deep| Tile { planes, threads: [deep, down, across], each }));
                }
            }
        }
        tiles.into_iter()
    }

    /// How many threads share the taps.
    fn chunks(&self) -> i64 {
        if self.is_wgrad { self.product(|axis| ceil_div(axis.taps, axis.chunk)) } else { 1 }
    }

    fn threads(&self, tile: Tile) -> i64 {
        round_up(tile.planes * tile.threads.iter().product::<i64>() * self.chunks(), 32)
    }

    fn passes(&self) -> i64 {
        if self.is_wgrad { 1 } else { self.problem.summed() * self.product(|axis| axis.tap_phases) }
    }

    /// The blocks that differ in more than their tasks, and the tasks of each.
    fn groups_and_tasks(&self, tile: Tile) -> [i64; 2] {
        let boxes = (0..3).map(|i| ceil_div(self.axes[i].results, tile.sides()[i])).product::<i64>();
        let (groups, tasks) =
            (ceil_div(self.problem.result_channels(), tile.planes), self.problem.batch * boxes);
        let result_phases = self.product(|axis| axis.result_phases);
        match self.is_wgrad {
            true => [groups * self.product(|axis| axis.tap_phases), tasks * result_phases],
            false => [groups * result_phases, tasks],
        }
    }

    /// Eight lanes then read different planes. Results in NHWC are also written so.
    fn is_plane_major(&self, tile: Tile) -> bool {
        if self.is_wgrad { tile.planes >= 8 } else { self.problem.is_nhwc() }
    }

    /// A warp skips the rows of taps that meet only padding in all its lanes, so they should have few rows of results.
    /// Eight lanes of one row keep to different banks.
    fn plane_digit(&self, tile: Tile) -> i32 {
        match self.is_plane_major(tile) {
            true => 0,
            false if !self.is_wgrad && tile.threads[2] % 8 == 0 => 1,
            false => 3,
        }
    }

    /// The rows of taps that a warp skips on average, where the axis has no phases.
    fn skipped_rows(&self, tile: Tile) -> i64 {
        let (y, padding) = (self.axes[1], self.problem.padding(self.problem.all_axes()[1]));
        if [y.period, y.step] != [1; 2] {
            return 0;
        }
        let lanes = tile.threads[2] * if self.plane_digit(tile) <= 1 { tile.planes } else { 1 };
        let rows = POLYPHASE_TILE * ceil_div(32, lanes).min(tile.threads[1]);
        let warps = ceil_div(y.results, rows);
        let at_top: i64 = (1..=warps)
            .map(|warp| padding.min(y.taps) + 1 - warp * rows)
            .take_while(|skipped| *skipped > 0)
            .sum();
        (2 * at_top / warps).min(y.taps - 1)
    }

    /// Of a row, and of a plane.
    fn weight_pitches(&self) -> [i64; 2] {
        let [z, y, x] = self.axes.map(|axis| axis.taps);
        [round_up(x, 4), round_to(self.passes() * z * y * round_up(x, 4), 4, 8)]
    }

    /// The window of the `SOURCE`, or the box of the `TARGET`; and the bytes that staging it takes from L2.
    fn lattice(&self, tile: Tile, image: usize, start: i64) -> (Lattice, i64) {
        let (problem, bytes) = (self.problem, bytes_of(self.problem.kind));
        let steps = self.axes.map(|axis| if image == SOURCE { axis.step } else { axis.period });
        let cells =
            [0, 1, 2].map(|i| tile.sides()[i] + if image == SOURCE { self.axes[i].taps - 1 } else { 0 });
        let has_pairs = |count| bytes == 2 && problem.alignments[image].vector(problem.kind, count) >= 2;
        let pairs_planes =
            problem.is_nhwc() && problem.multiplier() == 1 && has_pairs(problem.groups | tile.planes);
        let pairs_columns = steps[2] == 1 && bytes == 2 && problem.row_vector(image, 0) >= 2;
        let [plane_vector, column_vector] = [pairs_planes, pairs_columns].map(|pairs| 1 + i64::from(pairs));

        // Odd numbers of vectors spread the rows, and the planes, over the banks.
        let spill = i64::from(pairs_columns && image == SOURCE);
        let pitch = round_to(cells[2] + 2 * spill, 4, 8);
        let (slice_pitch, plane_pitch) = (cells[1] * pitch, round_to(cells[0] * cells[1] * pitch, 4, 8));
        let [depth, height, width] = [0, 1, 2].map(|i| {
            (cells[i] + if i == 2 { spill } else { 0 }).min(ceil_div(problem.volume(image)[i], steps[i]))
        });
        let (inner_planes, outer_planes) =
            if problem.is_nhwc() { (tile.planes / plane_vector, 1) } else { (1, tile.planes) };
        let digits = [inner_planes, ceil_div(width, column_vector), ceil_div(height, STAGED_ROWS), depth];
        let row_bytes = match problem.is_nhwc() {
            true => width * round_up(tile.planes * bytes, 32),
            false => tile.planes * (width * (steps[2] * bytes).min(32) + 32),
        };
        let [.., slice, row, column] = problem.strides(image);
        let prefetch_step =
            if problem.is_nhwc() { 1 } else { (PREFETCHED_BYTES / (steps[2] * bytes)).max(1) };
        // The last one takes the row's last pixel.
        let prefetches = [ceil_div(width - 1, prefetch_step) + 1, height];
        let [prefetched_columns, prefetched_rows] = prefetches.map(Divisor::new);
        let [inner_planes, columns, row_groups, slices] = digits.map(Divisor::new);
        let [start, pitch, slice_pitch, plane_pitch, plane_vector, column_vector] =
            [start, pitch, slice_pitch, plane_pitch, plane_vector, column_vector]
                .map(|n| n.min(MOST_SHARED) as i32);
        let lattice = Lattice {
            steps: steps.map(Divisor::new),
            distances: [0, 1, 2].map(|i| steps[i].wrapping_mul([slice, row, column][i]) as u32),
            cells: small(cells),
            start,
            pitch,
            slice_pitch,
            plane_pitch,
            plane_vector,
            column_vector,
            inner_planes,
            columns,
            row_groups,
            slices,
            items: (outer_planes * digits.iter().product::<i64>()) as u32,
            prefetch_step: prefetch_step as i32,
            prefetched_columns,
            prefetched_rows,
            prefetches: (outer_planes * depth * prefetches.iter().product::<i64>()) as u32,
        };
        (lattice, depth * height * row_bytes)
    }

    /// The window, the gradient's box, the bytes of shared memory, and those that a pass takes from L2.
    fn staging(&self, tile: Tile) -> (Lattice, Lattice, i64, i64) {
        // A pair may start one cell before the window.
        let start = 4 + if self.is_wgrad { 0 } else { tile.planes * self.weight_pitches()[1] };
        let (window, traffic) = self.lattice(tile, SOURCE, start);
        let end = start + tile.planes * i64::from(window.plane_pitch);
        if !self.is_wgrad {
            return (window, Lattice::default(), 4 * end, traffic);
        }
        // The last chunk may read so far beyond the window.
        let start = end + (POLYPHASE_TILE - 1) * i64::from(window.pitch) + LONG_RUN;
        let (grads, more_traffic) = self.lattice(tile, TARGET, start);
        let accumulators = (self.product(|axis| axis.chunk) + 1) * (self.threads(tile) + 1);
        (
            window,
            grads,
            4 * accumulators.max(start + tile.planes * i64::from(grads.plane_pitch)),
            traffic + more_traffic,
        )
    }

    fn result_vector(&self) -> i64 {
        if self.axes[2].period == 1 { self.problem.row_vector(TARGET, 0).min(4) } else { 1 }
    }

    fn blocks(&self, tile: Tile, shared: i64) -> Blocks {
        let ([groups, tasks], resident) =
            (self.groups_and_tasks(tile), RESIDENT_THREADS / self.threads(tile));
        let resident = resident.min(blocks_by(shared));
        Blocks { groups, tasks, splits: self.problem.splits(tasks, groups, resident, 2), resident }
    }

    /// A thread's instructions in one pass, counted in the machine code. A float from shared memory costs four.
    fn instructions(&self, tile: Tile) -> f64 {
        let [z, y, x] = self.axes;
        let row = |run: i64| 4 * round_up(run + POLYPHASE_TILE - 1, 4);
        if self.is_wgrad {
            let step = (y.chunk * (4 * x.chunk + 2) + 14).max(row(x.chunk) + 16);
            return (120 + (tile.each[1] + y.chunk - 1) * step) as f64;
        }
        let rows_of_taps = y.taps - self.skipped_rows(tile);
        let of_run = |run: i64| {
            let weights = round_up(run, 4) * if self.is_plane_major(tile) { 4 } else { 1 };
            (3 * row(run)).max(60) + rows_of_taps * (16 * run + 10).max(row(run) + weights)
        };
        let long_runs = (x.taps - 2).max(0) / LONG_RUN;
        (110 + z.taps * (long_runs * of_run(LONG_RUN) + of_run(x.taps - long_runs * LONG_RUN))) as f64
    }

    /// None if it does not fit.
    fn clocks(&self, tile: Tile) -> Option<Clocks> {
        let ((window, grads, shared, traffic), [groups, tasks]) =
            (self.staging(tile), self.groups_and_tasks(tile));
        let (bytes, passes) = (bytes_of(self.problem.kind), self.passes());
        if shared > MOST_SHARED || tasks.saturating_mul(passes).max(groups) > i32::MAX.into() {
            return None;
        }
        let (threads, items) = (self.threads(tile) as f64, f64::from(window.items + grads.items));
        let staged = items * if bytes == 2 { 125.0 } else { 70.0 };
        let pass =
            threads * self.instructions(tile) + staged + shared as f64 / 4.0 + BYTE_COST * traffic as f64;
        // Each store of a warp moves whole sectors.
        let stored = match (self.is_wgrad, self.problem.is_nhwc()) {
            (true, _) => 0,
            (_, true) => round_up(tile.planes * bytes, 32),
            _ => tile.planes * (4 * self.axes[2].period * bytes).min(32) / self.result_vector(),
        };
        let task = passes as f64 * pass + BYTE_COST * (stored * tile.sides().iter().product::<i64>()) as f64;
        let loads = if bytes == 2 { (items / threads / 3.0).ceil() } else { 1.0 };
        let latency = passes as f64 * (300.0 + 900.0 * loads + self.instructions(tile) + staged / threads);
        // A block's threads stage its weights, or add its accumulators.
        let taps = tile.planes * passes * self.product(|axis| axis.taps);
        Some(self.blocks(tile, shared).clocks(task, latency, 1500.0 + 400.0 * taps as f64 / threads))
    }

    fn config(&self, tile: Tile) -> DepthwiseConfig {
        let (window, grads, shared, _) = self.staging(tile);
        let Blocks { groups, tasks, splits, .. } = self.blocks(tile, shared);
        let axes = [0, 1, 2].map(|i| {
            let (axis, side) = (self.axes[i], tile.sides()[i]);
            let [period, result_phases, tap_step, tap_phases, tiles] = [
                axis.period,
                axis.result_phases,
                axis.tap_step,
                axis.tap_phases,
                ceil_div(axis.results, side),
            ]
            .map(Divisor::new);
            let [taps, tile, threads, each, chunk, chunks] = small([
                axis.taps,
                side,
                tile.threads[i],
                tile.each[i],
                axis.chunk,
                ceil_div(axis.taps, axis.chunk),
            ]);
            let reach = self.problem.reaches()[i];
            PhaseAxis {
                reach,
                period,
                result_phases,
                tap_step,
                tap_phases,
                taps,
                tile,
                tiles,
                threads,
                each,
                chunk,
                chunks,
            }
        });
        let [weight_pitch, weight_plane_pitch] = small(self.weight_pitches());
        let tiling = PolyphaseTiling {
            axes,
            window,
            grads,
            planes: tile.planes as i32,
            groups: ceil_div(self.problem.result_channels(), tile.planes) as i32,
            plane_digit: self.plane_digit(tile),
            passes: self.passes() as i32,
            weight_pitch,
            weight_plane_pitch,
            result_vector: self.result_vector() as i32,
            tasks: tasks as u32,
        };
        let grid = Grid::new(groups * splits, [self.threads(tile), 1], shared);
        DepthwiseConfig { kernel: Kernel::Polyphase(tiling.into()), grid, splits }
    }
}

impl Tile {
    fn sides(self) -> [i64; 3] {
        [0, 1, 2].map(|i| self.threads[i] * self.each[i])
    }
}
