//! Plans and launches `csrc/gemm/hopper.cu`.

mod matrix;
mod tiling;

use std::sync::{LazyLock, OnceLock};

use matrix::{LINE_BYTES, MAX_COUNT, Matrix};
use tch::Device;
use tiling::{Problem, Tiling};

use super::{Digit, Finish, Index, Machine, Output, Parts, Product};
use crate::Result;
use crate::cuda::launch::{Divisor, ceil_div, kernel, round_up};

#[repr(C)]
struct HopperParams {
    operands: [Matrix; 2],
    out: Matrix,
    finish: Finish,
    lines_per_tap: Divisor,
    taps_across: Divisor,
    batch_across: Divisor,
    taps_are_rows: i32,
    batches: i32,
    steps: i32,
    parts: i32,
    tile: [i32; 2],
    is_wide: i32,
}
kernel!(product_hopper, HopperParams);

#[repr(C)]
struct Probe {
    has_kernel: *mut i32,
}
kernel!(product_probe, Probe);

/// Whether the card, the build, the type and `TCH_OPS_PORTABLE` all allow the kernel.
pub fn is_available(machine: &Machine) -> Result<bool> {
    static IS_PORTABLE: LazyLock<bool> = LazyLock::new(|| {
        std::env::var_os("TCH_OPS_PORTABLE").is_some_and(|value| !value.is_empty() && value != "0")
    });
    static DEVICES: [OnceLock<bool>; 128] = [const { OnceLock::new() }; _];
    let Device::Cuda(index) = machine.device else { return Ok(false) };
    if *IS_PORTABLE || !machine.has_tensor_cores() {
        return Ok(false);
    }
    if let Some(&answer) = DEVICES[index].get() {
        return Ok(answer);
    }
    let mut has_kernel = 0;
    // SAFETY: the probe launches nothing, and writes that one number before it returns.
    unsafe { Probe { has_kernel: &raw mut has_kernel }.launch(&machine.target) }?;
    Ok(*DEVICES[index].get_or_init(|| has_kernel != 0))
}

pub struct Plan {
    product: Product,
    operands: [Matrix; 2],
    /// `None` if the results are added up from parts.
    out: Option<Matrix>,
    /// (channel, x, y), whether they are the depth or one operand's rows.
    taps: Index,
    taps_are_rows: bool,
    steps: i64,
    tiling: Tiling,
}

/// Without images, rows that lie in runs, such as the pixels of each sample, become a batch of products.
fn with_even_rows(product: &Product) -> Product {
    let mut even = *product;
    if product.a.image.is_none() && product.batch[1] == 1 && product.finish.bias_strides[2] == 0 {
        let [Index([a, a_runs, rest]), Index([out, out_runs, _])] =
            Index::merged_alike([product.a.rows, product.out.rows]);
        if a.size >= 32 && rest.size == 1 {
            (even.a.rows, even.out.rows) =
                (Index::plain(a.size, a.stride), Index::plain(out.size, out.stride));
            (even.batch[1], even.a.batch[1], even.b.batch[1], even.out.batch[1]) =
                (a_runs.size, a_runs.stride, 0, out_runs.stride);
        }
    }
    even
}

impl Plan {
    pub fn of(product: &Product, machine: &Machine) -> Option<Self> {
        let (product, bytes) = (with_even_rows(product), machine.element_bytes());
        let Product { a, b, batch, finish, .. } = product;
        let is_batched = batch != [1; 2];

        if product.is_tiny()
            || product.shifts.is_some()
            || is_batched && (a.image.is_some() || finish.bias_strides[2] != 0)
        {
            return None;
        }
        let taps_are_rows = a.has_positions_in_depth();
        let (first, depth, taps) = match a.image {
            Some(image) if taps_are_rows => {
                let positions = b.depth.single()?;
                (Matrix::windowed(&a, image, bytes)?, Index::plain(positions.size, positions.stride), a.rows)
            }
            Some(image) => (Matrix::windowed(&a, image, bytes)?, b.depth, a.depth),
            None => {
                let [own, other] = Index::merged_alike([a.depth, b.depth]);
                (Matrix::plain(&a, own, batch, bytes)?, other, own)
            }
        };
        let second = Matrix::plain(&b, depth, batch, bytes)?;
        let steps = ceil_div(depth.0[0].size, LINE_BYTES / bytes) * depth.0[1].size * depth.0[2].size;

        let plan = |product: Product, operands: [Matrix; 2]| {
            let has_packs = product.out.columns.count() % machine.pack() == 0;
            let out = Matrix::output(&product.out, batch, bytes).filter(|_| has_packs && !taps_are_rows);
            let problem = Problem {
                rows: operands[0].rows.into(),
                columns: operands[1].rows.into(),
                batches: batch[0] * batch[1],
                steps,
                element_bytes: bytes,
                has_direct_output: out.is_some(),
                is_scattered: product.out.rows.spacing() < product.out.columns.spacing(),
            };
            // Partial sums larger than the operands would cost more than the other kernel.
            let is_deep = problem.rows.min(problem.columns) <= 8 * depth.count();
            let tiling =
                problem.best_tiling().filter(|_| steps <= MAX_COUNT && (out.is_some() || is_deep))?;
            Some(Self {
                product,
                operands,
                out: out.filter(|_| tiling.parts == 1),
                taps,
                taps_are_rows,
                steps,
                tiling,
            })
        };
        let plans = [plan(product, [first, second]), plan(product.transposed(), [second, first])];
        plans.into_iter().flatten().min_by_key(|plan| plan.tiling.cycles)
    }

    /// With each tap's channels rounded up to whole lines, as the kernel counts them. Their x is their number.
    fn padded_output(&self, line: i64) -> Output {
        let mut out = self.product.out;
        if self.taps_are_rows {
            let channels =
                &mut if self.product.a.image.is_some() { &mut out.rows } else { &mut out.columns }.0[0];
            *channels = Digit { size: round_up(channels.size, line), stride: channels.stride, pixel: [0, 1] };
        }
        out
    }

    /// # Safety
    /// As for [`Product::run`].
    pub unsafe fn run(&self, machine: &Machine) -> Result<()> {
        let (Product { batch, finish, .. }, Tiling { tile, parts, .. }) = (self.product, self.tiling);
        let (line, channels) = (LINE_BYTES / machine.element_bytes(), self.taps.0[0].size);
        let (out, sums) = match self.out {
            Some(out) => (out, None),
            None => {
                let sums = Parts::new(parts, batch, self.padded_output(line), machine)?;
                let (first, next) = sums.first_and_next();
                let out = Matrix::output(&Output { batch: [0, next], ..first }, [1, parts], 4);
                (out.ok_or_else(|| crate::Error::new("the partial sums are not aligned"))?, Some(sums))
            }
        };
        let params = HopperParams {
            operands: self.operands,
            out,
            finish: if sums.is_some() { Finish::NOTHING } else { finish },
            lines_per_tap: Divisor::new(ceil_div(channels, line)),
            taps_across: Divisor::new(self.taps.0[1].size),
            batch_across: Divisor::new(batch[0]),
            taps_are_rows: self.taps_are_rows.into(),
            batches: (batch[0] * batch[1]) as i32,
            steps: self.steps as i32,
            parts: parts as i32,
            tile: tile.map(|side| side as i32),

            is_wide: sums.is_some().into(),
        };
        // SAFETY: the matrices describe the caller's tensors, and the partial sums were allocated for them.
        unsafe {
            params.launch(&machine.target)?;
            sums.map_or(Ok(()), |sums| {
                sums.add_up(finish, if self.taps_are_rows { channels } else { 1 }, machine)
            })
        }
    }
}
