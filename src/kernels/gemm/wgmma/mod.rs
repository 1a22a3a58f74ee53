//! The configs of `wgmma.cu` and `tf32x3.cu` in `csrc/kernels/gemm`.

mod matrix;
mod tiling;

use std::fmt;

use matrix::MAX_COUNT;
use tch::Kind;
use tiling::{CostModel, Stores, Tiling};

use super::{Digit, GemmData, GemmProblem, Index, Output, SplitK};
use crate::Result;
use crate::kernels::sizes::{LONGEST_THREAD_SUM, TUNED_SMS, ceil_div, round_up, small};
use crate::kernels::target::{address, scratch};
use crate::sys::abi::gemm::{
    Divisor, LINE_BYTES, Matrix, PIPELINE_BYTES, Tf32x3Params, TileSchedule, WgmmaParams,
};

/// Shorter runs of an index would leave the tiles that each one starts mostly empty.
pub const SHORTEST_RUN: i64 = 32;

/// Without images, an M that lies in runs, such as the pixels of each sample, becomes a batch of GEMMs. Where
/// only the output has runs, its stores follow them, and the tiles stay full.
fn with_even_m(problem: &GemmProblem) -> GemmProblem {
    let mut even = *problem;
    let has_vectors = problem.out.n.spacing() == 1 && problem.out.n.0[0].size % problem.machine.vector() == 0;
    let stores_follow =
        problem.a.mn.single().is_some() && problem.batch[0] == 1 && has_vectors && problem.offsets[2] == 0;
    if problem.a.image.is_none() && problem.batch[1] == 1 && problem.bias_strides[2] == 0 && !stores_follow {
        let [Index([a, a_runs, rest]), Index([out, out_runs, _])] =
            Index::merged_alike([problem.a.mn, problem.out.m]);
        if a.size >= SHORTEST_RUN && rest.size == 1 {
            (even.a.mn, even.out.m) = (Index::plain(a.size, a.stride), Index::plain(out.size, out.stride));
            (even.batch[1], even.a.batch[1], even.b.batch[1], even.out.batch[1]) =
                (a_runs.size, a_runs.stride, 0, out_runs.stride);
        }
    }
    even
}

/// A problem as TMA sees it.
#[derive(Clone, Copy)]
struct TmaGemm {
    problem: GemmProblem,
    is_swapped: bool,
    operands: [Matrix; 2],
    /// (channel, x, y), whether they are K or one operand's M or N.
    taps: Index,
    taps_in_mn: bool,
    k: Index,
}

impl TmaGemm {
    fn of(problem: &GemmProblem) -> Option<Self> {
        let (problem, bytes) = (with_even_m(problem), problem.machine.element_bytes());
        let GemmProblem { a, b, batch, bias_strides, offsets, .. } = problem;
        if offsets[..2] != [0; 2] || batch != [1; 2] && (a.image.is_some() || bias_strides[2] != 0) {
            return None;
        }
        let taps_in_mn = a.has_positions_in_k();
        let (first, k, taps) = match a.image {
            Some(image) if taps_in_mn => {
                let positions = b.k.single()?;
                (Matrix::im2col(&a, image, bytes)?, Index::plain(positions.size, positions.stride), a.mn)
            }
            Some(image) => (Matrix::im2col(&a, image, bytes)?, b.k, a.k),
            None => {
                let [own, other] = Index::merged_alike([a.k, b.k]);
                (Matrix::tiled(&a, own, batch, bytes)?, other, own)
            }
        };
        let operands = [first, Matrix::tiled(&b, k, batch, bytes)?];
        Some(Self { problem, is_swapped: false, operands, taps, taps_in_mn, k })
    }

    fn swapped(self) -> Self {
        Self {
            problem: self.problem.swapped(),
            is_swapped: true,
            operands: [self.operands[1], self.operands[0]],
            ..self
        }
    }

    fn line(&self) -> i64 {
        LINE_BYTES / self.problem.machine.element_bytes()
    }

    fn k_tiles(&self) -> i64 {
        let Index([inner, across, down]) = self.k;
        ceil_div(inner.size, self.line()) * across.size * down.size
    }

