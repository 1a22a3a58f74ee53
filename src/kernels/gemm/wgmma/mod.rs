//! The configs of `csrc/kernels/gemm/wgmma.cu`.

mod matrix;
mod tiling;

use std::fmt;

use matrix::MAX_COUNT;
use tiling::{CostModel, Tiling};

use super::{Digit, GemmData, GemmProblem, Index, Output, SplitK};
use crate::Result;
use crate::kernels::sizes::{ceil_div, round_up, small};
use crate::sys::abi::gemm::{BAND, Divisor, LINE_BYTES, Matrix, TileSchedule, WgmmaParams};

/// Without images, an M that lies in runs, such as the pixels of each sample, becomes a batch of GEMMs.
fn with_even_m(problem: &GemmProblem) -> GemmProblem {
    let mut even = *problem;
    if problem.a.image.is_none() && problem.batch[1] == 1 && problem.bias_strides[2] == 0 {
        let [Index([a, a_runs, rest]), Index([out, out_runs, _])] =
            Index::merged_alike([problem.a.mn, problem.out.m]);
        if a.size >= 32 && rest.size == 1 {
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
    fn direct_output(&self) -> Option<Matrix> {
        let GemmProblem { machine, out, batch, offsets, .. } = &self.problem;
        let is_aligned = offsets[2] == 0 && out.n.count() % machine.vector() == 0;
        Matrix::output(out, *batch, machine.element_bytes()).filter(|_| is_aligned && !self.taps_in_mn)
    }

    fn tilings(&self) -> Vec<Tiling> {
        let GemmProblem { machine, out, batch, .. } = &self.problem;
        let model = CostModel {
            m: self.operands[0].rows.into(),
            n: self.operands[1].rows.into(),
            batches: batch[0] * batch[1],
            k_tiles: self.k_tiles(),
            element_bytes: machine.element_bytes(),
            has_direct_output: self.direct_output().is_some(),
            is_scattered: out.m.spacing() < out.n.spacing(),
        };
        // Partial sums larger than the operands would cost more than the other kernel.
        let is_deep = model.m.min(model.n) <= 8 * self.k.count();
        if model.k_tiles <= MAX_COUNT && (model.has_direct_output || is_deep) {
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

    fn config(&self, Tiling { tile, splits, .. }: Tiling) -> Option<WgmmaConfig> {
        let (out, split_k) = match self.direct_output().filter(|_| splits == 1) {
            Some(out) => (out, None),
            None => {
                let split_k = self.split_k(splits);
                let (first, next) = split_k.first_and_next();
                (Matrix::output(&Output { batch: [0, next], ..first }, [1, splits], 4)?, Some(split_k))
            }
        };
        let ([a, b], batch, [tile_m, tile_n]) = (self.operands, self.problem.batch, small(tile));
        let (tiles_m, tiles_n) = (ceil_div(a.rows.into(), tile[0]), ceil_div(b.rows.into(), tile[1]));
        let params = WgmmaParams {
            a,
            b,
            out,
            epilogue: Default::default(),
            schedule: TileSchedule {
                per_gemm: Divisor::new(tiles_m * tiles_n),
                per_band: Divisor::new(BAND * tiles_n),
                splits: Divisor::new(splits),
                tiles_m: tiles_m as i32,
                count: (tiles_m * tiles_n * splits * batch[0] * batch[1]) as i32,
            },
            lines_per_tap: Divisor::new(ceil_div(self.taps.0[0].size, self.line())),
            taps_across: Divisor::new(self.taps.0[1].size),
            batch_across: Divisor::new(batch[0]),
            taps_in_mn: self.taps_in_mn.into(),
            k_tiles: self.k_tiles() as i32,
            tile_m,
            tile_n,
            is_wide: split_k.is_some().into(),
        };
        Some(WgmmaConfig {
            params,
            split_k,
            is_swapped: self.is_swapped,
            bias_strides: self.problem.bias_strides,
        })
    }
}

pub struct WgmmaConfig {
    /// Without addresses.
    params: WgmmaParams,
    split_k: Option<SplitK>,
    /// Whether the kernel's M is the problem's N.
    is_swapped: bool,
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
        let (mut params, epilogue) = (self.params, data.epilogue(self.bias_strides));
        (params.a.tensor.data, params.b.tensor.data) =
            if self.is_swapped { (data.b, data.a) } else { (data.a, data.b) };
        // SAFETY: the matrices describe the caller's tensors, and the partial sums are allocated for them.
        unsafe {
            let Some(split_k) = &self.split_k else {
                (params.out.tensor.data, params.epilogue) = (data.out, epilogue);
                return params.launch(data.target);
            };
            split_k.run(data.like, data.out, epilogue, data.target, |partials| {
                params.out.tensor.data = partials;
                params.launch(data.target)
            })
        }
    }
}

impl fmt::Display for WgmmaConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WgmmaParams { tile_m, tile_n, schedule, .. } = &self.params;
        write!(
            f,
            "{tile_m}x{tile_n} splits={}{}",
            schedule.splits.divisor,
            if self.is_swapped { " swapped" } else { "" }
        )
    }
}
