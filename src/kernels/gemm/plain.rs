//! The configs of `vector.cu`, `tiny.cu` and `small.cu` in `csrc/kernels/gemm`, for GEMMs whose indices each have one stride.

use std::fmt;

use tch::Kind;

use super::{GemmData, GemmProblem, Index, Operand, Output, SplitK};
use crate::Result;
use crate::kernels::sizes::{
    Alignment, LONGEST_THREAD_SUM, TUNED_SMS, ceil_div, next_power_of_two, round_up,
};
use crate::sys::abi::plain_gemm::{
    Divisor, Grid, Plain, PlainGemm, SMALL_PITCH, SMALL_TILE, SMALL_WARPS, SmallParams, TinyParams,
    VECTOR_THREADS, VectorParams,
};

/// A problem of that kind, with every index merged into its first digit.
#[derive(Clone, Copy)]
pub struct PlainProblem {
    problem: GemmProblem,
    /// Whether `a` and `b` have changed places.
    is_swapped: bool,
}

#[derive(Clone, Copy)]
enum Kernel {
    Vector(VectorParams),
    Small(SmallParams),
    Tiny(TinyParams),
}

pub struct PlainConfig {
    /// Without addresses.
    kernel: Kernel,
    split_k: Option<SplitK>,
    is_swapped: bool,
    bias_strides: [i32; 3],
}

fn stride(index: Index) -> i64 {
    index.0[0].stride
}

impl PlainProblem {
    pub fn of(problem: &GemmProblem) -> Option<Self> {
        let single = |index: Index| index.single().map(|digit| Index::plain(digit.size, digit.stride));
        let operand = |operand: Operand| {
            operand.image.is_none().then_some(Operand {
                mn: single(operand.mn)?,
                k: single(operand.k)?,
                ..operand
            })
        };
        let out = Output { m: single(problem.out.m)?, n: single(problem.out.n)?, ..problem.out };
        let problem = GemmProblem { a: operand(problem.a)?, b: operand(problem.b)?, out, ..*problem };
        Some(Self { problem, is_swapped: false })
    }

    fn swapped_if(&self, condition: bool) -> Self {
        if condition { Self { problem: self.problem.swapped(), is_swapped: !self.is_swapped } } else { *self }
    }

    /// Whether each matrix is one tile, with a K that one warp can take.
    fn fits_a_warp(&self) -> bool {
        let [m, n, k] = self.problem.mnk();
        m.max(n) <= SMALL_TILE && k <= 128
    }

    /// Whether `vector` can run it, and whether it is the best.
    pub fn suits_vector(&self) -> (bool, bool) {
        let [m, n, _] = self.problem.mnk();
        let (rows, has_few_results) = (m.min(n), m * n <= 48);
        let most_rows = if self.problem.machine.has_tensor_cores() { 1 } else { 4 };
        // With so few products the shortest code wins, as in squeeze-and-excite layers.
        let is_quick = self.problem.products() <= 1 << 21 && self.problem.batches() == 1;
        (rows <= 8 || is_quick, rows <= most_rows || has_few_results || is_quick)
    }

    /// Whether `small` beats the kernels on wgmma, and whether it beats the others with large tiles.
    pub fn suits_small(&self) -> (bool, bool) {
        let (machine, [m, n, k]) = (self.problem.machine, self.problem.mnk());
        let (is_tiny, is_quick) = (self.fits_a_warp(), self.problem.products() <= 1 << 26);
        // Without tensor cores, the large tile wins only once it is half full on most SMs.
        let fills_no_card = m.min(n) <= SMALL_TILE || m * n * self.problem.batches() <= 1 << 19 && k <= 2048;
        match machine.has_tensor_cores() {
            true => (is_tiny, is_tiny || is_quick),
            false => (is_tiny || fills_no_card && is_quick, fills_no_card),
        }
    }

