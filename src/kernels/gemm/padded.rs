//! Copies the operands that TMA cannot address by `csrc/kernels/gemm/pad.cu`, and poses the GEMM of the copies.

use super::wgmma::{SHORTEST_RUN, WgmmaConfig};
use super::{Digit, GemmData, GemmProblem, Index, Operand};
use crate::Result;
use crate::kernels::sizes::{ceil_div, round_up};
use crate::kernels::target::{address, scratch};
use crate::sys::abi::plain_gemm::{Divisor, PAD_RUN, PadParams};

/// A smaller M or N does not repay the copies.
pub const NARROWEST_PADDED: i64 = 16;

pub struct PaddedConfig {
    /// For `a` and `b`: the copy without its addresses, and its elements.
    copies: [Option<(PadParams, i64)>; 2],
    problem: GemmProblem,
}

/// Makes `operand` describe its copy, if it needs one.
fn pad(problem: &GemmProblem, operand: &mut Operand, offset: i64) -> Option<(PadParams, i64)> {
    let vector = problem.machine.vector();
    let is_k_major = operand.k.spacing() <= operand.mn.spacing();
    let [line_index, other_index] =
        if is_k_major { [&mut operand.k, &mut operand.mn] } else { [&mut operand.mn, &mut operand.k] };
    let (Index([along, samples, rest]), across) = (line_index.merged(), other_index.single()?);
    // A broadcast axis stays so.
    let [inner, outer] = [0, 1]
        .map(|i| Digit::new(if operand.batch[i] == 0 { 1 } else { problem.batch[i] }, operand.batch[i]));
    // The pixels of NCHW lie in a line for each sample. The copy takes those as its outer batch axis.
    let has_samples = samples.size > 1;
    if has_samples && (rest.size > 1 || problem.batch[1] > 1 || along.size < SHORTEST_RUN) {
        return None;
    }
    let outermost = if has_samples { samples } else { outer };
    let strides = [along, across, inner, outermost].map(|digit| digit.stride);
    let is_aligned =
        offset == 0 && along.stride == 1 && strides[1..].iter().all(|stride| stride % vector == 0);
    let (runs, lines) = (ceil_div(along.size, PAD_RUN), across.size * inner.size * outermost.size);
    if is_aligned && across.stride > 0 || operand.image.is_some() || runs.saturating_mul(lines) >= 1 << 31 {
        return None;
    }
    // Whole sectors.
    let pitch = round_up(along.size, 2 * vector);
    let [inner_stride, outer_stride] = [across.size * pitch, across.size * pitch * inner.size];
    (*line_index, *other_index) = (line_index.in_runs(along.size, outer_stride), other_index.dense(pitch));
    operand.batch = [inner_stride * i64::from(inner.size > 1), outer_stride * i64::from(outer.size > 1)];
    let params = PadParams {
        strides,
        length: along.size,
        pitch,
        runs: Divisor::new(runs),
        lines: Divisor::new(across.size),
        batch_across: Divisor::new(inner.size),
        tasks: (runs * lines) as u32,
        ..Default::default()
    };
    Some((params, lines * pitch))
}

impl PaddedConfig {
    /// `None` if the copies would not bring it to wgmma.
    pub fn new(original: &GemmProblem) -> Option<Self> {
        let mut problem = *original;
        let copies = [
            pad(original, &mut problem.a, original.offsets[0]),
            pad(original, &mut problem.b, original.offsets[1]),
        ];
        for (offset, copy) in problem.offsets.iter_mut().zip(&copies) {
            *offset *= i64::from(copy.is_none());
        }
        WgmmaConfig::all(&problem).next().map(|_| Self { copies, problem })
    }

    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, mut data: GemmData) -> Result<()> {
        let mut owners = vec![];
        for (copy, operand) in self.copies.iter().zip([&mut data.a, &mut data.b]) {
            let Some((params, elements)) = *copy else { continue };
            owners.push(scratch(data.like, &[elements], self.problem.machine.kind)?);
            let target = address(owners.last());
            // SAFETY: the caller vouches for the operand, and its copy was allocated for these sizes.
            unsafe { PadParams { source: *operand, target, ..params }.launch(data.target) }?;
            *operand = target;
        }
        // SAFETY: the problem describes the copies, and the caller vouches for the rest.
        unsafe { self.problem.run(GemmData { loads_early: false, ..data }) }
    }
}