    /// `None` if the results can only be added up from partial sums.
    fn direct_output(&self) -> Option<(Matrix, Stores)> {
        let GemmProblem { machine, out, batch, offsets, .. } = &self.problem;
        let is_aligned = offsets[2] == 0 && out.n.count() % machine.vector() == 0;
        let by_tma = Matrix::output(out, *batch, machine.element_bytes()).filter(|_| is_aligned);
        let ragged = || Some((Matrix::ragged_output(out, machine.element_bytes())?, Stores::Elements));
        by_tma.map(|out| (out, Stores::Tma)).or_else(ragged).filter(|_| !self.taps_in_mn)
    }

    fn tilings(&self) -> Vec<Tiling> {
        let GemmProblem { machine, out, .. } = &self.problem;
        let model = CostModel {
            m: self.operands[0].rows.into(),
            n: self.operands[1].rows.into(),
            batches: self.problem.batches(),
            k_tiles: self.k_tiles(),
            element_bytes: machine.element_bytes(),
            is_tf32x3: !machine.has_tensor_cores(),
            is_transposed: self.operands.map(|operand| machine.is_tf32 && operand.is_mn_major != 0),
            stores: self.direct_output().map(|(_, stores)| stores),
            is_scattered: out.m.spacing() < out.n.spacing(),
        };
        // Partial sums larger than the operands would cost more than the other kernel.
        let is_deep = model.m.min(model.n) <= 8 * self.k.count();
        if model.k_tiles <= MAX_COUNT && (model.stores.is_some() || is_deep) {
            model.tilings()
        } else {
            vec![]
        }
    }

    /// Where the taps are M or N, each one's channels are rounded up to whole lines, and their x is their number.
    fn split_k(&self, splits: i64) -> SplitK {
        let GemmProblem { machine, a, mut out, batch, .. } = self.problem;
        if !self.taps_in_mn {
            return SplitK::new(splits, batch, out, machine.kind);
        }
        let channels = &mut if a.image.is_some() { &mut out.m } else { &mut out.n }.0[0];
        *channels =
            Digit { size: round_up(channels.size, self.line()), stride: channels.stride, pixel: [0, 1] };
        SplitK::new(splits, batch, out, machine.kind).cropped(self.taps.0[0].size)
    }

    /// Whether A and B stay in the stages. One does if all of a block's tiles have the same part of it, and its K fits.
    /// L2 is slow to give all SMs the same few lines, above all where a row is not whole lines.
    fn resident_operands(&self, Tiling { tile, splits, .. }: Tiling, can_keep_column: bool) -> [bool; 2] {
        let (machine, k_tiles, [a, b]) = (self.problem.machine, self.k_tiles(), self.operands);
        let planes = if machine.has_tensor_cores() { 1 } else { 2 };
        let stages = PIPELINE_BYTES / ((tile[0] + planes * tile[1]) * LINE_BYTES);
        let can_stay = |operand: Matrix| {
            let is_reworked = planes > 1 || machine.kind == Kind::Float && operand.is_mn_major != 0;
            k_tiles <= stages && splits == 1 && operand.by_batch == [0; 2] && !is_reworked
        };
        let [has_one_row, has_one_column] = [i64::from(a.rows) <= tile[0], i64::from(b.rows) <= tile[1]];
        let b_stays = can_stay(b) && (has_one_column || can_keep_column);
        [can_stay(a) && has_one_row && !b_stays, b_stays]
    }