    /// `tile` is a task's rows and columns, and a block of the grid takes `per_block` tasks.
    fn tasks(
        &self,
        tile: [i64; 2],
        splits: i64,
        per_block: i64,
        grid: Grid,
    ) -> Option<(PlainGemm, Option<SplitK>)> {
        let GemmProblem { machine, a, b, out, batch, .. } = self.problem;
        let [m, n, k] = self.problem.mnk();
        let k_per_split = round_up(ceil_div(k, splits.max(1)), 32);
        let counts = [ceil_div(n, tile[1]), ceil_div(m, tile[0]), ceil_div(k, k_per_split)];
        let tasks = counts.iter().try_fold(self.problem.batches(), |tasks, &count| tasks.checked_mul(count));
        let tasks = tasks.filter(|&tasks| tasks < 1 << 28)?;
        let split_k = (counts[2] > 1).then(|| SplitK::new(counts[2], batch, out, machine.kind));
        let [a, b] = [a, b].map(|Operand { mn, k, batch, .. }| Plain {
            mn: stride(mn),
            k: stride(k),
            batch,
            is_k_major: (k.spacing() <= mn.spacing()).into(),
            ..Default::default()
        });
        let out =
            split_k.as_ref().map_or_else(|| out.in_bytes(batch, machine.element_bytes()), SplitK::as_output);
        let ([tiles_n, tiles_m, splits], tasks) = (counts.map(Divisor::new), tasks as u32);
        let grid = Grid { blocks: ceil_div(tasks.into(), per_block), ..grid };
        Some((PlainGemm { a, b, out, k, k_per_split, tiles_n, tiles_m, splits, tasks, grid }, split_k))
    }

    fn config(&self, kernel: Kernel, split_k: Option<SplitK>) -> PlainConfig {
        PlainConfig { kernel, split_k, is_swapped: self.is_swapped, bias_strides: self.problem.bias_strides }
    }

    /// A number that each vector along `run` must divide, in a tensor with these other strides and this address
    /// modulo 16.
    fn multiple(&self, run: Index, across: Index, batch: [i64; 2], offset: i64) -> i64 {
        let start = offset / self.problem.machine.element_bytes();
        if stride(run) == 1 { run.count() | stride(across) | batch[0] | batch[1] | start } else { 1 }
    }

    /// Widest first.
    pub fn vector_configs(&self) -> impl Iterator<Item = PlainConfig> {
        let [m, n, _] = self.problem.mnk();
        let own = self.swapped_if(m > n);
        let GemmProblem { machine, a, b, offsets, .. } = own.problem;
        let is_k_major = b.k.spacing() <= b.mn.spacing();
        let multiple = if is_k_major {
            own.multiple(a.k, a.mn, a.batch, offsets[0]) | own.multiple(b.k, b.mn, b.batch, offsets[1])
        } else {
            own.multiple(b.mn, b.k, b.batch, offsets[1])
        };
        Alignment::FULL
            .vectors(machine.kind, multiple)
            .filter_map(move |vector| own.vector(vector, is_k_major))
    }

    fn vector(&self, vector: i64, is_k_major: bool) -> Option<PlainConfig> {
        let ([m, n, k], out) = (self.problem.mnk(), self.problem.out);
        let (columns, steps) = if is_k_major { (1, k / vector) } else { (vector, k) };
        let unsplit = m * n / columns * self.problem.batches();
        // K is shared until the card is full or a thread has four steps left, and so that no sum grows long.
        let wanted = (1024 * TUNED_SMS / unsplit).min(steps / 4).max(ceil_div(k, LONGEST_THREAD_SUM));
        // A warp reads whole lines of memory where it can.
        let lanes = match is_k_major {
            true => next_power_of_two(wanted.max((steps / 4).min(32))).min(VECTOR_THREADS),
            false => next_power_of_two(wanted).min(VECTOR_THREADS / next_power_of_two(n / columns).min(8)),
        };
        // A second launch must be worth its time.
        let splits = if steps <= 8 * lanes { 1 } else { ceil_div(wanted, lanes) };
        let per_block = VECTOR_THREADS / lanes;
        let threads = if is_k_major { [lanes, per_block] } else { [per_block, lanes] };
        let (gemm, split_k) = self.tasks([1, columns], splits, per_block, Grid::new(0, threads, 0))?;
        let stores_vectors = split_k.is_none()
            && self.multiple(out.n, out.m, out.batch, self.problem.offsets[2]) % columns == 0;
        let (vector, is_k_major, stores_vectors) = (vector as i32, is_k_major.into(), stores_vectors.into());
        Some(self.config(Kernel::Vector(VectorParams { gemm, vector, is_k_major, stores_vectors }), split_k))
    }

