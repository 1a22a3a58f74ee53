//! Split-K, for GEMMs with few results and a long K: each split leaves partial sums, which a second launch adds.

use std::ffi::c_void;

use tch::{Kind, Tensor};

use super::{Index, Output};
use crate::Result;
use crate::kernels::sizes::{bytes_of, partial_sum_sharers, round_up};
use crate::kernels::target::{Target, scratch};
use crate::sys::abi::gemm::{self as abi, Epilogue, PARTIALS_ALIGNMENT, SplitKParams};
use crate::tensor::check::accumulator;

/// The partial sums have the accumulator's type, and lie as `[split][batch][m][n]`.
pub struct SplitK {
    kind: Kind,
    sizes: [i64; 4],
    params: SplitKParams,
}

impl SplitK {
    pub fn new(splits: i64, batch: [i64; 2], out: Output, kind: Kind) -> Self {
        let sizes = [splits, batch[0] * batch[1], out.m.count(), round_up(out.n.count(), PARTIALS_ALIGNMENT)];
        let sharers = partial_sum_sharers(sizes[1..].iter().product::<i64>() / PARTIALS_ALIGNMENT, splits);
        let [Index([run, along @ ..]), Index(across)] = [out.n, out.m];
        let others = along.into_iter().chain(across).filter(|digit| digit.size > 1).map(|digit| digit.stride);
        let has_vectors =
            run.stride == 1 && others.chain(out.batch).chain([run.size]).all(|n| n % PARTIALS_ALIGNMENT == 0);
        let out = out.in_bytes(batch, bytes_of(kind));
        Self {
            kind,
            sizes,
            params: SplitKParams {
                out,
                splits: splits as i32,
                sharers,
                stores_vectors: has_vectors.into(),
                ..Default::default()
            },
        }
    }

    /// Leaves out the results whose x reaches `width`.
    pub(super) fn cropped(mut self, width: i64) -> Self {
        self.params.out.width = width as i32;
        self.params.stores_vectors &= i32::from(width % PARTIALS_ALIGNMENT == 0);
        self
    }

    /// How the first split lies, and the distance to the next.
    pub(super) fn first_and_next(&self) -> (Output, i64) {
        let ([_, batches, m, pitch], out) = (self.sizes, &self.params.out);
        let batch = [m * pitch, m * pitch * out.batch_sizes[0]];
        (Output { m: Index::plain(m, pitch), n: Index::plain(out.n.count, 1), batch }, batches * m * pitch)
    }

    /// The partial sums as the first stage's output.
    pub(super) fn as_output(&self) -> abi::Output {
        let ((first, next), bytes) = (self.first_and_next(), bytes_of(accumulator(self.kind)));
        abi::Output {
            split_stride: next * bytes,
            is_wide: 1,
            ..first.in_bytes(self.params.out.batch_sizes, bytes)
        }
    }

    /// Lets `first_stage` fill new partial sums, and adds them into `out`.
    ///
    /// # Safety
    /// `out` and the bias are memory of the target's device, type and stream.
    pub unsafe fn run(
        &self,
        like: &Tensor,
        out: *mut c_void,
        epilogue: Epilogue,
        target: &Target,
        first_stage: impl FnOnce(*mut c_void) -> Result<()>,
    ) -> Result<()> {
        let partials = scratch(like, &self.sizes, accumulator(self.kind))?;
        first_stage(partials.data_ptr())?;
        let mut params = self.params;
        (params.partials, params.out.data, params.out.epilogue) = (partials.data_ptr(), out, epilogue);
        params.stores_vectors &= i32::from(out.addr().is_multiple_of(16));
        // SAFETY: the partial sums were allocated for this output, for which the caller vouches.
        unsafe { params.launch(target) }
    }
}