    fn config(&self, tiling @ Tiling { tile, splits, .. }: Tiling) -> Option<WgmmaConfig> {
        let direct = self.direct_output().filter(|_| splits == 1);
        let stores = direct.map(|(_, stores)| stores);
        let (out, split_k) = match direct {
            Some((out, _)) => (out, None),
            None => {
                let split_k = self.split_k(splits);
                let (first, next) = split_k.first_and_next();
                let partials = Matrix::output(&Output { batch: [0, next], ..first }, [1, splits], 4)?;
                (partials, Some(split_k))
            }
        };
        let ([mut a, mut b], batch) = (self.operands, self.problem.batch);
        let (tiles_m, tiles_n) = (ceil_div(a.rows.into(), tile[0]), ceil_div(b.rows.into(), tile[1]));
        let count = tiles_m * tiles_n * splits * self.problem.batches();
        // A block keeps to one column of tiles if the blocks are a multiple of those, which must not cost a wave.
        let even = TUNED_SMS / tiles_n * tiles_n;
        let can_keep_column =
            batch == [1; 2] && even > 0 && 30 * ceil_div(count, even) <= 31 * ceil_div(count, TUNED_SMS);
        let stays = self.resident_operands(tiling, can_keep_column);
        let has_sums = self.problem.wants_sums
            && !self.is_swapped
            && stores == Some(Stores::Tma)
            && can_keep_column
            && ceil_div(count, even) * tile[0] / 8 <= 4 * LONGEST_THREAD_SUM;
        let keeps_column = has_sums || stays[1];
        let band = if keeps_column { 1 } else { 8 };
        [a.stays, b.stays] = stays.map(i32::from);
        let [tile_m, tile_n] = small(tile);
        let params = WgmmaParams {
            a,
            b,
            out,
            schedule: TileSchedule {
                per_gemm: Divisor::new(tiles_m * tiles_n),
                per_band: Divisor::new(band * tiles_n),
                splits: Divisor::new(splits),
                band: band as i32,
                tiles_m: tiles_m as i32,
                count: count as i32,
                blocks: 0,
            },
            lines_per_tap: Divisor::new(ceil_div(self.taps.0[0].size, self.line())),
            taps_across: Divisor::new(self.taps.0[1].size),
            batch_across: Divisor::new(batch[0]),
            taps_in_mn: self.taps_in_mn.into(),
            k_tiles: self.k_tiles() as i32,
            tile_m,
            tile_n,
            is_wide: split_k.is_some().into(),
            is_ragged: (stores == Some(Stores::Elements)).into(),
            ..Default::default()
        };
        Some(WgmmaConfig {
            params,
            split_k,
            is_tf32x3: !self.problem.machine.has_tensor_cores(),
            is_swapped: self.is_swapped,
            has_sums,
            block_multiple: if keeps_column { tiles_n } else { 1 },
            bias_strides: self.problem.bias_strides,
        })
    }
}

pub struct WgmmaConfig {
    /// Without addresses, and without the number of blocks.
    params: WgmmaParams,
    split_k: Option<SplitK>,
    is_tf32x3: bool,
    /// Whether the kernel's M is the problem's N.
    is_swapped: bool,
    has_sums: bool,
    /// It divides the number of blocks.
    block_multiple: i64,
    bias_strides: [i32; 3],
}

impl WgmmaConfig {
    /// Fewest estimated cycles first.
    pub fn all(problem: &GemmProblem) -> impl Iterator<Item = Self> + use<> {
        let ways = TmaGemm::of(problem).map_or(vec![], |gemm| vec![gemm, gemm.swapped()]);
        let mut tilings: Vec<_> = (0..ways.len())
            .flat_map(|way| ways[way].tilings().into_iter().map(move |tiling| (way, tiling)))
            .collect();
        tilings.sort_by_key(|(_, tiling)| tiling.cycles);
        tilings.into_iter().filter_map(move |(way, tiling)| ways[way].config(tiling))
    }

    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, data: GemmData) -> Result<()> {
        let (mut params, schedule) = (self.params, self.params.schedule);
        (params.a.tensor.data, params.b.tensor.data) =
            if self.is_swapped { (data.b, data.a) } else { (data.a, data.b) };
        params.loads_early = data.loads_early.into();
        // The blocks decide the order of the sums, which is the same on any share of a card.
        let sms = if self.has_sums { TUNED_SMS } else { data.target.card.sms.into() };
        let blocks = (sms / self.block_multiple).max(1) * self.block_multiple;
        params.schedule.blocks = schedule.count.min(blocks as i32);
        if let Some(sums) = data.sums.filter(|_| self.has_sums) {
            let splits = params.schedule.blocks / schedule.per_band.divisor as i32;
            let partials = scratch(data.like, &[splits.into(), params.b.rows.into(), 2], Kind::Double)?;
            params.sums = address(Some(&partials));
            sums.set(Some(partials));
        }
        // SAFETY: the matrices describe the caller's tensors, and the partial sums are allocated for them.
        unsafe {
            data.write(self.split_k.as_ref(), self.bias_strides, |out, epilogue| {
                (params.out.tensor.data, params.epilogue) = (out, epilogue);
                if self.is_tf32x3 {
                    Tf32x3Params { gemm: params }.launch(data.target)
                } else {
                    params.launch(data.target)
                }
            })
        }
    }
}

impl fmt::Display for WgmmaConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WgmmaParams { tile_m, tile_n, schedule, .. } = &self.params;
        if self.is_tf32x3 { write!(f, "tf32x3") } else { write!(f, "{tile_m}x{tile_n}") }?;
        write!(f, " splits={}", schedule.splits.divisor)?;
        f.write_str(if self.is_swapped { " swapped" } else { "" })
    }
}