    /// For halves in matrices that fit one tile.
    pub fn tiny_config(&self) -> Option<PlainConfig> {
        let GemmProblem { machine, a, b, out, .. } = self.problem;
        let is_near = [a.mn, a.k, b.mn, b.k, out.m, out.n].into_iter().all(|index| stride(index) < 1 << 23);
        if machine.element_bytes() != 2 || !self.fits_a_warp() || !is_near {
            return None;
        }
        let (gemm, _) = self.tasks([SMALL_TILE; 2], 1, SMALL_WARPS, Grid::new(0, [32, SMALL_WARPS], 0))?;
        Some(self.config(Kernel::Tiny(TinyParams { gemm }), None))
    }

    pub fn small_config(&self) -> Option<PlainConfig> {
        if self.problem.machine.kind == Kind::Double {
            return None;
        }
        // A warp's lanes store along N.
        let own = self.swapped_if(self.problem.out.n.spacing() > self.problem.out.m.spacing());
        let [m, n, k] = own.problem.mnk();
        let tiles = ceil_div(m, SMALL_TILE) * ceil_div(n, SMALL_TILE) * own.problem.batches();
        // Two blocks fit an SM.
        let (chunks, room) = (ceil_div(k, SMALL_TILE), 2 * SMALL_WARPS * TUNED_SMS / tiles);
        let wanted = room.min(chunks).max(ceil_div(k, LONGEST_THREAD_SUM));
        // Warps without a chunk still share the stores, which take longer than the products.
        let slices = (1 << wanted.max(room).ilog2()).min(SMALL_WARPS);
        let splits = if chunks <= 4 * slices { 1 } else { wanted / slices };
        let grid = Grid::new(0, [32, SMALL_WARPS], SMALL_WARPS * 2 * SMALL_TILE * SMALL_PITCH * 4);
        let (gemm, split_k) = own.tasks([SMALL_TILE; 2], splits, SMALL_WARPS / slices, grid)?;
        Some(own.config(Kernel::Small(SmallParams { gemm, slices: slices as i32 }), split_k))
    }
}

impl PlainConfig {
    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, data: GemmData) -> Result<()> {
        let first_stage = |out, epilogue| {
            let mut kernel = self.kernel;
            let (Kernel::Vector(VectorParams { gemm, .. })
            | Kernel::Small(SmallParams { gemm, .. })
            | Kernel::Tiny(TinyParams { gemm })) = &mut kernel;
            (gemm.a.data, gemm.b.data) = if self.is_swapped { (data.b, data.a) } else { (data.a, data.b) };
            (gemm.out.data, gemm.out.epilogue) = (out, epilogue);
            // SAFETY: the caller vouches for the tensors, and partial sums are allocated for this config.
            unsafe {
                match kernel {
                    Kernel::Vector(params) => params.launch(data.target),
                    Kernel::Small(params) => params.launch(data.target),
                    Kernel::Tiny(params) => params.launch(data.target),
                }
            }
        };
        // SAFETY: the caller vouches for the output and the bias.
        unsafe { data.write(self.split_k.as_ref(), self.bias_strides, first_stage) }
    }
}

impl fmt::Display for PlainConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kernel {
            Kernel::Vector(VectorParams { gemm, vector, is_k_major, .. }) => {
                let major = if is_k_major != 0 { "k" } else { "n" };
                write!(f, "vector {major}-major vector={vector} splits={}", gemm.splits.divisor)
            }
            Kernel::Small(SmallParams { gemm, slices }) => {
                write!(f, "small slices={slices} splits={}", gemm.splits.divisor)
            }
            Kernel::Tiny(_) => f.write_str("tiny"),
        }
    }
}
