//! Copies the operands that TMA cannot address by `csrc/kernels/gemm/pad.cu`, and poses the GEMM of the copies.

use super::wgmma::WgmmaConfig;
use super::{GemmData, GemmProblem, Operand};
use crate::Result;
use crate::kernels::sizes::{ceil_div, round_up};
use crate::kernels::target::{address, scratch};
use crate::sys::abi::plain_gemm::{Divisor, PAD_RUN, PadParams};

pub struct PaddedConfig {
    /// For `a` and `b`: the copy without its addresses, and its elements.
    copies: [Option<(PadParams, i64)>; 2],
    problem: GemmProblem,
}

/// Makes `operand` describe its copy, if it needs one.
fn pad(problem: &GemmProblem, operand: &mut Operand, offset: i64) -> Option<(PadParams, i64)> {
    let (mn, k, vector) = (operand.mn.single()?, operand.k.single()?, problem.machine.vector());
    let is_k_major = operand.k.spacing() <= operand.mn.spacing();
    let [along, across] = if is_k_major { [k, mn] } else { [mn, k] };
    let strides = [along.stride, across.stride, operand.batch[0], operand.batch[1]];
    let is_aligned =
        offset == 0 && along.stride == 1 && strides[1..].iter().all(|stride| stride % vector == 0);
    // A broadcast axis stays so.
    let batch = [0, 1].map(|i| if operand.batch[i] == 0 { 1 } else { problem.batch[i] });
    let (runs, lines) = (ceil_div(along.size, PAD_RUN), across.size * batch[0] * batch[1]);
    if is_aligned && across.stride > 0 || operand.image.is_some() || runs.saturating_mul(lines) >= 1 << 31 {
        return None;
    }
    // Whole sectors.
    let pitch = round_up(along.size, 2 * vector);
    let [k_stride, mn_stride] = if is_k_major { [1, pitch] } else { [pitch, 1] };
    (operand.k, operand.mn) = (operand.k.dense(k_stride), operand.mn.dense(mn_stride));
    operand.batch = [
        across.size * pitch * i64::from(batch[0] > 1),
        across.size * pitch * batch[0] * i64::from(batch[1] > 1),
    ];
    let params = PadParams {
        strides,
        length: along.size,
        pitch,
        runs: Divisor::new(runs),
        lines: Divisor::new(across.size),
        batch_across: Divisor::new(batch[0]),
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
