//! The configs of `csrc/kernels/gemm/skinny.cu`.

use std::fmt;

use super::gather::{describe, origin_of};
use super::plain::PlainProblem;
use super::{GemmData, GemmProblem, Index, Operand};
use crate::Result;
use crate::kernels::sizes::{TUNED_SMS, ceil_div, small};
use crate::sys::abi::skinny_gemm::{
    Divisor, Grid, SKINNY_PITCH, SKINNY_TILE, SKINNY_WARPS, SkinnyOperand, SkinnyParams, Walk,
};

/// Every place and pixel stays below this, so that the kernel's sums of them fit 31 bits.
const MOST_REACH: i64 = 1 << 27;

/// Without addresses.
pub struct SkinnyConfig {
    params: SkinnyParams,
    problem: GemmProblem,
    is_swapped: bool,
}

fn walk(index: Index) -> Option<Walk> {
    let Index(digits) = index.merged();
    let longest = digits.map(|digit| digit.stride.abs().max(digit.pixel[0].abs()).max(digit.pixel[1].abs()));
    let fits = (0..3).all(|i| digits[i].size.saturating_mul(longest[i]) < MOST_REACH);
    (fits && index.count() < MOST_REACH).then(|| Walk {
        sizes: [digits[0].size, digits[1].size].map(Divisor::new),
        strides: small(digits.map(|digit| digit.stride)),
        y: small(digits.map(|digit| digit.pixel[0])),
        x: small(digits.map(|digit| digit.pixel[1])),
        count: index.count() as u32,
    })
}

fn batch_strides(problem: &GemmProblem, strides: [i64; 2]) -> Option<[i32; 2]> {
    (0..2).all(|i| problem.batch[i].saturating_mul(strides[i]) < MOST_REACH).then(|| small(strides))
}

fn operand(problem: &GemmProblem, own: &Operand, offset: i64) -> Option<SkinnyOperand> {
    let (wide, strides) =
        (describe(own, offset, None, &problem.machine), own.image.map_or([0; 2], |image| image.strides));
    let pixels = [wide.y, wide.x, wide.height, wide.width];
    let fits = wide.is_vectorized != 0 && pixels.iter().all(|&pixel| i64::from(pixel).abs() < MOST_REACH);
    let [y, x, height, width] = fits.then_some(pixels)?;
    let (mn, k) = (walk(own.mn.through(strides))?, walk(own.k.through(strides))?);
    let (data, batch) = (std::ptr::null(), batch_strides(problem, own.batch)?);
    Some(SkinnyOperand { data, mn, k, batch, y, x, height, width, is_k_major: wide.is_k_major })
}

fn tiles_of(problem: &GemmProblem) -> i64 {
    let [m, n, _] = problem.mnk();
    ceil_div(m, SKINNY_TILE) * ceil_div(n, SKINNY_TILE) * problem.batches()
}

/// Whether it beats the kernels with large tiles. A *step* is one tile's 32 of K. The limits are from timings of the
/// layers of published networks on an H100, and of random products on an H200.
pub fn is_best(problem: &GemmProblem) -> bool {
    let ([m, n, k], tiles) = (problem.mnk(), tiles_of(problem));
    let steps = ceil_div(k, SKINNY_TILE);
    // Where TMA loads plain boxes, wgmma soon repays its start.
    if problem.machine.has_wgmma && problem.batches() == 1 && PlainProblem::of(problem).is_some() {
        return tiles < 128 && steps <= 128 && tiles * steps <= 2400;
    }
    // With one row of tiles, the large operand is read once.
    let most_steps = if m.min(n) <= SKINNY_TILE { 40_000 } else { 6_000 };
    tiles <= 1024 && tiles.saturating_mul(steps) <= most_steps && steps <= 320
}

