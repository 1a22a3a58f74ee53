//! wgmma takes TF32 only K-major. This transposes MN-major operands once, where the kernel would do so for each tile.

use super::wgmma::WgmmaConfig;
use super::{GemmData, GemmProblem, Index, Operand};
use crate::Result;
use crate::kernels::target::{address, scratch};
use crate::sys::abi::copy::{Axes, TransposeParams};

pub struct KMajorConfig {
    /// For `a` and `b`, without addresses.
    copies: [Option<TransposeParams>; 2],
    problem: GemmProblem,
}

/// Transposing in shared memory slows the products by a quarter. Operand 0 is `a`.
pub fn pays(problem: &GemmProblem, operand: usize) -> bool {
    problem.mnk()[1 - operand] >= 2048 && problem.products() >= 1 << 33
}

/// Makes `operand` describe its copy, if it is MN-major in aligned vectors.
fn transpose(operand: &mut Operand, offset: i64) -> Option<TransposeParams> {
    let (mn, k) = (operand.mn.single()?, operand.k.single()?);
    let has_vectors = offset == 0 && [mn.size, k.size, k.stride].iter().all(|count| count % 4 == 0);
    (mn.stride == 1 && has_vectors && operand.image.is_none()).then(|| {
        (operand.mn, operand.k) = (Index::plain(mn.size, k.size), operand.k.dense(1));
        TransposeParams {
            rows: k.size,
            columns: mn.size,
            source_pitch: k.stride,
            target_pitch: k.size,
            batch: Axes::new([].into_iter()),
            vector: 4,
            ..Default::default()
        }
    })
}

impl KMajorConfig {
    /// `None` if no wanted operand can be copied, or if wgmma would not take the copies.
    pub fn new(original: &GemmProblem, is_wanted: fn(&GemmProblem, usize) -> bool) -> Option<Self> {
        let (mut problem, machine) = (*original, original.machine);
        if !(machine.is_tf32 && machine.has_wgmma && original.batches() == 1) {
            return None;
        }
        let copies = [(0, &mut problem.a), (1, &mut problem.b)]
            .map(|(i, operand)| is_wanted(original, i).then(|| transpose(operand, original.offsets[i]))?);
        let runs = copies.iter().any(Option::is_some) && WgmmaConfig::all(&problem).next().is_some();
        runs.then_some(Self { copies, problem })
    }

    /// # Safety
    /// As for [`GemmProblem::run`], of the problem that this config was made for.
    pub unsafe fn launch(&self, mut data: GemmData) -> Result<()> {
        let mut owners = vec![];
        for (copy, operand) in self.copies.iter().zip([&mut data.a, &mut data.b]) {
            let Some(params) = *copy else { continue };
            owners.push(scratch(data.like, &[params.columns, params.rows], self.problem.machine.kind)?);
            let target = address(owners.last());
            // SAFETY: the caller vouches for the operand, and its copy was allocated for these sizes.
            unsafe { TransposeParams { source: *operand, target, ..params }.launch(data.target) }?;
            *operand = target;
        }
        // SAFETY: the problem describes the copies, and the caller vouches for the rest.
        unsafe { self.problem.run(GemmData { loads_early: false, ..data }) }
    }
}