impl SkinnyConfig {
    /// Best first. It is empty if an operand is not in aligned vectors, or if there are many tiles.
    pub fn all(problem: &GemmProblem) -> Vec<Self> {
        let is_k_major = |operand: &Operand| describe(operand, 0, None, &problem.machine).is_k_major != 0;
        let has_row_major_output = problem.out.n.spacing() <= problem.out.m.spacing();
        // An MN-major operand comes second. Otherwise the lanes store along N.
        let is_swapped = match [is_k_major(&problem.a), is_k_major(&problem.b)] {
            [a, b] if a != b => b,
            _ => !has_row_major_output,
        };
        let problem = if is_swapped { problem.swapped() } else { *problem };
        let (tiles, steps) = (tiles_of(&problem), ceil_div(problem.mnk()[2], SKINNY_TILE));
        let Some(params) = Self::params(&problem).filter(|_| tiles <= 4096) else { return vec![] };
        let most_cluster = if problem.machine.has_wgmma { 4 } else { 1 };
        let mut shares = vec![[2, 1], [4, 1], [SKINNY_WARPS, 1], [SKINNY_WARPS, 2], [SKINNY_WARPS, 4]];
        shares.retain(|&[warps, cluster]| cluster <= most_cluster && warps * cluster <= steps.max(2));
        // In ns: a round trip for each two steps of a warp, an SM's loads, and the cluster's barriers.
        shares.sort_by_key(|&[warps, cluster]| {
            let blocks = ceil_div(tiles * cluster, TUNED_SMS);
            let rounds = ceil_div(blocks * warps, 2 * SKINNY_WARPS) * ceil_div(steps, 2 * warps * cluster);
            400 * rounds + 40 * blocks * ceil_div(steps, cluster) + 700 * i64::from(cluster > 1) + 300 / warps
        });
        let config = |[warps, cluster]: [i64; 2]| {
            let grid = Grid::new(tiles * cluster, [32 * warps, 1], warps * SKINNY_TILE * SKINNY_PITCH * 4);
            let mut params = params;
            (params.cluster, params.grid) = (cluster as i32, grid);
            Self { params, problem, is_swapped }
        };
        shares.into_iter().map(config).collect()
    }

    fn params(problem: &GemmProblem) -> Option<SkinnyParams> {
        let (GemmProblem { a, b, out, offsets, .. }, [m, n, _]) = (problem, problem.mnk());
        let [Index([run, along @ ..]), Index(across)] = [out.n.merged(), out.m.merged()];
        let others = along.iter().chain(&across).map(|digit| digit.stride).chain(out.batch);
        let stores_vectors =
            run.stride == 1 && offsets[2] == 0 && others.chain([run.size]).all(|n| n % 8 == 0);
        Some(SkinnyParams {
            a: operand(problem, a, offsets[0])?,
            b: operand(problem, b, offsets[1])?,
            m: walk(out.m)?,
            n: walk(out.n)?,
            tiles_n: Divisor::new(ceil_div(n, SKINNY_TILE)),
            tiles_m: Divisor::new(ceil_div(m, SKINNY_TILE)),
            batch_across: Divisor::new(problem.batch[0]),
            batch: batch_strides(problem, out.batch)?,
            stores_vectors: stores_vectors.into(),
            ..Default::default()
        })
    }

    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, data: GemmData) -> Result<()> {
        let Self { mut params, problem, is_swapped } = *self;
        let (a, b) = if is_swapped { (data.b, data.a) } else { (data.a, data.b) };
        params.a.data = problem.machine.advance(a, origin_of(&problem.a));
        params.b.data = problem.machine.advance(b, origin_of(&problem.b));
        (params.out, params.epilogue) = (data.out, data.epilogue(problem.bias_strides));
        // SAFETY: the caller vouches for the tensors.
        unsafe { params.launch(data.target) }
    }
}

impl fmt::Display for SkinnyConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "skinny warps={} cluster={}", self.params.grid.threads[0] / 32, self.params.cluster)
    }
}
